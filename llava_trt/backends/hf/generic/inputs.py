"""The model's processor, cut in two where it calls its image processor."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature

from llava_trt.backends.hf import text
from llava_trt.backends.hf.generic.extras import from_json, is_stand_in, joined, stand_in, to_json
from llava_trt.backends.hf.generic.prompt_inputs import PromptInputs
from llava_trt.backends.hf.runtime import quiet_and_exact, to_numpy
from llava_trt.errors import UserError, first_line
from llava_trt.prompt.conversation import Conversation, Prompt
from llava_trt.prompt.placeholders import image_spans
from llava_trt.vision.pixels import Pixels, ProcessorLayout, TileLayout

# An image processor's output with more floats than this holds pixels.
_FEW_FLOATS = 256


@dataclass(frozen=True)
class Preprocessor:
    """The image processor, with the arguments that the processor gives it."""

    processor: Any
    image_processor: Any
    max_pixels: int

    @property
    def plain_options(self) -> Mapping[str, Any]:
        return {}

    def __call__(self, image: Image.Image) -> Pixels:
        self._check_size(image)
        with quiet_and_exact, refusing(f"an image of {image.width} x {image.height} pixels", "Resize the image"):
            outputs = self._outputs(image)
        keys = [key for key, value in outputs.items() if _holds_pixels(value)]
        if len(keys) != 1:
            raise UserError(f"The image processor gives {len(keys)} tensors of pixels, and a stage holds one.")
        values = outputs[keys[0]]
        extras = to_json(outputs | {keys[0]: stand_in(values.shape)})
        return Pixels(to_numpy(values), ProcessorLayout(*image.size, extras=extras))

    def _check_size(self, image: Image.Image) -> None:
        """With no longest edge, transformers scales the whole of a thin strip up before it crops."""
        size = getattr(self.image_processor, "size", None) or {}
        shortest = 0 if size.get("longest_edge") else size.get("shortest_edge") or 0
        if shortest**2 * max(image.size) / min(image.size) > self.max_pixels:
            raise UserError(
                f"transformers would scale an image of {image.width} x {image.height} pixels past "
                "--max-image-megapixels. Crop the image."
            )

    def _outputs(self, image: Image.Image) -> dict[str, Any]:
        def stop(*arguments: Any, **options: Any) -> None:
            raise _Processed(self.image_processor(*arguments, **options))

        try:
            processor = with_image_processor(self.processor, _Diverted(self.image_processor, stop))
            processor(text=[str(processor.image_token)], images=[[image]], return_tensors="pt")
        except _Processed as done:
            return dict(done.args[0])
        raise UserError("The processor never calls its image processor.")


class ImageKeeper(Preprocessor):
    """Passes the image on, for a model that runs in one piece."""

    def __call__(self, image: Image.Image) -> Pixels:
        self._check_size(image)
        return Pixels(np.asarray(image)[None], TileLayout(*image.size))


class Prompter(text.Prompter):
    """The processor itself expands the placeholders, from what the layouts say that its image processor gave."""

    def __init__(self, processor: Any, placeholder_id: int | None) -> None:
        super().__init__(processor, processor.chat_template, content_parts=True, placeholder=str(processor.image_token))
        self._placeholder_id = placeholder_id

    def __call__(self, conversation: Conversation, layouts: Sequence[TileLayout]) -> Prompt:
        with self.lock, quiet_and_exact:
            written, _ = self._text(conversation)
        if (found := written.count(str(self._placeholder))) > len(layouts) or (layouts and not found):
            raise UserError(
                f"The prompt has {found} {self._placeholder} placeholders for {len(layouts)} images. "
                "Give one for each, in user messages."
            )
        prompt, inputs = self._processed(written, layouts)
        return replace(prompt, extras=inputs.written())

    def process(self, processor: Any, written: str, images: Sequence[Image.Image]) -> dict[str, Any]:
        has_bos = bool(self.tokenizer.bos_token) and written.startswith(self.tokenizer.bos_token)
        options = {"add_special_tokens": False} if has_bos else {}  # As `apply_chat_template` decides.
        with self.lock, quiet_and_exact, refusing("this prompt", "Change its text or its images"):
            return dict(processor(text=[written], images=[images] if images else None, return_tensors="pt", **options))

    def _prompt(self, inputs: Mapping[str, Any], images: int) -> Prompt:
        token_ids = tuple(inputs["input_ids"][0].tolist())
        return Prompt(token_ids, image_spans(token_ids, self._placeholder_id) if images else ())

    def _processed(self, written: str, layouts: Sequence[TileLayout]) -> tuple[Prompt, PromptInputs]:
        outputs = [outputs_in(layout) for layout in layouts]
        diverted = _Diverted(self.processor.image_processor, lambda *_, **__: BatchFeature(joined(outputs)))
        unfilled = [Image.new("RGB", (layout.width, layout.height), None) for layout in layouts]
        inputs = self.process(with_image_processor(self.processor, diverted), written, unfilled)
        pixels = {key for output in outputs for key, value in output.items() if is_stand_in(value)}
        rest = {key: value for key, value in inputs.items() if key not in {"input_ids", "attention_mask", *pixels}}
        prompt = self._prompt(inputs, len(layouts))
        return prompt, PromptInputs.of(prompt, len(layouts), rest)


class WholePrompter(Prompter):
    """For a model that runs in one piece. Blank images tell how many tokens each takes."""

    def _processed(self, written: str, layouts: Sequence[TileLayout]) -> tuple[Prompt, PromptInputs]:
        blank = [Image.new("RGB", (layout.width, layout.height)) for layout in layouts]
        prompt = self._prompt(self.process(self.processor, written, blank), len(layouts))
        return prompt, PromptInputs.of(prompt, len(layouts), {}, written)


def outputs_in(layout: TileLayout | None) -> dict[str, Any]:
    """What the image processor gave for an image, with a stand-in for the pixels."""
    if not isinstance(layout, ProcessorLayout):
        raise UserError("This model needs each image's layout as its own preprocess stage gave it. Pass that on.")
    return from_json(layout.extras)


def with_image_processor(processor: Any, image_processor: Any) -> Any:
    changed = copy.copy(processor)
    changed.image_processor = image_processor
    return changed


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"transformers cannot process {what}: {first_line(error)}. {fix}.") from None


def _holds_pixels(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.numel() > _FEW_FLOATS


class _Processed(Exception):
    """Leaves the processor with its image processor's output."""


class _Diverted:
    """An image processor whose call goes elsewhere."""

    def __init__(self, image_processor: Any, call: Callable[..., Any]) -> None:
        self._image_processor = image_processor
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image_processor, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)
