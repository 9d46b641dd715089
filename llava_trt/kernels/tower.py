"""A vision tower with integer weights, for one tile at a time."""

import numpy as np

from llava_trt.checkpoint.description import Tower
from llava_trt.dtypes import Array
from llava_trt.kernels.layers import LayerSteps, cache_shapes
from llava_trt.kernels.targets import Target
from llava_trt.kernels.weights import PATCHES, POSITIONS, StoredWeights, aligned_zeros


class IntegerTower:
    def __init__(self, tower: Tower, weights: StoredWeights, target: Target, threads: int) -> None:
        hidden, patch = tower.hidden_size, 3 * tower.patch_size**2
        self._layers = layers = LayerSteps(weights, target, threads, tower.tokens, max(hidden, patch, tower.mlp_size))
        self._tower = tower
        self._patches, self._x, mixed, qkv, wide = map(
            layers.buffer, (patch, hidden, hidden, 3 * hidden, tower.mlp_size)
        )
        keys, values = map(aligned_zeros, cache_shapes(1, tower.heads, hidden // tower.heads, tower.tokens))
        self._positions = weights.floats(POSITIONS, tower.tokens, hidden)
        self._class_token = weights.floats("tower.class_embedding", hidden) if tower.class_token else None

        def norm(module: str) -> dict:
            return layers.norm("layer_norm", f"tower.{module}", hidden, tower.norm_eps)

        self._norms = {name: norm(name) for name in ("pre_norm", "post_norm") if getattr(tower, name)}
        layers.positions[:] = range(tower.tokens)
        layers.set_rows(tower.tokens)
        layers.linear(PATCHES, self._patches, x := self._x)
        self._ends = [len(layers.program)]
        for layer in (f"layers.{index}" for index in range(tower.layers)):
            layers.linear(f"tower.{layer}.self_attn.qkv_proj", x, qkv, **norm(f"{layer}.layer_norm1"))
            layers.attention(qkv, mixed, keys, values)
            layers.linear(f"tower.{layer}.self_attn.out_proj", mixed, x, adds=True)
            layers.linear(f"tower.{layer}.mlp.fc1", x, wide, **norm(f"{layer}.layer_norm2"))
            layers.linear(f"tower.{layer}.mlp.fc2", wide, x, adds=True, source=tower.activation)
            self._ends.append(len(layers.program))

    def features(self, pixels: Array) -> Array:
        """[3, size, size] -> [tokens, width]."""
        tower = self._tower
        states = self.states(pixels, set(tower.feature_layers))
        features = np.concatenate([states[index] for index in tower.feature_layers], -1)
        return self._normed("post_norm", features)[tower.drop_first_token :]

    def states(self, pixels: Array, wanted: set[int]) -> dict[int, Array]:
        """0 is the first block's input."""
        tower, x, program = self._tower, self._x, self._layers.program
        grid, patch = tower.grid, tower.patch_size
        program.finish()
        squares = pixels[:, : grid * patch, : grid * patch].reshape(3, grid, patch, grid, patch)
        self._patches[tower.class_token :] = squares.transpose(1, 3, 0, 2, 4).reshape(grid * grid, -1)
        program.run(0, done := self._ends[0])
        if tower.class_token:
            x[0] = self._class_token
        x[:] = self._normed("pre_norm", x + self._positions)
        states = {}
        for index in sorted(wanted):
            program.run(done, done := self._ends[index])
            states[index] = x.copy()
        return states

    def _normed(self, name: str, x: Array) -> Array:
        if not (norm := self._norms.get(name)):
            return x
        centred = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt(np.einsum("ij,ij->i", centred, centred)[:, None] / x.shape[1] + norm["eps"])
        normed: Array = centred / deviation * norm["norm_weight"] + norm["norm_bias"]
        return normed
