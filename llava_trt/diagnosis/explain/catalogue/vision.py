"""The tower and the projector."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.activations import ACT2FN

from llava_trt.diagnosis.explain.catalogue.image import has_images
from llava_trt.diagnosis.explain.changes import Parameters, Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run

_ACTIVATIONS = ["gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu"]


def _taps(scene: Scene) -> bool:
    """Whether the features come from a layer within the tower, as LLaVA's do."""
    return bool(scene.files) and hasattr(scene.run.model.config, "vision_feature_layer")


@entry(
    "feature-layer",
    "vision",
    "flat",
    "takes the tower's features from layer {layer}",
    "Export the tower up to the layer that vision_feature_layer names in config.json.",
    grid(_taps, layer=[-1, -2, -3, -4]),
)
def change_feature_layer(run: Run, layer: int) -> None:
    run.set(run.model.config, "vision_feature_layer", layer)


@entry(
    "feature-layer",
    "vision",
    "flat",
    "stops {skipped} before the last of the tower's layers",
    "Run all of the tower's layers. This model does not take its features from the last but one.",
    grid(lambda scene: scene.files and not _taps(scene), skipped=[1, 2]),
)
def skip_tower_layers(run: Run, skipped: int) -> None:
    encoder = next(part for part in run.tower.modules() if hasattr(part, "layers"))
    run.set(encoder, "layers", encoder.layers[:-skipped])


@entry(
    "class-token",
    "vision",
    "flat",
    lambda strategy: f"{'keeps' if strategy == 'full' else 'drops'} the tower's first row, the class token",
    "Follow vision_feature_select_strategy in config.json: default drops the first row, and full keeps it.",
    grid(_taps, strategy=["full", "default"]),
)
def change_strategy(run: Run, strategy: str) -> None:
    run.set(run.model.config, "vision_feature_select_strategy", strategy)
    run.set(run.processor, "vision_feature_select_strategy", strategy)


@entry(
    "class-token",
    "vision",
    "flat",
    "keeps the class token and drops the last patch",
    "Drop the first row of the tower's output, not the last.",
    grid(_taps),
)
def drop_last_patch(run: Run) -> None:
    def rolled(_module: Any, _inputs: Any, output: Any) -> None:
        output.hidden_states = tuple(states if states is None else states.roll(1, 1) for states in output.hidden_states)

    run.enter_context(run.tower.register_forward_hook(rolled))


def _norms(scene: Scene) -> Iterator[Parameters]:
    if scene.files:
        for name, _ in scene.run.tower.named_modules():
            if name.endswith(("post_layernorm", "pre_layrnorm")):
                yield {"norm": name, "added": _taps(scene) and name.endswith("post_layernorm")}


@entry(
    "vision-norm",
    "vision",
    "flat",
    lambda norm, added: f"applies the tower's {norm} to the features" if added else f"leaves out the tower's {norm}",
    "Export the tower with the norms that transformers applies. A feature layer is read before the final norm.",
    _norms,
)
def change_norm(run: Run, norm: str, added: bool) -> None:
    module = run.tower.get_submodule(norm)

    def normed(_module: Any, _inputs: Any, output: Any) -> None:
        output.hidden_states = tuple(states if states is None else module(states) for states in output.hidden_states)

    if added:
        run.enter_context(run.tower.register_forward_hook(normed))
    else:
        run.set(module, "forward", lambda states: states.contiguous())


@entry(
    "vision-activation",
    "vision",
    "flat",
    "uses {activation} in the tower's layers",
    "Use the activation that hidden_act names in the vision config.",
    grid(has_images, activation=_ACTIVATIONS),
)
def change_tower_activation(run: Run, activation: str) -> None:
    for name, module in list(run.tower.named_modules()):
        if name.endswith(("mlp.activation_fn", "mlp.act_fn", "mlp.act")):
            run.set(module, "forward", ACT2FN[activation].forward)


@entry(
    "projector-activation",
    "projector",
    "flat",
    "uses {activation} in the projector",
    "Use the activation that projector_hidden_act names in config.json.",
    grid(lambda scene: scene.files and hasattr(scene.run.projector, "act"), activation=[*_ACTIVATIONS, "linear"]),
)
def change_projector_activation(run: Run, activation: str) -> None:
    run.set(run.projector, "act", ACT2FN[activation])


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
