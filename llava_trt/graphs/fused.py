"""The fused dialect: ONNX Runtime's own operators. It computes in float32, whatever the weights are stored in."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from llava_trt.checkpoint.description import Activation, Decoder
from llava_trt.checkpoint.weights import Weights
from llava_trt.dtypes import Array, cast_checked
from llava_trt.errors import UserError
from llava_trt.graphs.builder import Graph
from llava_trt.graphs.layers import QUICK_GELU_SLOPE, CachedAttention, Layers
from llava_trt.graphs.quantize import LEVELLING_EPSILON, Scheme, pack, quantize, scheme_for, tower_scheme
from llava_trt.graphs.weight_plan import PlannedWeights, product_of

_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level. The others dequantise the weights at every step.


class FusedLayers(Layers):
    dtype = "float32"

    def __init__(
        self, graph: Graph, weights: Weights, stored_dtype: str, quantization: str | PlannedWeights | None = None
    ) -> None:
        super().__init__(graph, weights, stored_dtype)
        self._quantization = quantization

    def linear(self, x: str, *modules: str) -> str:
        if self._quantization and modules[0].startswith("tower."):
            return self._linear_by_tile(x, *modules)
        return super().linear(x, *modules)

    def matmul(self, x: str, names: Sequence[str]) -> str:
        graph, kind = self.graph, self._quantization
        if kind is None:
            return graph.op("com.microsoft.FusedMatMul", x, self.weight(*names), transB=1)

        name, inputs = "+".join(names), self.weights.shapes[names[0]][1]
        if isinstance(kind, PlannedWeights):  # Its scales were chosen among float16's values.
            (scheme, quantized), scale_dtype = kind.load(product_of(names[0])), "float16"
        else:
            scheme, scale_dtype = scheme_for(name, inputs, kind), "float32"
            quantized = quantize(self.joined(names), scheme)
        if (gains := scheme.gains) is not None:
            x = graph.op("Mul", x, graph.weights.add(f"{name}.gains", lambda: gains))
        scales = cast_checked(quantized.scales, scale_dtype, f"the weight {names[0]}", "")
        if scheme.by_row:
            return self._matmul_by_row(self._rotate(x, scheme), name, quantized.codes, scales[:, 0])
        parts = [
            graph.weights.add(f"{name}.codes", lambda: pack(quantized.codes, scheme.bits)),
            graph.cast(graph.weights.add(f"{name}.scales", lambda: scales), scale_dtype, "float32"),
        ]
        if scheme.bits == 4:  # Eight bits use the operator's default, the middle code.
            parts.append(graph.weights.add(f"{name}.zeros", lambda: pack(quantized.zeros, scheme.bits)))
        return graph.op(
            "com.microsoft.MatMulNBits",
            self._rotate(x, scheme),
            *parts,
            N=len(scales),
            K=inputs,
            bits=scheme.bits,
            block_size=scheme.block,
            accuracy_level=_INT8_ARITHMETIC,
        )

    def _matmul_by_row(self, x: str, name: str, codes: Array, scales: Array) -> str:
        """The runtime's own rounding takes one scale for a whole batch, so that a reply would depend on the others."""
        graph = self.graph
        step, middle = np.float32(1 / 127), graph.constant(128, "uint8")
        largest = graph.op("ReduceMax", graph.op("Abs", x), axes=[-1])
        return graph.op(
            "com.microsoft.MatMulIntegerToFloat",
            graph.op("QuantizeLinear", graph.op("Div", x, largest), graph.constant(step, "float32"), middle),
            graph.weights.add(f"{name}.codes", lambda: codes.reshape(len(codes), -1).T),
            largest,
            graph.weights.add(f"{name}.scales", lambda: scales * step),
            middle,
            middle,
        )

    def _linear_by_tile(self, x: str, module: str) -> str:
        name = f"{module}.weight"
        graph, (outputs, inputs) = self.graph, self.weights.shapes[name]
        scheme = tower_scheme(outputs, inputs)
        quantized = quantize(self.weights[name], scheme)
        scales = cast_checked(quantized.scales[:, 0], "float32", f"the weight {name}", "")
        signed = (quantized.codes - quantized.zeros[..., None]).view(np.int8).reshape(outputs, inputs)
        parts = (
            graph.weights.add(f"{name}.codes", lambda: signed.T),
            graph.weights.add(f"{name}.scales", lambda: scales),
        )
        if scheme.levelled:
            ones = graph.constant(np.ones(inputs), "float32")
            x, gains = graph.node("SimplifiedLayerNormalization", [x, ones], 2, axis=-1, epsilon=LEVELLING_EPSILON)
        # As a step of its own, which the runtime shares between the products that read the same input.
        rounded, step, zero = graph.node("DynamicQuantizeLinear", [self._rotate(x, scheme)], 3)
        multiply = partial(graph.op, "com.microsoft.MatMulIntegerToFloat", rounded, parts[0], step, parts[1], zero)
        bias = self.weight(f"{module}.bias") if f"{module}.bias" in self.weights else ""
        if not scheme.levelled:
            return multiply("", bias)
        product = graph.op("Div", multiply(), gains)
        return graph.op("Add", product, bias) if bias else product

    def _rotate(self, x: str, scheme: Scheme) -> str:
        if not scheme.rotated:
            return x
        graph = self.graph
        blocks = graph.reshape(x, 0, 0, -1, scheme.block)
        return graph.reshape(graph.op("MatMul", blocks, graph.constant(scheme.rotation, "float32")), 0, 0, -1)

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
