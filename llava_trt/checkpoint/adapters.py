"""Lays a LoRA or projector-only folder over its base model, one tensor at a time."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llava_trt.checkpoint.configs import require
from llava_trt.checkpoint.files import (
    ADAPTER_CONFIG,
    NON_LORA_FILE,
    PROJECTOR_FILE,
    StoredTensor,
    read_json,
    stored_tensors,
    tensors_in,
)
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.checkpoint.trained_parts import require_projector, require_saved_modules
from llava_trt.checkpoint.weights import EMBEDDINGS, HEAD, Renames, rename, renamed
from llava_trt.dtypes import Array
from llava_trt.errors import UserError

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<factor>[AB])(\.default)?(\.weight)?")
# What PEFT's wrappers add to the name of a whole tensor.
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")
# Each makes the merged weight something other than the base's plus a product.
_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class LowRank:
    """A weight gains `scale * up @ down` or, for an embedding table, its transpose."""

    up: StoredTensor
    down: StoredTensor
    scale: float
    transposed: bool


def layered_tensors(source: CheckpointSource, renames: Renames) -> tuple[dict[str, StoredTensor], dict[str, LowRank]]:
    """The whole tensors, and the updates that are still to be merged into them, by canonical name."""
    # A tensor of no known name is kept, to be refused once the model is known to be one that engines take.
    base = renamed(stored_tensors(source.base or source.folder), [*renames, ("", "unknown.")])
    if source.base is None:  # A whole model may have mm_projector.bin beside it, but that is from before its tuning.
        return base, {}
    folder = source.folder
    lora = (folder / ADAPTER_CONFIG).is_file()
    own = _lora_tensors(folder) if lora else tensors_in(folder / PROJECTOR_FILE)
    if empty := next((tensor.name for tensor in own if 0 in tensor.shape), None):
        raise UserError(
            f"{source.name} has no values for {empty}, as when DeepSpeed ZeRO-3 saves weights without gathering them. "
            "Recover them with its zero_to_fp32.py, and save them again."
        )
    factors: dict[str, dict[str, StoredTensor]] = {}
    whole: dict[str, StoredTensor] = {}
    for tensor in own:
        name = _WRAPPERS.sub("", tensor.name)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match["module"], {})[match["factor"]] = tensor
        elif ".original_module." not in name:
            canonical = _canonical(name, renames)
            whole[canonical] = replace(tensor, name=base[canonical].name if canonical in base else name)
    settings = _read_settings(folder) if lora else {}
    if not (factors if lora else whole):
        raise UserError(
            f"{_adapter_file(folder) if lora else folder / PROJECTOR_FILE} holds no trained weights, so the result "
            "would be the base model. Save it again, or use another step of the training."
        )
    if lora:
        require_saved_modules(source, settings.get("modules_to_save") or (), base.values(), own)
        require_projector(source, base, whole)
    tensors, table = base | whole, base.get(EMBEDDINGS)
    # PEFT trains a copy of each module to save, so a head that was tied keeps the base's table.
    copied = settings.get("modules_to_save") and not settings.get("ensure_weight_tying")
    if copied and table and tensors[EMBEDDINGS] is not table and HEAD not in tensors:
        tensors[HEAD] = replace(table, name="lm_head.weight")
    updates = {
        _canonical(f"{module}.weight", renames): _low_rank(module, pair, settings) for module, pair in factors.items()
    }
    return tensors, updates


def merged(tensors: Mapping[str, StoredTensor], updates: Mapping[str, LowRank]) -> dict[str, StoredTensor]:
    """A merged tensor is float32, since a 16-bit sum would round much of a small update away."""
    result = dict(tensors)
    for name, update in updates.items():
        sides = update.up.shape[0], math.prod(update.down.shape[1:])
        base = tensors.get(name)
        if base is None or (base.shape[0], math.prod(base.shape[1:])) != (sides[::-1] if update.transposed else sides):
            raise UserError(
                f"The adapter's {update.down.name} fits no weight of the base model. "
                "Give --base-model the model that it was trained on."
            )
        result[name] = replace(base, read=partial(_merge, base, update))
    return result


def _merge(base: StoredTensor, update: LowRank) -> Array:
    up, down = (factor.read().astype(np.float32).reshape(factor.shape[0], -1) for factor in (update.up, update.down))
    product: Array = down.T @ up.T if update.transposed else up @ down
    product *= update.scale
    product += base.read().reshape(product.shape).astype(np.float32)
    return product.reshape(base.shape)


def _lora_tensors(folder: Path) -> list[StoredTensor]:
    adapter = tensors_in(_adapter_file(folder))
    if not (folder / NON_LORA_FILE).is_file():
        return adapter
    trained = tensors_in(folder / NON_LORA_FILE)
    # A projector that training froze is still the one from pre-training.
    frozen = (folder / PROJECTOR_FILE).is_file() and not any("mm_projector" in tensor.name for tensor in trained)
    return (tensors_in(folder / PROJECTOR_FILE) if frozen else []) + trained + adapter


def _adapter_file(folder: Path) -> Path:
    for name in _ADAPTER_FILES:
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{folder} has no {' and no '.join(_ADAPTER_FILES)}. Download the adapter's weights too.")


def _canonical(name: str, renames: Renames) -> str:
    canonical = rename(name, renames)
    if canonical is None or "lora_" in name or "token_adapter" in name:
        raise UserError(
            f"The adapter holds {name}, which is neither a weight of this model nor a plain LoRA factor. "
            "Merge it with PEFT's merge_and_unload, and use the result."
        )
    return canonical


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / ADAPTER_CONFIG)
    require("peft_type", settings.get("peft_type", "LORA"), ["LORA"])
    # Other ways to start an adapter also change the base's weights.
    require(
        "init_lora_weights", settings.get("init_lora_weights", True), [True, False, "gaussian", "eva", "orthogonal"]
    )
    if variant := next((key for key in _VARIANTS if settings.get(key)), None):
        raise UserError(
            f"The adapter sets {variant}, which is not implemented. Merge it with PEFT's merge_and_unload, "
            "and use the result."
        )
    return settings


def _low_rank(module: str, pair: dict[str, StoredTensor], settings: dict[str, Any]) -> LowRank:
    if len(pair) < 2 or pair["A"].shape[0] != pair["B"].shape[1]:
        raise UserError(f"The adapter's two factors for {module} are incomplete or differ in rank. Save it again.")
    rank = pair["A"].shape[0]
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    scale = next(own, settings.get("lora_alpha", 8)) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return LowRank(pair["B"], pair["A"], scale, transposed="lora_embedding" in pair["A"].name)
