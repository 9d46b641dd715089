"""A decoder with integer weights."""

from collections.abc import Sequence

import numpy as np

from llava_trt.checkpoint.description import Decoder
from llava_trt.dtypes import Array
from llava_trt.graphs.rope import rope_tables
from llava_trt.graphs.weight_plan import HEAD_PRODUCT, products
from llava_trt.kernels.layers import LayerSteps
from llava_trt.kernels.targets import Target
from llava_trt.kernels.weights import StoredWeights

MAX_ROWS = 256


class IntegerDecoder:
    def __init__(
        self, decoder: Decoder, weights: StoredWeights, keys: Array, values: Array, target: Target, threads: int
    ) -> None:
        """`keys` and `values` hold one of `cache_shapes` for each layer."""
        hidden, mixed = decoder.hidden_size, decoder.heads * decoder.head_dim
        self._layers = layers = LayerSteps(weights, target, threads, MAX_ROWS, max(hidden, mixed, decoder.mlp_size))
        self._group, self._slots, self._capacity = decoder.heads // decoder.kv_heads, keys.shape[1], values.shape[4]
        widths = hidden, mixed, mixed + 2 * decoder.kv_heads * decoder.head_dim, 2 * decoder.mlp_size
        self._x, self._mixed, qkv, gate_up = map(layers.buffer, widths)
        self._logits, x = layers.buffer(decoder.vocab_size), self._x
        cos, sin = rope_tables(decoder.rope, decoder.head_dim, self._capacity)
        self._layer_ends = []

        def norm(module: str) -> dict:
            return layers.norm("rms_norm", f"decoder.{module}", hidden, decoder.norm_eps)

        for index, (to_qkv, output, to_gate_up, down) in enumerate(products(decoder)[:-1]):
            layers.linear(to_qkv, x, qkv, **norm(f"layers.{index}.input_layernorm"))
            layers.attention(qkv, self._mixed, keys[index], values[index], decoder.windows[index], cos=cos, sin=sin)
            self._attention_end = len(layers.program)
            layers.linear(output, self._mixed, x, adds=True)
            layers.linear(to_gate_up, x, gate_up, **norm(f"layers.{index}.post_attention_layernorm"))
            layers.linear(down, gate_up, x, adds=True, source=decoder.activation, gated=True)
            self._layer_ends.append(len(layers.program))
        layers.linear(HEAD_PRODUCT, x, self._logits, **norm("norm"))

    def decode(self, first_slot: int, positions: Sequence[int], embeds: Array) -> Array:
        self._give(range(first_slot, first_slot + len(embeds)), positions, embeds, one_sequence=False)
        self._layers.program.run()
        return self._logits[: len(embeds)].copy()

    def prefill(self, slot: int, start: int, embeds: Array, rows: list[int], taps: bool) -> tuple[Array, Array | None]:
        self._give([slot], range(start, start + len(embeds)), embeds, one_sequence=True)
        program, done, tapped = self._layers.program, 0, []
        for end in self._layer_ends[:-1] if taps else ():
            program.run(done, done := end)
            tapped.append(self._x[rows])
        program.run(done, self._attention_end)
        # From here on, no position reads another.
        self._x[: len(rows)], self._mixed[: len(rows)] = self._x[rows], self._mixed[rows]
        self._layers.set_rows(len(rows))
        if rows:
            program.run(self._attention_end)
        return self._logits[: len(rows)].copy(), np.stack([*tapped, self._x[: len(rows)]]) if taps else None

    def finish(self) -> None:
        self._layers.program.finish()

    def _give(self, slots: Sequence[int], positions: Sequence[int], embeds: Array, one_sequence: bool) -> None:
        if min(slots[0], *positions) < 0 or slots[-1] >= self._slots or max(positions) >= self._capacity:
            raise IndexError("a position lies outside the cache")
        self.finish()
        count, layers = len(embeds), self._layers
        self._x[:count], layers.slots[:count], layers.positions[:count] = embeds, slots, positions
        layers.set_rows(count, self._group, one_sequence)
