"""The model's own `get_image_features`, as a tower and a projector. An image's rows hold all that the decoder gets.

Some towers give further features for each image token, which the decoder adds to its first layers. Those lie to the
right of the embedding in each row, and text rows have zeros there.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from llava_trt.backends.hf import text
from llava_trt.backends.hf.anatomy import PROJECTOR_NAMES, Anatomy
from llava_trt.backends.hf.generic.extras import is_stand_in, placed
from llava_trt.backends.hf.generic.inputs import outputs_in
from llava_trt.backends.hf.runtime import running, to_numpy, to_torch, watching
from llava_trt.dtypes import Array
from llava_trt.errors import UserError
from llava_trt.vision.pixels import Pixels, TileLayout

# The fields of a tower's output that only show its workings.
_WORKINGS = ("pooler_output", "last_hidden_state", "hidden_states", "attentions")


class ImagePath:
    """How one model turns pixels into rows, learnt by watching it do so once."""

    def __init__(self, anatomy: Anatomy, sample: Pixels, threads: int | None) -> None:
        self.anatomy = anatomy
        self.threads = threads
        base, outputs = anatomy.model.base_model, outputs_in(sample.layout)
        self._pixels_key = next(key for key, value in outputs.items() if is_stand_in(value))
        self._wanted = set(inspect.signature(base.get_image_features).parameters) - {self._pixels_key}
        self.takes_layout = bool(self._wanted & outputs.keys())
        self.projector = next((getattr(base, name) for name in PROJECTOR_NAMES if hasattr(base, name)), None)
        output, features = self.run(sample.values, sample.layout)
        self._kind, self._pooled = type(output), output.pooler_output
        self._further = {key: value for key, value in output.items() if key not in _WORKINGS}
        rows = self.rows(output)
        self.tokens, self.width = rows.shape
        if features is None or self._further or not self._projects(features, rows):
            self.projector = None

    def run(self, values: Array, layout: TileLayout | None) -> tuple[Any, torch.Tensor | None]:
        """The output, and the projector's input if that alone gave the output."""
        model, seen, made = self.anatomy.model, list[torch.Tensor](), list[torch.Tensor]()
        given = outputs_in(layout) if self.takes_layout else {}
        arguments = {key: given[key] for key in self._wanted & given.keys()} | {self._pixels_key: to_torch(values)}
        projectors = [self.projector] if isinstance(self.projector, torch.nn.Module) else []
        with running(self.threads), watching(projectors, seen.append, inputs=True), watching(projectors, made.append):
            arguments = placed(arguments, model.device, self.anatomy.vision_dtype)
            output = model.base_model.get_image_features(**arguments, return_dict=True)
        alone = len(made) == 1 and torch.is_tensor(made[0]) and _equal(_flat(made), _flat(output.pooler_output))
        return output, seen[0] if alone else None

    def rows(self, output: Any) -> torch.Tensor:
        further = tree_leaves([output[key] for key in self._further])
        return torch.cat([_flat(output.pooler_output), *map(_flat, further)], dim=1)

    def output(self, rows: torch.Tensor) -> Any:
        """The inverse of `rows`, for all of a prompt's images as if they were one."""
        pooled = tree_leaves(self._pooled)[0]
        columns = iter(rows.split([part.shape[-1] for part in (pooled, *tree_leaves(self._further))], dim=1))

        def take(like: torch.Tensor) -> torch.Tensor:
            return next(columns).contiguous()[(None,) * (like.ndim - 2)]

        first = take(pooled) if torch.is_tensor(self._pooled) else [take(pooled)]
        return self._kind(pooler_output=first, **tree_map(take, self._further))

    def project(self, features: Array, layout: TileLayout | None) -> Array:
        if self.projector is None:
            return features[0]
        with running(self.threads):
            return to_numpy(_flat(self.projector(to_torch(features, self.projector))))

    def _projects(self, features: torch.Tensor, rows: torch.Tensor) -> bool:
        try:
            return np.allclose(self.project(to_numpy(features), None), to_numpy(rows), rtol=1e-4, atol=1e-6)
        except (TypeError, StopIteration):  # It takes more than features, or has no weights.
            return False


@dataclass(frozen=True)
class Tower:
    """Where it `holds_projector`, its features are an image's finished rows: [1, image tokens, width]."""

    path: ImagePath

    @property
    def holds_projector(self) -> bool:
        return self.path.projector is None

    def __call__(self, pixel_values: Array, layout: TileLayout | None = None) -> Array:
        output, features = self.path.run(pixel_values, layout)
        if self.holds_projector:
            return to_numpy(self.path.rows(output))[None]
        if features is None:
            raise UserError("For this image the model changes its projector's output, which no stage does. Resize it.")
        return to_numpy(features)


class TappedTower(Tower):
    def taps(self, pixel_values: Array, layout: TileLayout | None = None) -> Array:
        states: list[Array] = []
        blocks = self.path.anatomy.tower_blocks

        def keep(value: torch.Tensor) -> None:
            states.append(to_numpy(value if value.ndim == 3 else value.reshape(1, -1, value.shape[-1])))

        with watching(blocks[:1], keep, inputs=True), watching(blocks, keep):
            self.path.run(pixel_values, layout)
        return np.stack(states)


@dataclass(frozen=True)
class Embedder:
    table: Any
    placeholder_id: int
    width: int

    def __call__(self, token_ids: Sequence[int]) -> Array:
        absent = self.placeholder_id if self.placeholder_id >= self.table.num_embeddings else None
        rows = text.Embedder(self.table)([0 if token_id == absent else token_id for token_id in token_ids])
        return np.pad(rows, ((0, 0), (0, self.width - rows.shape[1])))


def _flat(parts: Any) -> torch.Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in tree_leaves(parts)])


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other.to(one), rtol=0, atol=0, equal_nan=True)
