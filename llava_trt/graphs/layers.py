"""What the model's structure is written in. Each dialect spells these layers its own way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from llava_trt.checkpoint.description import Activation, Decoder
from llava_trt.checkpoint.weights import Weights
from llava_trt.dtypes import Array, cast_checked
from llava_trt.graphs.builder import Graph
from llava_trt.graphs.rope import rope_tables


class CachedAttention(ABC):
    """A decoder's attention. Making one declares the graph's cache inputs."""

    @abstractmethod
    def attend(self, layer: int, qkv: str) -> str:
        """[batch, tokens, (heads + 2 * kv_heads) * head_dim] -> [batch, tokens, heads * head_dim]."""

    @abstractmethod
    def finish(self) -> None:
        """Declare the cache outputs."""


class Layers(ABC):
    dtype: str
    """What the graph computes in."""

    def __init__(self, graph: Graph, weights: Weights, stored_dtype: str) -> None:
        self.graph = graph
        self.weights = weights
        self.stored_dtype = stored_dtype

    def joined(self, names: Sequence[str]) -> Array:
        return np.concatenate([self.weights[name] for name in names]) if names[1:] else self.weights[names[0]]

    def weight(self, *names: str, dtype: str | None = None) -> str:
        """The named tensors, joined along their first axis, in `dtype` or else the graph's."""

        def make() -> Array:
            return cast_checked(self.joined(names), self.stored_dtype, f"the weight {names[0]}", "Build in float32.")

        stored = self.graph.weights.add("+".join(names), make)
        return self.graph.cast(stored, self.stored_dtype, dtype or self.dtype)

    def rope(self, decoder: Decoder, positions: int) -> tuple[str, str]:
        cos, sin = rope_tables(decoder.rope, decoder.head_dim, positions)
        return self.graph.weights.add("rope.cos", lambda: cos), self.graph.weights.add("rope.sin", lambda: sin)

    def linear(self, x: str, *modules: str) -> str:
        """Several modules that read the same input run as one, with their outputs side by side."""
        product = self.matmul(x, [f"{module}.weight" for module in modules])
        biases = [f"{module}.bias" for module in modules]
        return self.graph.op("Add", product, self.weight(*biases)) if biases[0] in self.weights else product

    def layer_norm(self, x: str, module: str, eps: float) -> str:
        graph = self.graph
        scale, bias = (self.weight(f"{module}.{part}", dtype="float32") for part in ("weight", "bias"))
        normed = graph.op("LayerNormalization", graph.cast(x, self.dtype, "float32"), scale, bias, axis=-1, epsilon=eps)
        return graph.cast(normed, "float32", self.dtype)

    def add_rms_norm(self, x: str, update: str, module: str, eps: float) -> tuple[str, str]:
        """The sum, and its norm."""
        total = self.graph.op("Add", x, update)
        return total, self.rms_norm(total, module, eps)

    @abstractmethod
    def matmul(self, x: str, names: Sequence[str]) -> str:
        """x times the transpose of the joined weights, which stay [outputs, inputs] on disk."""

    @abstractmethod
    def rms_norm(self, x: str, module: str, eps: float) -> str: ...

    @abstractmethod
    def activate(self, x: str, kind: Activation) -> str: ...

    @abstractmethod
    def full_attention(self, query: str, key: str, value: str, heads: int, head_dim: int) -> str:
        """Unmasked attention over [batch, tokens, heads * head_dim]."""

    @abstractmethod
    def cached_attention(self, decoder: Decoder, max_seq_len: int) -> CachedAttention: ...
