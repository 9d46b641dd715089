"""The fused dialect: ONNX Runtime's own operators. It computes in float32, whatever the weights are stored in."""

from collections.abc import Sequence

from llava_trt.checkpoint.description import QUICK_GELU_SLOPE, Activation, Decoder
from llava_trt.errors import UserError
from llava_trt.graphs.layers import CachedAttention, Layers


class FusedLayers(Layers):
    dtype = "float32"

    def matmul(self, x: str, names: Sequence[str]) -> str:
        return self.graph.op("com.microsoft.FusedMatMul", x, self.weight(*names), transB=1)

    def rms_norm(self, x: str, module: str, eps: float) -> str:
        return self.graph.op("SimplifiedLayerNormalization", x, self.weight(f"{module}.weight"), axis=-1, epsilon=eps)

    def add_rms_norm(self, x: str, update: str, module: str, eps: float) -> tuple[str, str]:
        inputs = [x, update, self.weight(f"{module}.weight")]
        normed, _, _, total = self.graph.node(
            "com.microsoft.SkipSimplifiedLayerNormalization", inputs, [None, "", "", None], epsilon=eps
        )
        return total, normed

    def activate(self, x: str, kind: Activation) -> str:
        if kind in ("silu", "quick_gelu"):
            return self.graph.op("com.microsoft.QuickGelu", x, alpha=1.0 if kind == "silu" else QUICK_GELU_SLOPE)
        operators = {"gelu": "com.microsoft.Gelu", "gelu_tanh": "com.microsoft.FastGelu", "relu": "Relu"}
        return self.graph.op(operators[kind], x)

    def full_attention(self, query: str, key: str, value: str, heads: int, head_dim: int) -> str:
        return self.graph.op("com.microsoft.MultiHeadAttention", query, key, value, num_heads=heads)

    def cached_attention(self, decoder: Decoder, max_seq_len: int) -> CachedAttention:
        return _InPlaceCache(self, decoder, max_seq_len)


class _InPlaceCache(CachedAttention):
    """Appends to the cache in place, provided that each `present_*` is bound to the same memory as its `past_*`.

    `last_positions` [batch] is each sequence's last new position, and `total_length` the largest of them plus one.
    Several new tokens can follow a cached prefix only in a batch of one.
    """

    def __init__(self, layers: FusedLayers, decoder: Decoder, max_seq_len: int) -> None:
        if decoder.head_dim % 16:
            raise UserError(
                f"ONNX Runtime needs a head_dim that is a multiple of 16, not {decoder.head_dim}. Use another back end."
            )
        self._graph, self._decoder = layers.graph, decoder
        self._shape: list[int | str] = ["batch", decoder.kv_heads, max_seq_len, decoder.head_dim]
        self._shared_inputs = [
            self._graph.input("last_positions", "int32", ["batch"]),
            self._graph.input("total_length", "int32", []),
            *layers.rope(decoder, max_seq_len),
        ]
        self._presents: list[str] = []

    def attend(self, layer: int, qkv: str) -> str:
        graph, decoder = self._graph, self._decoder
        past = [graph.input(f"past_{kind}.{layer}", "float32", self._shape) for kind in ("key", "value")]
        present = [name.replace("past", "present") for name in past]
        self._presents += present
        return graph.node(
            "com.microsoft.GroupQueryAttention",
            [qkv, "", "", *past, *self._shared_inputs],
            [None, *present],
            num_heads=decoder.heads,
            kv_num_heads=decoder.kv_heads,
            do_rotary=1,
            local_window_size=decoder.windows[layer] or -1,
        )[0]

    def finish(self) -> None:
        for name in self._presents:
            self._graph.output(name, name, "float32", self._shape)
