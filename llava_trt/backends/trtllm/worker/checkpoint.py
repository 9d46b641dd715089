"""Runs a whole checkpoint on TensorRT-LLM's PyTorch back end, with NVIDIA's own processor, tower and decoder."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensorrt_llm import SamplingParams
from tensorrt_llm.inputs.utils import load_image
from transformers import AutoConfig, AutoProcessor

from .llm_api import open_llm
from .probe import features
from .serve import end_soon, run
from .wire import Channel, Message


def main(descriptor: str) -> None:
    run(descriptor, _serve)


def _serve(channel: Channel) -> None:
    pipeline = _Pipeline(**channel.receive().fields)
    handlers = {"rgb": pipeline.rgb, "prepare": pipeline.prepare, "reply": pipeline.reply}
    with suppress(EOFError, BrokenPipeError):
        channel.send(Message("ready", pipeline.offer()))
        while True:
            request = channel.receive()
            try:
                answer = handlers[request.kind](request)
            except Exception as error:
                answer = Message("error", {"reason": f"{type(error).__name__}: {error}"})
                if request.kind == "reply":
                    pipeline.check_alive()
            channel.send(answer)
    end_soon()
    with suppress(Exception):  # Nobody is left to tell.
        pipeline.llm.shutdown()


class _Pipeline:
    def __init__(self, folder: str, max_seq_len: int, gpus: int, trust_remote_code: bool) -> None:
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._hidden_size = config.get_text_config().hidden_size
        self.llm = open_llm(folder, max_seq_len, 1, gpus, trust_remote_code=trust_remote_code)

    def offer(self) -> dict[str, Any]:
        return {"reads_images": self._tokenizer is not self._processor, "prompt_embeds": self._takes_prompt_embeds()}

    def rgb(self, request: Message) -> Message:
        images = (np.asarray(load_image(url, format="pil"), np.float32) for url in request.fields["images"])
        return Message("result", {}, {str(at): image for at, image in enumerate(images)})

    def prepare(self, request: Message) -> Message:
        """The prompt's ids, and each image's pixels."""
        prompt, parameters = self._own_prompt(request)
        token_ids, extra = self.llm.input_processor(prompt, parameters)
        image = ((extra or {}).get("multimodal_data") or {}).get("image") or {}
        pixels = _by_image(image, len(request.fields["images"]))
        tensors = {str(at): values.float().cpu().numpy() for at, values in enumerate(pixels)}
        return Message("result", {"token_ids": list(map(int, token_ids))}, tensors)

    def reply(self, request: Message) -> Message:
        given = {name: torch.from_numpy(rows) for name, rows in request.tensors.items()}
        if "prompt" in given:
            prompt, parameters = {"prompt_embeds": given["prompt"]}, self._parameters(request, True)
        elif given:
            prompt, parameters = self._with_features(request, list(given.values()))
        else:
            prompt, parameters = self._own_prompt(request)
        result = self.llm.generate_async(prompt, parameters).result()
        output = result.outputs[0]
        token_ids = list(map(int, output.token_ids))
        odds = output.generation_logits.reshape(-1, output.generation_logits.shape[-1]).float().log_softmax(-1).cpu()
        tops = odds.topk(request.fields["top"]).values.tolist()
        fields = {
            "text": output.text,
            "output_ids": token_ids,
            "odds": [(float(odds[step, token]), tops[step]) for step, token in enumerate(token_ids)],
            "prompt_tokens": len(result.prompt_token_ids),
        }
        return Message("result", fields)

    def check_alive(self) -> None:
        """After a failed forward pass it fails every request, and each would be taken for a refusal."""
        self.llm.generate_async({"prompt": "Hello"}, SamplingParams(max_tokens=1)).result()

    def _takes_prompt_embeds(self) -> bool:
        """A model has to opt in."""
        if "prompt_embeds" not in features():
            return False
        try:
            prompt = {"prompt_embeds": torch.full((2, self._hidden_size), 0.01)}
            self.llm.generate_async(prompt, SamplingParams(max_tokens=1)).result()
        except Exception:
            return False
        return True

    def _with_features(self, request: Message, images: list[torch.Tensor]) -> tuple[Any, Any]:
        prompt, parameters = self._text_prompt(request)
        prompt["multi_modal_embeddings"] = {"image": images}
        if not hasattr(self.llm, "preprocess"):
            return prompt, parameters
        prepared = self.llm.preprocess(prompt, parameters)
        data = prepared.multimodal_params.multimodal_data
        # For Qwen it guesses each image's grid from the number of rows. The image itself gives the true positions.
        if "mrope_config" in data:
            token_ids, own = self.llm.input_processor(*self._own_prompt(request))
            if list(token_ids) == list(prepared.prompt_token_ids):
                data["mrope_config"] = own["multimodal_data"]["mrope_config"]
        return prepared, parameters

    def _own_prompt(self, request: Message) -> tuple[dict[str, Any], Any]:
        prompt, parameters = self._text_prompt(request)
        if images := request.fields["images"]:
            # As tensors, which is how trtllm-serve and NVIDIA's examples load them.
            prompt["multi_modal_data"] = {"image": [load_image(url, format="pt") for url in images]}
        return prompt, parameters

    def _text_prompt(self, request: Message) -> tuple[dict[str, Any], Any]:
        messages, started = request.fields["messages"], request.fields["started"]
        text = self._processor.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not started, continue_final_message=started
        )
        start = self._tokenizer.bos_token
        return {"prompt": text}, self._parameters(request, not (start and text.startswith(start)))

    def _parameters(self, request: Message, add_special_tokens: bool) -> Any:
        return SamplingParams(
            max_tokens=request.fields["max_tokens"],
            top_k=1,
            add_special_tokens=add_special_tokens,
            include_stop_str_in_output=True,
            return_generation_logits=True,
        )


def _by_image(image: dict[str, Any], count: int) -> list[torch.Tensor]:
    """Nothing, for a layout that is not known here."""
    pixels, grids = image.get("pixel_values"), image.get("image_grid_thw")
    if not isinstance(pixels, torch.Tensor):
        return []
    if grids is not None:
        return list(pixels.split(grids.prod(-1).tolist()))
    if pixels.ndim == 5 and len(pixels) == count:  # Tiles of zeros pad an image to the length of the longest.
        return [tiles[: max(len(tiles) - _zeros_at_end(tiles), 1)] if count > 1 else tiles for tiles in pixels]
    return list(pixels.split(1)) if pixels.ndim == 4 and len(pixels) == count else []


def _zeros_at_end(tiles: torch.Tensor) -> int:
    return int((~tiles.flatten(1).any(1)).flip(0).cumprod(0).sum())
