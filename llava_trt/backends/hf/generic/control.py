"""One reply of plain `generate`, with two images if it reads any, which a pipeline must reproduce to be trusted."""

import io
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from llava_trt.backends.hf.anatomy import Anatomy
from llava_trt.backends.hf.generic.inputs import Preprocessor, Prompter
from llava_trt.backends.hf.plain import greedy_reply, plain_inputs
from llava_trt.backends.hf.runtime import running, to_numpy
from llava_trt.dtypes import Array
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.metrics import logit_error
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.conversation import Conversation, Message, Prompt
from llava_trt.vision.pixels import ImageFile

TOKENS = 3
_SMALL, _LARGE = ((168, 112), (84, 196)), ((1400, 840), (560, 1200))
# The relative error in the logits that rounding explains: in float32, and otherwise in steps of the dtype.
_FLOAT32_NOISE, _NOISE_STEPS = 5e-4, 8


class NotExactError(Exception):
    """A route differs from plain transformers. The message is a clause that says how."""


class Control:
    def __init__(self, anatomy: Anatomy, processor: Any, threads: int | None) -> None:
        self._anatomy, self._processor = anatomy, processor
        steps = max(torch.finfo(dtype).eps for dtype in (anatomy.dtype, anatomy.vision_dtype))
        self._noise = max(_FLOAT32_NOISE, _NOISE_STEPS * steps)
        self.images = [_picture(size) for size in _SMALL if hasattr(processor, "image_processor")]
        with running(threads):
            try:
                self.plain = self._reply()
            except Exception:  # Some models take one image only.
                if not self.images:
                    raise
                self.images.pop()
                self.plain = self._reply()

    def require_same_inputs(self, preprocess: Preprocessor, prompter: Prompter) -> Prompt:
        """Large images too, without the model: a processor may share out tiles or tokens among a prompt's images."""
        images = [_picture(size) for size in _LARGE]
        with running(None):
            plain = self._inputs(images)
        pixels = list(map(preprocess, images))
        prompt = prompter(_question(len(images)), [image.layout for image in pixels])
        floats = (value for value in plain.values() if torch.is_tensor(value) and value.is_floating_point())
        # Sums, because images that come together are padded with zeros.
        theirs = float(max(floats, key=torch.numel).abs().sum(dtype=torch.float64))
        ours = sum(float(np.abs(image.values).sum(dtype=np.float64)) for image in pixels)
        if list(prompt.token_ids) != plain["input_ids"][0].tolist() or not np.isclose(ours, theirs, rtol=1e-7):
            raise NotExactError("its processor treats an image otherwise when it comes with others")
        return prompt

    def require_same_reply(self, pipeline: Pipeline) -> LanguageRequest:
        files = tuple(ImageFile(_png(image)) for image in self.images)
        prompt, embeds = pipeline.prepare(_question(len(files), files))
        if prompt.token_ids != self.plain.prompt_ids:
            raise NotExactError("the prompt's token ids differ from those of its processor")
        request = LanguageRequest(prompt, embeds, Sampling(), forced_tokens=self.plain.token_ids, raw_logits=True)
        if not self._agrees(np.array([step.raw_logits for step in pipeline.language.submit(request)])):
            raise NotExactError("the logits differ from those of plain `generate`")
        return request

    def hands_over_as_they_are(self, pipeline: Pipeline, request: LanguageRequest) -> bool:
        """Whether the decoder's `inputs_embeds` are the request's rows. A model may scale them, or take a part."""
        seen: list[Any] = []

        def keep(_decoder: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
            seen.append(keywords.get("inputs_embeds"))

        with self._anatomy.decoder.register_forward_pre_hook(keep, with_kwargs=True):
            list(pipeline.language.submit(replace(request, forced_tokens=request.forced_tokens[:1])))
        return bool(seen) and seen[0] is not None and np.array_equal(to_numpy(seen[0])[0], request.embeds)

    def lacking(self, pipeline: Pipeline, request: LanguageRequest) -> frozenset[Capability]:
        """What the language stage gets wrong when the reply is added to the prompt, and all is read in one pass."""
        *added, last = self.plain.token_ids
        prompt = replace(request.prompt, token_ids=(*request.prompt.token_ids, *added))
        embeds = np.concatenate([request.embeds, pipeline.hand_over(pipeline.embed(added))])
        positions = tuple(range(len(request.embeds) - 1, len(embeds)))
        request = replace(request, prompt=prompt, embeds=embeds, forced_tokens=(last,), logit_positions=positions)
        shape = (len(self._anatomy.layers), len(positions), self._anatomy.table.embedding_dim)
        for taps in (True, False):
            with suppress(Exception):  # An unknown model may raise anything.
                list(stream := pipeline.language.submit(replace(request, taps=taps)))
                if self._agrees(np.asarray(stream.prefill.logits)):
                    return frozenset(() if np.shape(np.asarray(stream.prefill.taps)) == shape else {Capability.TAPS})
        return frozenset({Capability.PROMPT_LOGITS, Capability.TAPS})

    def _inputs(self, images: list[Image.Image]) -> Any:
        return plain_inputs(self._processor, self._processor.chat_template, _question(len(images)), images, {})

    def _reply(self) -> Any:
        model, inputs = self._anatomy.model, self._inputs(self.images)
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        return greedy_reply(model, tokenizer, inputs, TOKENS, min_new_tokens=TOKENS)

    def _agrees(self, logits: Array) -> bool:
        """A model that overflows must still load, to be diagnosed. Some mask logits with the least float."""
        theirs = self.plain.logits
        ordinary = np.abs(theirs) < np.finfo(np.float16).max
        if logits.shape != theirs.shape or not np.array_equal(ordinary, np.abs(logits) < np.finfo(np.float16).max):
            return False
        return logit_error(np.where(ordinary, theirs, 0), np.where(ordinary, logits, 0)).relative <= self._noise


def _question(count: int, files: tuple[ImageFile, ...] = ()) -> Conversation:
    return Conversation((Message("user", (*(files or (ImageFile(b""),) * count), "What differs between these?")),))


def _picture(size: tuple[int, int]) -> Image.Image:
    coarse = np.random.default_rng(size).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def _png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
