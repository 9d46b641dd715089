"""Refuses a checkpoint that would give another model than was trained: a part is missing, or would be left out."""

import re
import shlex
from collections.abc import Collection, Iterable
from typing import Any

from llava_trt.checkpoint import pickles
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.files import ADAPTER_CONFIG, NON_LORA_FILE, PROJECTOR_FILE, StoredTensor
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.checkpoint.weights import NEWLINE, needed_shapes
from llava_trt.errors import UserError

_PROJECTOR = "projector.0.weight"
_TRAINING_ARGUMENTS = "training_args.bin"
# Tables that are computed from the config, and TRL's value head.
_NO_PART_OF_A_REPLY = re.compile(r"(inv_freq|position_ids|cos_cached|sin_cached)$|^v_head\.")


def require_projector(source: CheckpointSource, in_base: Collection[str], in_adapter: Collection[str]) -> None:
    """LLaVA's trainer keeps the projector out of a LoRA, and saves it only when training ends. Names are canonical."""
    file = source.folder / NON_LORA_FILE
    if source.tower is None and _PROJECTOR not in in_base and _is_from_llavas_trainer(source):
        raise UserError(
            f"LLaVA's trainer saved {source.name}, but without LLaVA's config.json it would be a model that reads text "
            f"only. Use the training's final folder, or add that config.json, and this step's projector as "
            f"{NON_LORA_FILE}. If it was trained without images, remove {_TRAINING_ARGUMENTS}."
        )
    if source.tower is None or _PROJECTOR in in_adapter:
        return
    if not file.is_file():
        empty = shlex.join(["python", "-c", "import sys, torch; torch.save({}, sys.argv[1])", str(file)])
        raise UserError(
            f"{source.name} lacks its trained projector, which LLaVA saves as {NON_LORA_FILE} only when training ends. "
            "Use the training's final folder, or save this step's projector under that name. If training did not "
            f"change the projector, write that file empty, as LLaVA then does: {empty}"
        )
    if _PROJECTOR not in in_base:
        raise UserError(
            f"Neither {file} nor the base model holds a projector. If it was frozen in training, put the "
            f"{PROJECTOR_FILE} that training started from beside that file."
        )


def _is_from_llavas_trainer(source: CheckpointSource) -> bool:
    file = source.folder / _TRAINING_ARGUMENTS
    return file.is_file() and b"freeze_mm_mlp_adapter" in pickles.table_of_contents(file)


def require_saved_modules(
    source: CheckpointSource, modules: Iterable[str], base: Collection[StoredTensor], own: Collection[StoredTensor]
) -> None:
    """PEFT passes over a name in `modules_to_save` that the model does not have."""
    for module in modules:
        in_base, saved = (any(f"{module}." in tensor.name for tensor in tensors) for tensors in (base, own))
        if in_base and not saved:
            raise UserError(
                f"{source.name} lacks the weights of {module}, which its {ADAPTER_CONFIG} says were trained. Save the "
                "adapter again. If training did not change them, take that name out of modules_to_save."
            )


def require_tuned_tower(source: CheckpointSource, config: dict[str, Any], names: Iterable[str]) -> None:
    # LLaVA-NeXT's trainer heeds the older key only if the newer is not set.
    key = "mm_tunable_parts" if config.get("mm_tunable_parts") else "unfreeze_mm_vision_tower"
    tuned = config.get(key) is True or "mm_vision_tower" in str(config.get(key))
    if tuned and not source.options.vision_tower and not any(name.startswith("tower.") for name in names):
        raise UserError(
            f"{source.name} holds no vision tower, though {key} in its config.json says that the tower was trained. "
            f"Give --vision-tower the trained tower, which may be {config['mm_vision_tower']} if it was saved there."
        )


def refuse_unused_weights(
    source: CheckpointSource, description: ModelDescription, config: Any, tensors: dict[str, StoredTensor]
) -> None:
    needed, spare = needed_shapes(description), _spare_prefixes(description, config)
    left = (tensor.name for name, tensor in tensors.items() if name not in needed and not name.startswith(spare))
    if unused := [name for name in left if not _NO_PART_OF_A_REPLY.search(name)]:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UserError(
            f"{source.name} holds the weight {unused[0]}{others}, which the model in its config.json has no place "
            "for. Use the config.json that belongs to these weights. A fork that adds parts is not supported; if the "
            "model never uses such a weight, remove it."
        )


def _spare_prefixes(description: ModelDescription, config: Any) -> tuple[str, ...]:
    """Of the weights that a model has and does not run, such as the tower's layers after its features are taken."""
    if (vision := description.vision) is None:
        return ()
    layers = range(vision.tower.layers, config.vision_config.num_hidden_layers)
    identity = ["projector.1."] * (vision.projector.layers == 1)
    return NEWLINE, "tower.head.", "tower.post_norm.", *(f"tower.layers.{index}." for index in layers), *identity
