"""A matrix product, of inputs that `rounding` has made integers.

Each block of a row has a scale of its own. Within a block the sums are exact, so a row's result depends neither on the
other rows nor on the CPU's instructions.
"""

import math
from collections.abc import Iterator

from llava_trt.kernels.code import F32, I8, I32, I64, WIDTH, Code, Pointer, Value, Variable
from llava_trt.kernels.targets import Target
from llava_trt.kernels.weights import PANEL, STRAND

_PREFETCH_STEPS = 4


def multiply(code: Code, target: Target, bits: int, block: int) -> None:
    """A task is a panel of outputs, for one of `parts` shares of the rows. Its sums are kept in the scratch memory."""
    rows, panels, parts, blocks = code.array("rows", I64)[0], *map(code.integer, ("panels", "parts", "blocks"))
    panel, part = code.task % panels, code.task // panels
    first = rows * part // parts
    count = rows * (part + 1) // parts - first
    weights, scales, bias = code.array("codes", I32), code.array("scales"), code.array("bias") + panel * PANEL
    zeros = code.array("zeros", I8) if bits == 4 else None
    inputs, input_scales = code.array("inputs", I32), code.array("input_scales")
    totals, stride, adds = code.array("input_totals", I32), code.integer("stride"), code.integer("adds")
    y, sums = code.array("y") + first * stride + panel * PANEL, code.scratch
    lanes, steps, row_lanes = target.lanes, block * bits // 32, block * max(bits, 8) // 32

    def every_vector() -> Iterator[tuple[Value, int]]:
        return ((row, column) for row in code.range(count) for column in range(0, PANEL, WIDTH))

    def add_tile(index: Value, row: Value, height: int, column: Value, breadth: int) -> None:
        place = index * rows + first + row
        own = [inputs + (place + down) * row_lanes for down in range(height)]
        corner = weights + (panel * PANEL + (column & -STRAND)) * blocks * steps + index * steps * STRAND
        starts = {
            at: corner + at // STRAND * STRAND * blocks * steps + (column + at & STRAND - 1)
            for at in range(0, breadth, lanes)
        }
        results, stripe = [], panel * blocks + index
        for (down, across), exact in _tile(code, target, bits, starts, own, steps):
            output, at = stripe * PANEL + column + across, sums + (row + down) * PANEL + column + across
            if bits < 16:  # Codes are unsigned, and one of them means 0.
                zero = (zeros + output).load(lanes).to(I32) if zeros else code.constant(128, I32)
                exact -= totals[place + down].spread(lanes) * (zero - target.byte_offset)
            scale = (scales + output).load(lanes) * input_scales[place + down]
            results.append((at, exact.to(F32).times_plus(scale, at.load(lanes))))
        for at, result in results:  # Last, or LLVM would load each scale again after every store.
            at[0] = result

    for row, column in every_vector():
        sums[row * PANEL + column] = (bias + column).load()
    for index in code.range(blocks):
        for row, height in code.pieces(count, (target.tile_rows, 2, 1)):
            breadth = min(PANEL, lanes * 2 ** int(math.log2(target.sums // height)))
            for left in code.range(PANEL, breadth):
                add_tile(index, row, height, left, breadth)
    for row, column in every_vector():
        before = (y + row * stride + column).load().where(adds > 0, 0)
        y[row * stride + column] = before + (sums + row * PANEL + column).load()


def _tile(
    code: Code, target: Target, bits: int, weights: dict[int, Pointer], rows: list[Pointer], steps: int
) -> list[tuple[tuple[int, int], Value]]:
    """One block's sums, by row and first output. They stay in registers throughout."""
    add, halves = target.add_words if bits == 16 else target.add_bytes, 2 if bits == 4 else 1
    sums = {(down, at): Variable(code.constant([0] * target.lanes, I32)) for down in range(len(rows)) for at in weights}
    for step in code.range(steps):
        for strand in (start for at, start in weights.items() if at % STRAND == 0):
            (strand + (step + _PREFETCH_STEPS) * STRAND).prefetch()
        for half in range(halves):
            for (down, at), total in sums.items():
                codes = (weights[at] + step * STRAND).load(target.lanes)
                inputs = rows[down][step * halves + half].spread(target.lanes)
                total.value = add(total.value, (codes >> 4 * half) & 0x0F0F0F0F if bits == 4 else codes, inputs)
    return [(place, total.value) for place, total in sums.items()]
