"""Prepares a product's inputs in one pass: a norm or an activation, the gains, the rotation, and the rounding."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from llava_trt.graphs.quantize import LARGEST_CODE
from llava_trt.kernels.code import F32, I8, I16, I32, I64, WIDTH, Code, Pointer, Value, Variable
from llava_trt.kernels.maths import ACTIVATIONS, hadamard, nearest_integers
from llava_trt.kernels.targets import Target


def round_inputs(code: Code, _target: Target, source: str, gated: bool, bits: int, block: int, rotated: bool) -> None:
    """A task is a row, and `source` is a norm, an activation or "plain". Results lie as [block, row, input]."""
    row, rows, width = code.task, code.array("rows", I64)[0], code.integer("width")
    x = code.array("x") + row * code.integer("stride")
    gains, scales, totals = code.array("gains"), code.array("input_scales"), code.array("input_totals", I32)
    rounded = code.array("inputs", I16 if bits == 16 else I8)
    read, largest = _reader(code, source, gated, x, width), LARGEST_CODE[max(bits, 8)]
    for start in code.range(width, block):
        places = [start + offset for offset in range(0, block, WIDTH)]
        vectors = [_inside(read(at) * (gains + at).load(), at, width) for at in places]
        vectors = hadamard(vectors) if rotated else vectors
        # See `Scheme.limits_pairs`. Rounding both of a pair upwards gives 128 at most, which still fits.
        pairs = [vector + vector.pick([lane ^ 1 for lane in range(WIDTH)]) for vector in vectors if bits == 8]
        # As integers, floats keep their order, and NaN is the largest.
        top = _joined([vector.view(I32) & 2**31 - 1 for vector in vectors + pairs], Value.at_least).view(F32)
        factor, place = code.constant(largest) / top.at_least(1e-30), start // block * rows + row
        codes = [nearest_integers(vector * factor) for vector in vectors]
        scales[place] = top * (1 / largest / math.sqrt(block if rotated else 1))
        totals[place] = _joined(codes, operator.add)
        for index, some in enumerate(codes):
            rounded[place * block + index * WIDTH] = some.to(rounded.element)


def _joined(vectors: list[Value], join: Callable[[Value, Value], Value]) -> Value:
    return reduce(join, vectors).folded(join)


def _inside(values: Value, at: Value, width: Value) -> Value:
    """Zero past the row's end."""
    return values.where(values.code.constant(range(WIDTH), I32) < (width - at).to(I32), 0)


def _reader(code: Code, source: str, gated: bool, x: Pointer, width: Value) -> Callable[[Value], Value]:
    def plain(at: Value) -> Value:
        return (x + at).load()

    def mean(term: Callable[[Value], Value]) -> Value:
        total = Variable(code.constant([0.0] * WIDTH))
        for at in code.range(width, WIDTH):
            total.value += _inside(term(at), at, width)
        return total.value.folded(operator.add) / width.to(F32)

    if source == "plain":
        return plain
    if activate := ACTIVATIONS.get(source):
        return lambda at: activate(plain(at)) * (plain(at + width) if gated else 1)
    weight, centre = code.array("norm_weight"), mean(plain) if source == "layer_norm" else 0.0
    variance = mean(lambda at: (plain(at) - centre) * (plain(at) - centre))
    factor = code.constant(1.0) / code.intrinsic("sqrt", variance + code.real("eps"))
    if source == "rms_norm":
        return lambda at: plain(at) * factor * (weight + at).load()
    bias = code.array("norm_bias")
    return lambda at: ((plain(at) - centre) * factor).times_plus((weight + at).load(), (bias + at).load())
