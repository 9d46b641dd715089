"""Attention in float32, in two kernels: one appends keys and values to the cache, and one attends.

For each slot and key head, keys lie as [position / 16, head_dim, 16] and values as [head_dim / 16, position, 16].
Both products then read whole vectors, one after another.
"""

import operator
from collections.abc import Callable

from llava_trt.kernels.code import F32, I32, I64, WIDTH, Code, Pointer, Value, Variable
from llava_trt.kernels.maths import exp
from llava_trt.kernels.targets import Target


class _Heads:
    """The arguments that both kernels take. Only a decoder's attention is `causal`, and rotates by position."""

    def __init__(self, code: Code, causal: bool) -> None:
        self.code = code
        self.heads, self.kv_heads, self.size = map(code.integer, ("heads", "kv_heads", "head_dim"))
        self.capacity, self.stripes = code.integer("capacity"), (self.size + WIDTH - 1) // WIDTH
        self.positions, self._slots = code.array("positions", I64), code.array("slots", I64)
        self._qkv, self._stride = code.array("qkv"), code.integer("stride")
        self._keys, self._values = code.array("keys"), code.array("values")
        self._waves = (code.array("cos"), code.array("sin")) if causal else None

    def cache(self, row: Value, kv_head: Value) -> tuple[Pointer, Pointer]:
        positions = (self._slots[row] * self.kv_heads + kv_head) * self.capacity
        return self._keys + positions * self.size, self._values + positions * self.stripes * WIDTH

    def head(self, row: Value, index: Value) -> Pointer:
        return self._qkv + row * self._stride + index * self.size

    def rotate(self, row: Value, index: Value, write: Callable[[Value, Value], None]) -> None:
        x, half = self.head(row, index), self.size // 2
        if self._waves is None:
            for at in self.code.range(self.size):
                write(at, x[at])
            return
        cos, sin = (table + self.positions[row] * half for table in self._waves)
        for at in self.code.range(half):
            first, second, along, across = x[at], x[at + half], cos[at], sin[at]
            write(at, first * along - second * across)
            write(at + half, second * along + first * across)


def append(code: Code, _target: Target, causal: bool) -> None:
    """A task is a row."""
    heads, row = _Heads(code, causal), code.task
    position = heads.positions[row]
    for kv_head in code.range(heads.kv_heads):
        keys, values = heads.cache(row, kv_head)
        key = keys + position // WIDTH * WIDTH * heads.size + position % WIDTH
        heads.rotate(row, heads.heads + kv_head, lambda at, x: key.__setitem__(at * WIDTH, x))  # noqa: B023
        value = heads.head(row, heads.heads + heads.kv_heads + kv_head)
        for stripe in code.range(heads.stripes):
            values[(stripe * heads.capacity + position) * WIDTH] = (value + stripe * WIDTH).load()


def attend(code: Code, target: Target, causal: bool) -> None:
    """A task is one key head, and a span of rows that follow each other in one sequence."""
    heads = _Heads(code, causal)
    rows, span = (code.array(name, I64)[0] for name in ("rows", "span"))
    spans = (rows + span - 1) // span
    y, y_stride, window = code.array("y"), code.integer("y_stride"), code.integer("window")
    kv_head, first = code.task // spans, code.task % spans * span
    tokens, group, size = span.at_most(rows - first), heads.heads // heads.kv_heads, heads.stripes * WIDTH
    count, (keys, values) = tokens * group, heads.cache(first, kv_head)

    def seen(row: Value) -> tuple[Value, Value]:
        stop = heads.positions[row] + 1 if causal else rows
        return (stop - window).at_least(0), stop

    start, stop = seen(first)[0], seen(first + tokens - 1)[1]
    origin = start // WIDTH * WIDTH
    vectors = (stop - origin + WIDTH - 1) // WIDTH
    # An odd number of cache lines, so that the rows do not compete for the same ones.
    queries, sums, stride = code.scratch, code.scratch + count * size, (vectors // 2 * 2 + 1) * WIDTH
    scores = sums + (count + WIDTH - 1) // WIDTH * WIDTH
    scale = code.constant(1.0) / code.intrinsic("sqrt", heads.size.to(F32))
    for index in code.range(count):
        query = queries + index * size
        head = kv_head * group + index % group
        heads.rotate(first + index // group, head, lambda at, x: query.__setitem__(at, x * scale))  # noqa: B023
    keys += origin * heads.size
    _multiply(target, (scores, stride), (queries, size), (keys, heads.size * WIDTH), count, vectors, heads.size)
    for index in code.range(count):
        own_start, own_stop = seen(first + index // group)
        sums[index] = _softmax(scores + index * stride, vectors * WIDTH, own_start - origin, own_stop - origin)
    weights, stripes = (scores + (start - origin), stride), (values + start * WIDTH, heads.capacity * WIDTH)
    _multiply(target, (queries, size), weights, stripes, count, heads.stripes, stop - start)
    for index in code.range(count):
        mixed = y + (first + index // group) * y_stride + (kv_head * group + index % group) * heads.size
        share = code.constant(1.0) / sums[index]
        for at, piece in code.pieces(heads.size, (WIDTH, 1)):
            mixed[at] = (queries + index * size + at).load(piece) * share


def _softmax(scores: Pointer, length: Value, start: Value, stop: Value) -> Value:
    """In place, and not yet divided by the sum, which is returned. Outside `start` to `stop` it is 0."""
    code, lowest = scores.code, -3e38

    def masked(values: Value, at: Value, other: float) -> Value:
        places = code.constant(range(WIDTH), I32) + at.to(I32)
        return values.where((places >= start.to(I32)) & (places < stop.to(I32)), other)

    top, total = (Variable(code.constant([first] * WIDTH)) for first in (lowest, 0.0))
    for at in code.range(length, WIDTH):
        top.value = top.value.at_least(masked((scores + at).load(), at, lowest))
    best = top.value.folded(Value.at_least)
    for at in code.range(length, WIDTH):
        scores[at] = weights = masked(exp((scores + at).load() - best), at, 0)
        total.value += weights
    return total.value.folded(operator.add)


def _multiply(
    target: Target,
    result: tuple[Pointer, Value],
    left: tuple[Pointer, Value],
    right: tuple[Pointer, Value],
    rows: Value,
    vectors: Value,
    depth: Value,
) -> None:
    """Each pointer comes with its stride: between rows, and for `right` between columns of vectors."""
    code = rows.code
    for row, height in code.pieces(rows, (6, 2, 1)):
        room = target.sums * target.lanes // WIDTH // height
        for column, breadth in code.pieces(vectors, (4, 1) if room >= 4 else (2, 1) if room >= 2 else (1,)):
            places = [(down, across) for down in range(height) for across in range(breadth)]
            sums = {place: Variable(code.constant([0.0] * WIDTH)) for place in places}
            for step in code.range(depth):
                for (down, across), total in sums.items():
                    weights = (right[0] + (column + across) * right[1] + step * WIDTH).load()
                    total.value = weights.times_plus((left[0] + (row + down) * left[1])[step], total.value)
            for (down, across), total in sums.items():
                result[0][(row + down) * result[1] + (column + across) * WIDTH] = total.value
