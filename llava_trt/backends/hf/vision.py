"""The image stages: transformers' image processor, tower, projector and merge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, fromarray
from transformers import LlavaImageProcessorPil
from transformers.image_utils import SizeDict

from llava_trt.backends.hf.families import VisionFamily
from llava_trt.backends.hf.runtime import quiet_and_exact, running, to_numpy, to_torch, watching
from llava_trt.dtypes import Array
from llava_trt.errors import UserError, first_line
from llava_trt.options import Aspect
from llava_trt.prompt.conversation import Prompt
from llava_trt.vision.pixels import Pixels, TileLayout


@dataclass(frozen=True)
class Preprocessor:
    family: VisionFamily
    image_processor: Any
    max_pixels: int
    square: Aspect | None
    tiling: bool

    def __call__(self, image: Image) -> Pixels:
        name = f"an image of {image.width} x {image.height} pixels"
        padded = max(image.size) ** 2 if self.square == "pad" else 0
        if max(padded, self.family.largest_canvas(self.image_processor, image, self.tiling)) > self.max_pixels:
            raise UserError(f"transformers would scale {name} past --max-image-megapixels. Crop the image.")
        try:
            with quiet_and_exact:
                pixels = self.family.preprocess(self.image_processor, self._squared(image), self.tiling)
        except ValueError as error:
            raise UserError(f"transformers cannot preprocess {name}: {first_line(error)}. Resize the image.") from None
        return Pixels(np.asarray(pixels.values, np.float32), pixels.layout)

    @property
    def plain_options(self) -> Mapping[str, Any] | None:
        """The arguments with which transformers' processor does the same. None if it cannot."""
        if self.square:
            return None
        return {} if self.tiling else self.family.untiled

    def _squared(self, image: Image) -> Image:
        if self.square is None:
            return image
        llava, planes, side = LlavaImageProcessorPil(), np.asarray(image).transpose(2, 0, 1), min(image.size)
        if self.square == "pad":
            planes = llava.pad_to_square(planes, tuple(int(mean * 255) for mean in self.image_processor.image_mean))
        else:
            planes = llava.center_crop(planes, SizeDict(height=side, width=side))
        return fromarray(planes.transpose(1, 2, 0))


@dataclass(frozen=True)
class Tower:
    """Its features are whatever the model hands to its projector, so the choice of layer is transformers' too."""

    family: VisionFamily
    layers: int
    threads: int | None

    def __call__(self, pixel_values: Array) -> Array:
        features: list[Array] = []
        with watching([self.family.projector], lambda value: features.append(to_numpy(value)), inputs=True):
            for tile in pixel_values:  # One at a time: transformers keeps every layer's output for the whole batch.
                self._run(tile[None])
        return np.concatenate(features)

    def taps(self, pixel_values: Array) -> Array:
        states: list[Array] = []
        blocks = self.family.tower_blocks

        def keep(value: torch.Tensor) -> None:
            states.append(to_numpy(value))

        with watching(blocks[:1], keep, inputs=True), watching(blocks[: self.layers], keep):
            self._run(pixel_values)
        return np.stack(states)

    def _run(self, tiles: Array) -> None:
        with running(self.threads):
            self.family.encode(to_torch(tiles, self.family.tower))


@dataclass(frozen=True)
class Projector:
    family: VisionFamily
    threads: int | None

    def __call__(self, features: Array, layout: TileLayout) -> Array:
        with running(self.threads):
            return to_numpy(self.family.project(to_torch(features, self.family.projector), layout))


@dataclass(frozen=True)
class Splicer:
    family: VisionFamily

    def __call__(self, prompt: Prompt, text: Array, images: Sequence[Array]) -> Array:
        if not images:
            return text
        rows = to_torch(np.concatenate(images))
        # An original checkpoint borrows its placeholder's id, which may then occur in the text too.
        token_ids = torch.full((1, len(prompt.token_ids)), -1)
        for start, stop in prompt.image_spans:
            token_ids[0, start:stop] = self.family.model.config.image_token_id
        try:
            return to_numpy(self.family.merge(token_ids, to_torch(text)[None], rows)[0])
        except ValueError as error:
            raise UserError(f"{first_line(error)}. Make the processor's config agree with the model's.") from None
