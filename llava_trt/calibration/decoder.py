"""The decoder in torch, one layer at a time, so that a model of any size can be run forwards and backwards."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from llava_trt.checkpoint.description import QUICK_GELU_SLOPE, Decoder
from llava_trt.checkpoint.weights import Weights
from llava_trt.graphs.rope import rope_tables
from llava_trt.graphs.weight_plan import modules_of, products

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
}


class Layer:
    """Layer number `decoder.layers` is the final norm and the head."""

    def __init__(self, weights: Weights, decoder: Decoder, index: int) -> None:
        self._weights, self._decoder, self._index = weights, decoder, index
        self.matrices = {product: self._joined(product, "weight") for product in products(decoder)[index]}
        biased = [product for product in self.matrices if f"{modules_of(product)[0]}.bias" in weights]
        self._biases = {product: self._joined(product, "bias") for product in biased}
        self._norms: dict[str, torch.Tensor] = {}
        self.seen: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each product's input and output in the last call."""

    def __call__(self, x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        """Sequences of these lengths, end to end: [tokens, hidden]."""
        qkv, output, gate_up, down = self.matrices
        prefix = f"decoder.layers.{self._index}"
        mixed = self._attend(self._linear(qkv, self.norm(x, f"{prefix}.input_layernorm")), lengths)
        x = x + self._linear(output, mixed)
        gate, up = self._linear(gate_up, self.norm(x, f"{prefix}.post_attention_layernorm")).chunk(2, -1)
        return x + self._linear(down, _ACTIVATIONS[self._decoder.activation](gate) * up)

    def norm(self, x: torch.Tensor, module: str = "decoder.norm") -> torch.Tensor:
        if module not in self._norms:
            self._norms[module] = self._tensor(f"{module}.weight")
        return functional.rms_norm(x, x.shape[-1:], self._norms[module], self._decoder.norm_eps)

    def _linear(self, product: str, x: torch.Tensor) -> torch.Tensor:
        y = functional.linear(x, self.matrices[product], self._biases.get(product))
        self.seen[product] = x, y
        return y

    def _attend(self, qkv: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        decoder, positions = self._decoder, np.concatenate([np.arange(length) for length in lengths])
        tables = rope_tables(decoder.rope, decoder.head_dim, max(lengths))
        cos, sin = (torch.from_numpy(table[positions, None]) for table in tables)

        def turned(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        heads = qkv.unflatten(1, (-1, decoder.head_dim))
        query, key, value = heads.split_with_sizes([decoder.heads, decoder.kv_heads, decoder.kv_heads], 1)
        parts = (part.split_with_sizes(lengths) for part in (turned(query), turned(key), value))
        return torch.cat(list(map(self._mix, *parts))).flatten(1)

    def _mix(self, *qkv: torch.Tensor) -> torch.Tensor:
        """One sequence, [tokens, heads, head_dim]."""
        query, key, value = (part.transpose(0, 1)[None] for part in qkv)
        tokens, window, mask = len(qkv[0]), self._decoder.windows[self._index], None
        if window and window < tokens:
            mask = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)

    def _joined(self, product: str, part: str) -> torch.Tensor:
        return torch.cat([self._tensor(f"{module}.{part}") for module in modules_of(product)])

    def _tensor(self, name: str) -> torch.Tensor:
        return torch.from_numpy(self._weights[name].astype(np.float32))
