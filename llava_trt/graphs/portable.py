"""The portable dialect: standard operators that TensorRT 10.14 parses, typed so that 16 bits are safe."""

import math
from collections.abc import Sequence

from llava_trt.checkpoint.description import QUICK_GELU_SLOPE, Activation, Decoder
from llava_trt.checkpoint.weights import Weights
from llava_trt.graphs.builder import Graph
from llava_trt.graphs.layers import CachedAttention, Layers


class PortableLayers(Layers):
    def __init__(self, graph: Graph, weights: Weights, dtype: str) -> None:
        super().__init__(graph, weights, dtype)
        self.dtype = dtype

    def times(self, x: str, factor: float) -> str:
        return self.graph.op("Mul", x, self.graph.constant(factor, self.dtype))

    def matmul(self, x: str, names: Sequence[str]) -> str:
        return self.graph.op("MatMul", x, self.graph.transpose(self.weight(*names), 1, 0))

    def rms_norm(self, x: str, module: str, eps: float) -> str:
        graph = self.graph
        wide = graph.cast(x, self.dtype, "float32")  # Squares overflow float16 from 256 up.
        mean_square = graph.op("ReduceMean", graph.op("Mul", wide, wide), axes=[-1])
        root = graph.op("Sqrt", graph.op("Add", mean_square, graph.constant(eps, "float32")))
        normed = graph.cast(graph.op("Div", wide, root), "float32", self.dtype)
        return graph.op("Mul", normed, self.weight(f"{module}.weight"))

    def activate(self, x: str, kind: Activation) -> str:
        graph = self.graph
        if kind == "relu":
            return graph.op("Relu", x)
        if kind in ("silu", "quick_gelu"):
            return graph.op("Mul", x, graph.op("Sigmoid", x if kind == "silu" else self.times(x, QUICK_GELU_SLOPE)))

        def apply(operator: str, value: str, number: float) -> str:
            return graph.op(operator, value, graph.constant(number, "float32"))

        wide = graph.cast(x, self.dtype, "float32")  # The cube overflows float16 from 41 up.
        if kind == "gelu":
            curve = graph.op("Erf", apply("Div", wide, math.sqrt(2)))
        else:
            cubic = apply("Mul", graph.op("Mul", wide, graph.op("Mul", wide, wide)), 0.044715)
            curve = graph.op("Tanh", apply("Mul", graph.op("Add", wide, cubic), math.sqrt(2 / math.pi)))
        return graph.cast(graph.op("Mul", apply("Mul", wide, 0.5), apply("Add", curve, 1)), "float32", self.dtype)

    def split_heads(self, x: str, heads: int, head_dim: int) -> str:
        """[batch, tokens, heads * head_dim] -> [batch, heads, tokens, head_dim]."""
        return self.graph.transpose(self.graph.reshape(x, 0, 0, heads, head_dim), 0, 2, 1, 3)

    def join_heads(self, x: str, width: int) -> str:
        return self.graph.reshape(self.graph.transpose(x, 0, 2, 1, 3), 0, 0, width)

    def scores(self, query: str, key: str) -> str:
        return self.graph.op("MatMul", query, self.graph.transpose(key, 0, 1, 3, 2))

    def softmax(self, scores: str, visible: str | None = None) -> str:
        graph = self.graph
        wide = graph.cast(scores, self.dtype, "float32")
        if visible:
            wide = graph.op("Where", visible, wide, graph.constant(-1e30, "float32"))
        return graph.cast(graph.op("Softmax", wide, axis=-1), "float32", self.dtype)

    def full_attention(self, query: str, key: str, value: str, heads: int, head_dim: int) -> str:
        # Scaling the queries rather than the scores keeps the product inside float16's range for longer.
        scaled = self.times(query, head_dim**-0.5)
        query, key, value = (self.split_heads(x, heads, head_dim) for x in (scaled, key, value))
        return self.join_heads(self.graph.op("MatMul", self.softmax(self.scores(query, key)), value), heads * head_dim)

    def cached_attention(self, decoder: Decoder, max_seq_len: int) -> CachedAttention:
        return _ReadOnlyCache(self, decoder, max_seq_len)


