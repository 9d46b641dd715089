"""The tower and the projector."""

from typing import Any

import torch

from llava_trt.diagnosis.explain.changes import Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run


def taps(scene: Scene) -> bool:
    """Whether the features come from a layer within the tower, as LLaVA's do."""
    return bool(scene.files) and hasattr(scene.run.model.config, "vision_feature_layer")


@entry(
    "feature-layer",
    "vision",
    "flat",
    "stops {skipped} before the last of the tower's layers",
    "Run all of the tower's layers. This model does not take its features from the last but one.",
    grid(lambda scene: scene.files and not taps(scene), skipped=[1, 2]),
)
def skip_tower_layers(run: Run, skipped: int) -> None:
    name = next(name for name, part in run.tower.named_modules() if isinstance(part, torch.nn.ModuleList))
    owner, _, own = name.rpartition(".")
    run.set(run.tower.get_submodule(owner), own, run.tower.get_submodule(name)[:-skipped])


@entry(
    "class-token",
    "vision",
    "flat",
    "keeps the class token and drops the last patch",
    "Drop the first row of the tower's output, not the last.",
    grid(taps),
)
def drop_last_patch(run: Run) -> None:
    def rolled(_module: Any, _inputs: Any, output: Any) -> None:
        output.hidden_states = tuple(states if states is None else states.roll(1, 1) for states in output.hidden_states)

    run.enter_context(run.tower.register_forward_hook(rolled))


@entry(
    "vision-norm",
    "vision",
    "flat",
    "applies the tower's post_layernorm to the features",
    "Export the tower with the norms that transformers applies. A feature layer is read before the final norm.",
    grid(taps),
)
def add_norm(run: Run) -> None:
    module = next(part for name, part in run.tower.named_modules() if name.endswith("post_layernorm"))

    def normed(_module: Any, _inputs: Any, output: Any) -> None:
        output.hidden_states = tuple(states if states is None else module(states) for states in output.hidden_states)

    run.enter_context(run.tower.register_forward_hook(normed))


# Axes: tile, block row, row within it, block column, column within it, channel.
_SHUFFLES = {
    "with the blocks in column order": (0, 3, 1, 2, 4, 5),
    "with each block's patches in column order": (0, 1, 3, 4, 2, 5),
    "with rows and columns swapped throughout": (0, 3, 1, 4, 2, 5),
    "with the channels first, as torch's pixel_unshuffle does": (0, 1, 3, 5, 2, 4),
    "by a plain reshape": (0, 1, 2, 3, 4, 5),
}


@entry(
    "pixel-shuffle",
    "projector",
    "flat",
    lambda way, order: f"merges patches {way}",
    "Follow the reshapes and permutations of the connector's pixel_shuffle in transformers.",
    lambda scene: [
        {"way": way, "order": order}
        for way, order in _SHUFFLES.items()
        if scene.files and hasattr(scene.run.projector, "pixel_shuffle")
    ],
)
def change_shuffle(run: Run, way: str, order: tuple[int, ...]) -> None:
    def shuffle(states: torch.Tensor, scale_factor: int) -> torch.Tensor:
        blocks = round(states.shape[1] ** 0.5) // scale_factor
        split = states.reshape(len(states), blocks, scale_factor, blocks, scale_factor, -1)
        return split.permute(order).reshape(len(states), blocks**2, -1)

    run.set(run.projector, "pixel_shuffle", shuffle)
