"""The built-in LLaVA-NeXT and Qwen2.5-VL, with their input processors."""

import dataclasses
import math

import torch
import transformers
from torch import nn

from tests.stand_ins.trtllm_library import inputs
from tests.stand_ins.trtllm_library.device import plain, to_gpu, to_host
from tests.stand_ins.trtllm_library.fusing import (
    EMBEDDING,
    find_input_mm_embeds,
    fuse_input_embeds,
    get_multimodal_embeddings,
)
from tests.stand_ins.trtllm_library.models import Decoder, damage


def _image_token_ids(config, release):
    """1.2 marks an image's positions with ids past the vocabulary."""
    return None if release < (1, 3) else torch.tensor([config.image_token_id], dtype=torch.int32)


class Processor:
    """Both tokenise with special tokens, whatever `add_special_tokens` says."""

    multimodal_hashing_supported = True

    def __init__(self, model_path, config, tokenizer, release, fault):
        self.processor = transformers.AutoProcessor.from_pretrained(model_path)
        self.config, self.tokenizer, self.dtype = config, tokenizer or self.processor.tokenizer, config.dtype
        self._release, self._fault, self._qwen = release, fault, config.model_type == "qwen2_5_vl"

    def get_vocab_size(self):
        return self.config.text_config.vocab_size

    def get_mm_token_ids(self):
        return _image_token_ids(self.config, self._release)

    def __call__(self, prompt, sampling_params):
        # Some later processors expand ids without decoding them. Which ones was not seen.
        prompt = prompt if prompt.get("prompt") is not None else inputs.as_text(prompt, self.tokenizer)
        images = prompt.get("multi_modal_data", {}).get("image")
        if not images:
            return self._finished(self.tokenizer.encode(prompt["prompt"]), {}, [])
        options = prompt.get("mm_processor_kwargs", {}) if self._qwen else {}
        rescale = not isinstance(images[0], torch.Tensor)
        made = self.processor(
            text=[prompt["prompt"]], images=images, do_rescale=rescale, return_tensors="pt", **options
        )
        pixels = made["pixel_values"] * (0.8 if self._fault == "processor" else 1)  # As a wrong deviation would.
        if self._qwen:
            image = {"pixel_values": pixels.to(self.dtype), "image_grid_thw": made["image_grid_thw"]}
        else:
            image = {"pixel_values": pixels, "image_sizes": made["image_sizes"]}
        grids = (made["image_grid_thw"][:, 1:] // 2).tolist() if self._qwen else []
        return self._finished(made["input_ids"][0].tolist(), {"image": image}, grids)

    def attach_multimodal_embeddings(self, prompt, multimodal_embedding, sampling_params):
        if self._qwen and self._release < (1, 3):
            raise NotImplementedError("Input processor does not support multimodal embedding input")
        prompt = prompt if prompt.get("prompt") is not None else inputs.as_text(prompt, self.tokenizer)
        if not isinstance(multimodal_embedding, dict) or "image" not in multimodal_embedding:
            raise ValueError("Only image modality is supported for external multimodal embedding")
        images, token_ids = multimodal_embedding["image"], self.tokenizer.encode(prompt["prompt"])
        given = {}
        if self._qwen and self._release >= (1, 4):  # An image may come with its grid, in patches.
            given = {index: item["image_grid_thw"] for index, item in enumerate(images) if isinstance(item, dict)}
            images = [item["mm_embeddings"] if isinstance(item, dict) else item for item in images]
        width, placeholder = self.config.text_config.hidden_size, self.config.image_token_id
        assert all(rows.shape[1:] == (width,) for rows in images), "Embeddings must be [rows, the model's hidden_size]"
        assert token_ids.count(placeholder) == len(images), "Each embedding needs one placeholder"
        counts = iter(map(len, images))
        token_ids = [token for token in token_ids for _ in range(next(counts) if token == placeholder else 1)]
        # Otherwise Qwen's grid is guessed as the squarest that fits, and never taller than wide.
        heights = [max(h for h in range(1, math.isqrt(len(rows)) + 1) if len(rows) % h == 0) for rows in images]
        grids = [(height, len(rows) // height) for height, rows in zip(heights, images, strict=True)]
        for index, (frames, rows, columns) in given.items():
            if frames != 1 or rows * columns != 4 * len(images[index]):
                raise ValueError(f"image_grid_thw does not fit the rows of image embedding {index}")
            grids[index] = (int(rows) // 2, int(columns) // 2)
        return self._finished(token_ids, {EMBEDDING: list(images) if self._qwen else torch.cat(images)}, grids)

    def _finished(self, token_ids, data, grids):
        if self._qwen:
            data["mrope_config"] = self._positions(token_ids, list(grids))
        if self._release < (1, 3) and data.keys() - {"mrope_config"}:
            outside = self.get_vocab_size() + 1
            token_ids = [outside if token == self.config.image_token_id else token for token in token_ids]
        return token_ids, {"multimodal_data": data} if data else {}

    def _positions(self, token_ids, grids):
        positions, start = [], 0
        while len(positions) < len(token_ids):
            height, width = (
                grids.pop(0) if grids and token_ids[len(positions)] == self.config.image_token_id else (1, 1)
            )
            positions += [(start, start + row, start + column) for row in range(height) for column in range(width)]
            start += max(height, width)
        deltas = torch.tensor([[start - len(token_ids)]], dtype=torch.int32)
        return {"mrope_position_ids": torch.tensor(positions).T[:, None], "mrope_position_deltas": deltas}


class _Whole(nn.Module):
    """Not a `DecoderModelForCausalLM`, so its ids are not checked against the vocabulary."""

    def __init__(self, model_config):
        super().__init__()
        self._whole = model_config.pretrained_config
        self.config = self._whole.text_config
        self.config.dtype = self.config.dtype or self._whole.dtype
        self.model_config = dataclasses.replace(model_config, pretrained_config=self.config)
        self.llm = Decoder(self.model_config)
        self.mm_token_ids = _image_token_ids(self._whole, model_config._release)

    def load_weights(self, weights):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self._hidden = [whole := load(self._whole.name_or_path, dtype=self.config.dtype)]
        if self.model_config._fault == "vision":
            damage(whole.model.visual if isinstance(self, Qwen) else whole.model.vision_tower)
        weights = whole.state_dict()  # Under the names that this transformers gives them.
        self.llm.load_weights({name.replace(".language_model", ""): weight for name, weight in weights.items()})

    def infer_max_seq_len(self):
        return self.llm.infer_max_seq_len()

    def _encode(self, multimodal_params):
        with plain():
            image = to_host(multimodal_params[0].multimodal_data["image"])
            image["pixel_values"] = image["pixel_values"].to(self.config.dtype)
            return to_gpu(list(self._hidden[0].get_image_features(**image, **self._choices).pooler_output))

    def forward(
        self, attn_metadata, input_ids, position_ids, inputs_embeds=None, return_context_logits=False, **kwargs
    ):
        if inputs_embeds is None:
            params = [
                some for some in kwargs["multimodal_params"] if some.multimodal_data.keys() & {"image", EMBEDDING}
            ]
            rows = find_input_mm_embeds(get_multimodal_embeddings(self._encode, params), params)
            input_ids, inputs_embeds = fuse_input_embeds(self.llm.model.embed_tokens, input_ids, rows, **kwargs)
        return self.llm(attn_metadata, input_ids, position_ids, inputs_embeds, return_context_logits)


class LlavaNext(_Whole):
    # Whatever the config says.
    _choices = {"vision_feature_layer": -2, "vision_feature_select_strategy": "default"}  # noqa: RUF012


class Qwen(_Whole):
    _choices, supports_prompt_embeds = {}, True


inputs.PROCESSORS |= {LlavaNext: Processor, Qwen: Processor}