class _ReadOnlyCache(CachedAttention):
    """Reads the cache in place, and outputs only the new rows, which the runner copies in.

    `positions` [batch, tokens] are the new tokens'. `cache_positions` is arange(n), with n at least 1 and at least
    every sequence's first new position: its length says how much of the cache to read. Rows at or past a sequence's
    first new position are masked, but must be finite. `new_kv` holds keys, then values, for each layer in turn.
    """

    def __init__(self, layers: PortableLayers, decoder: Decoder, max_seq_len: int) -> None:
        self._layers, self._decoder, graph = layers, decoder, layers.graph
        self._group = decoder.heads // decoder.kv_heads
        positions = graph.input("positions", "int32", ["batch", "tokens"])
        cache_positions = graph.input("cache_positions", "int32", ["cached"])
        shape: list[int | str] = ["batch", decoder.kv_heads, max_seq_len, decoder.head_dim]
        self._cache = [
            [graph.input(f"past_{kind}.{index}", layers.dtype, shape) for kind in ("key", "value")]
            for index in range(decoder.layers)
        ]
        self._cached = graph.op("Shape", cache_positions)
        self._cos, self._sin = (
            graph.unsqueeze(graph.cast(graph.op("Gather", table, positions), "float32", layers.dtype), 1)
            for table in layers.rope(decoder, max_seq_len)
        )
        self._visible = {w: self._mask(positions, cache_positions, w) for w in dict.fromkeys(decoder.windows)}
        self._new_rows: list[str] = []

    def _mask(self, positions: str, cache_positions: str, window: int | None) -> str:
        """[batch, 1, group * tokens, cached + tokens] bool."""
        graph = self._layers.graph
        queries = graph.unsqueeze(graph.op("Concat", *[positions] * self._group, axis=1), 2)
        to_cached = graph.op("Sub", queries, cache_positions)
        to_new = graph.op("Sub", queries, graph.unsqueeze(positions, 1))
        # A stale row is made to look as if it came after the query.
        written = graph.op("Less", cache_positions, graph.slice(queries, 1, 0, 1))
        behind = graph.constant(-1, "int32")
        distance = graph.op("Concat", graph.op("Where", written, to_cached, behind), to_new, axis=-1)
        visible = graph.op("Greater", distance, behind)
        if window is not None:
            visible = graph.op("And", visible, graph.op("Less", distance, graph.constant(window, "int32")))
        return graph.unsqueeze(visible, 1)

    def _rotate(self, x: str) -> str:
        graph = self._layers.graph
        first, second = graph.split(x, [self._decoder.head_dim // 2] * 2)
        real = graph.op("Sub", graph.op("Mul", first, self._cos), graph.op("Mul", second, self._sin))
        imaginary = graph.op("Add", graph.op("Mul", second, self._cos), graph.op("Mul", first, self._sin))
        return graph.op("Concat", real, imaginary, axis=-1)

    def attend(self, layer: int, qkv: str) -> str:
        layers, graph, decoder = self._layers, self._layers.graph, self._decoder
        size, counts = decoder.head_dim, (decoder.heads, decoder.kv_heads, decoder.kv_heads)
        parts = graph.split(qkv, [count * size for count in counts])
        query, key, value = (layers.split_heads(part, count, size) for part, count in zip(parts, counts, strict=True))
        key = self._rotate(key)
        self._new_rows += [key, value]
        # A group's queries go along the token axis, so keys and values are never repeated.
        query = graph.reshape(layers.times(self._rotate(query), size**-0.5), 0, decoder.kv_heads, -1, size)
        past_key, past_value = (graph.slice(cache, 2, 0, self._cached) for cache in self._cache[layer])
        # Joining scores rather than keys avoids a copy of the cache.
        scores = graph.op("Concat", layers.scores(query, past_key), layers.scores(query, key), axis=-1)
        shares = layers.softmax(scores, self._visible[decoder.windows[layer]])
        from_cache = graph.op("MatMul", graph.slice(shares, 3, 0, self._cached), past_value)
        mixed = graph.op("Add", from_cache, graph.op("MatMul", graph.slice(shares, 3, self._cached), value))
        return layers.join_heads(graph.reshape(mixed, 0, decoder.heads, -1, size), decoder.heads * size)

    def finish(self) -> None:
        graph, decoder = self._layers.graph, self._decoder
        shape: list[int | str] = [2 * decoder.layers, "batch", decoder.kv_heads, "tokens", decoder.head_dim]
        graph.output("new_kv", graph.stack(self._new_rows), self._layers.dtype, shape)
