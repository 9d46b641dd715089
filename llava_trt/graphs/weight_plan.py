"""How each matrix product of a calibrated decoder is quantised, and the files that hold it so rounded."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import load_file, save_file

from llava_trt.checkpoint.description import Decoder
from llava_trt.graphs.quantize import Quantized, Scheme, pack, unpack
from llava_trt.options import Frozen
from llava_trt.storage import atomic_file

HEAD_PRODUCT = "decoder.lm_head"
# Modules that read the same input run as one product.
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_IN_A_LAYER = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")


class Choice(Frozen):
    bits: Literal[4, 8]
    block: Literal[16, 32, 64, 128]
    rotated: bool
    balanced: bool
    """Each input is multiplied by a gain of its own before it is rounded, and its weights are divided by that."""


WeightPlan = dict[str, Choice]
"""By product."""


def products(decoder: Decoder) -> list[list[str]]:
    """Each layer's, and last the head's."""
    layers = [[f"decoder.layers.{index}.{name}" for name in _IN_A_LAYER] for index in range(decoder.layers)]
    return [*layers, [HEAD_PRODUCT]]


def modules_of(product: str) -> list[str]:
    parent, _, name = product.rpartition(".")
    return [f"{parent}.{module}" for module in _JOINED.get(name, [name])]


def product_of(module: str) -> str:
    """A module's weight may stand for it."""
    parent, _, name = re.sub(r"\.weight$", "", module).rpartition(".")
    return f"{parent}.{next((joined for joined, parts in _JOINED.items() if name in parts), name)}"


@dataclass(frozen=True)
class PlannedWeights:
    folder: Path
    plan: WeightPlan

    def load(self, product: str) -> tuple[Scheme, Quantized]:
        choice = self.plan[product]
        stored = load_file(_path(self.folder, product, choice))
        scales = stored["scales"].astype(np.float32)
        zeros = (
            unpack(stored["zeros"], 4)[:, : scales.shape[1]] if choice.bits == 4 else np.full(scales.shape, 128, "B")
        )
        scheme = Scheme(choice.bits, choice.block, choice.rotated, stored.get("gains"))
        return scheme, Quantized(unpack(stored["codes"], choice.bits), scales, zeros)


def save_rounded(folder: Path, product: str, choice: Choice, scheme: Scheme, quantized: Quantized) -> int:
    """Return the bytes that it takes in an engine."""
    stored = {"codes": pack(quantized.codes, choice.bits), "scales": quantized.scales.astype(np.float16)}
    if choice.bits == 4:
        stored["zeros"] = pack(quantized.zeros, 4)
    if scheme.gains is not None:
        stored["gains"] = scheme.gains
    with atomic_file(_path(folder, product, choice)) as scratch:
        save_file(stored, scratch)
    return sum(values.nbytes for values in stored.values())


def _path(folder: Path, product: str, choice: Choice) -> Path:
    return folder / f"{product}.{'-'.join(str(int(value)) for value in choice.model_dump().values())}.safetensors"
