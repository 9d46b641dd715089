"""Where each family keeps its modules, and how its processor is called. Nothing else here asks about the family."""

from collections.abc import Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from transformers import LlavaImageProcessor, LlavaImageProcessorPil, LlavaModel
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape

from llava_trt.errors import UserError
from llava_trt.vision.pixels import Pixels, TileLayout


class Family:
    """One loaded model, seen through its family. This base is a decoder alone."""

    auto_class = "AutoModelForCausalLM"
    decoder_path = "model"
    vision_paths: tuple[str, ...] = ()

    def __init__(self, model: Any) -> None:
        self.model = model
        self.decoder = attrgetter(self.decoder_path)(model)
        self.head = model.get_output_embeddings()
        self.vision_modules = [attrgetter(path)(model) for path in self.vision_paths]

    @classmethod
    def image_paths(cls) -> tuple[str, ...]:
        """Every module and parameter that has the vision dtype."""
        return cls.vision_paths

    def cast_vision(self, dtype: torch.dtype) -> None:
        for part in (attrgetter(path)(self.model) for path in self.image_paths()):
            if isinstance(part, torch.nn.Parameter):
                part.data = part.data.to(dtype)
            else:
                part.to(dtype)


class VisionFamily(Family):
    """The defaults are LLaVA's. `vision_paths` names the tower, then the projector."""

    auto_class = "AutoModelForImageTextToText"
    decoder_path = "model.language_model"
    vision_paths = ("model.vision_tower", "model.multi_modal_projector")
    groups_images = False
    untiled: Mapping[str, Any] | None = MappingProxyType({})
    """The processor's arguments for one tile per image. None: it has none."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.tower, self.projector = self.vision_modules
        self.tower_blocks = self.tower.encoder.layers

    def preprocess(self, image_processor: Any, image: Image, tiling: bool) -> Pixels:
        return Pixels(image_processor([image], return_tensors="np")["pixel_values"], TileLayout(*image.size))

    def largest_canvas(self, image_processor: Any, image: Image, tiling: bool) -> float:
        """In pixels. transformers pads, or scales the whole of a thin strip up, before it crops."""
        if isinstance(image_processor, LlavaImageProcessor | LlavaImageProcessorPil) and image_processor.do_pad:
            return max(image.size) ** 2
        return (image_processor.size.get("shortest_edge") or 0) ** 2 * max(image.size) / min(image.size)

    def expansion(self, processor: Any, layout: TileLayout) -> str:
        """The text that takes the place of one image's placeholder."""
        return processor.replace_image_token(self.image_inputs(layout), 0)

    def image_inputs(self, layout: TileLayout) -> dict[str, Any]:
        """What the processor's `replace_image_token` reads of its image processor's output."""
        size = self.model.config.vision_config.image_size
        return {"pixel_values": [np.empty((3, size, size), np.uint8)]}

    def encode(self, tiles: torch.Tensor) -> None:
        """Run the model's own image path, which feeds the tower's features to `projector`."""
        self.model.get_image_features(pixel_values=tiles)

    def project(self, features: torch.Tensor, layout: TileLayout) -> torch.Tensor:
        return self.projector(features).flatten(0, 1)

    def merge(self, token_ids: torch.Tensor, text: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return text.masked_scatter(self.model.model.get_placeholder_mask(token_ids, text, rows), rows)


class LlavaNext(VisionFamily):
    """Untiled, an image is its first tile alone, which transformers' model takes though its processor never gives."""

    untiled = None

    @classmethod
    def image_paths(cls) -> tuple[str, ...]:
        return (*cls.vision_paths, "model.image_newline")

    def preprocess(self, image_processor: Any, image: Image, tiling: bool) -> Pixels:
        tiles = image_processor([image], return_tensors="np")["pixel_values"][0]
        if not tiling:
            return Pixels(tiles[:1], TileLayout(*image.size))
        config = self.model.config
        grid = get_anyres_image_grid_shape(image.size[::-1], config.image_grid_pinpoints, tiles.shape[-1])
        return Pixels(tiles, TileLayout(*image.size, *grid))

    def largest_canvas(self, image_processor: Any, image: Image, tiling: bool) -> float:
        return max(image.size) ** 2 if self.groups_images and not tiling else 0

    def expansion(self, processor: Any, layout: TileLayout) -> str:
        if layout.rows:
            return super().expansion(processor, layout)
        tower = self.model.config.vision_config
        return processor.image_token * ((tower.image_size // tower.patch_size) ** 2 + 1)

    def image_inputs(self, layout: TileLayout) -> dict[str, Any]:
        tiles = super().image_inputs(layout)["pixel_values"]
        return {"pixel_values": [tiles], "image_sizes": [(layout.height, layout.width)], "batch_num_images": [1]}

    def encode(self, tiles: torch.Tensor) -> None:
        """This family's own path wants all of an image's tiles. Up to the projector, it is LLaVA's."""
        LlavaModel.get_image_features(self.model.model, pixel_values=tiles)

    def project(self, features: torch.Tensor, layout: TileLayout) -> torch.Tensor:
        inner, sizes = self.model.model, [(layout.height, layout.width)]
        newline = inner.image_newline.to(features.dtype)
        return inner.pack_image_features([self.projector(features)], sizes, image_newline=newline, **self._packing)[0][
            0
        ]

    @property
    def _packing(self) -> dict[str, Any]:
        return {"vision_feature_select_strategy": self.model.config.vision_feature_select_strategy}


class LlavaOnevision(LlavaNext):
    groups_images = True

    def preprocess(self, image_processor: Any, image: Image, tiling: bool) -> Pixels:
        if tiling:
            return super().preprocess(image_processor, image, tiling)
        pair = image_processor([[image, image.resize((1, 1))]], return_tensors="np")
        return Pixels(pair["pixel_values"][0], TileLayout(*image.size))

    def merge(self, token_ids: torch.Tensor, text: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        images, _videos = self.model.model.get_placeholder_mask(token_ids, text, rows)
        return text.masked_scatter(images, rows)

    @property
    def _packing(self) -> dict[str, Any]:
        return {"vision_aspect_ratio": self.model.config.vision_aspect_ratio}


class Idefics3(VisionFamily):
    decoder_path = "model.text_model"
    vision_paths = ("model.vision_model", "model.connector")
    untiled = MappingProxyType({"do_image_splitting": False})

    def preprocess(self, image_processor: Any, image: Image, tiling: bool) -> Pixels:
        untiled = {} if tiling else self.untiled
        output = image_processor([[image]], return_row_col_info=True, return_tensors="np", **untiled)
        layout = TileLayout(*image.size, int(output["rows"][0][0]), int(output["cols"][0][0]))
        return Pixels(output["pixel_values"][0], layout)

    def image_inputs(self, layout: TileLayout) -> dict[str, Any]:
        return {"rows": [[layout.rows]], "cols": [[layout.columns]]}

    def encode(self, tiles: torch.Tensor) -> None:
        super().encode(tiles[None])

    def merge(self, token_ids: torch.Tensor, text: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return self.model.model.inputs_merger(token_ids, text, rows)


FAMILIES: dict[str, type[Family]] = {
    "llava": VisionFamily,
    "llava_next": LlavaNext,
    "llava_onevision": LlavaOnevision,
    "idefics3": Idefics3,
    "llama": Family,
    "mistral": Family,
    "qwen2": Family,
}


def family_of(config: Any) -> type[Family]:
    if config.model_type not in FAMILIES:
        raise UserError(f"The hf back end cannot run model type {config.model_type!r}. Use {', '.join(FAMILIES)}.")
    return FAMILIES[config.model_type]
