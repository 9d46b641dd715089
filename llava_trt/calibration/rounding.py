"""Rounds a matrix one input at a time, and lets the inputs still to come make up for each error.

This is GPTQ, in the form that needs one Cholesky factor and no inverse. The grid of each block is fixed first, so that
the inputs can go in order of importance and blocks still lie as the kernels want them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from llava_trt.backends.hf.precision import input_steps
from llava_trt.dtypes import Array
from llava_trt.graphs.quantize import Quantized, Scheme

# The diagonal of the inputs' covariance grows by this share, since a few tokens carry most of the cost.
DAMPING = 0.15
# The share of the covariance that counts every token alike.
PLAIN_SHARE = 0.3
_RANGES = (1.0, 0.94, 0.88, 0.82)
_INPUTS_AT_ONCE, _TOKENS_AT_ONCE, _WEIGHTS_AT_ONCE, _BAND = 64, 512, 2**24, 192


@dataclass(frozen=True)
class Evidence:
    """What the requests show of one product. An error e in its output at token t costs about
    ½ · tokens[t] · Σ outputs · e² of KL."""

    inputs: torch.Tensor  # [tokens, inputs]
    tokens: torch.Tensor  # [tokens]
    outputs: torch.Tensor  # [outputs], summing to 1


class Product:
    def __init__(self, weight: torch.Tensor, evidence: Evidence) -> None:
        self._weight, self._evidence = weight, evidence
        inputs, costs = evidence.inputs, evidence.tokens
        energy = torch.linalg.vector_norm(inputs, dim=1).square().clamp(min=1e-20)
        shares = (1 - PLAIN_SHARE) * costs / (costs @ energy).clamp(min=1e-30) + PLAIN_SHARE / (energy * len(energy))
        self._covariance = _covariance(inputs, (shares * (costs @ energy)).sqrt())

    def gains(self) -> Array:
        """Halfway between inputs of even size and weights of even size, where the two roundings cost least together."""
        weights = self._evidence.outputs @ self._weight.square()
        sizes = [_floored(values) for values in (weights, self._covariance.diagonal())]
        gains = (sizes[0] / sizes[1]) ** 0.25
        return (gains / gains.log().mean().exp()).numpy()

    def round(self, scheme: Scheme) -> tuple[Quantized, float]:
        """The rounded weights, and the KL that they and the rounding of their inputs are expected to cost."""
        covariance = _as_input(_as_input(self._covariance, scheme).T, scheme)
        covariance += torch.diag(DAMPING * _floored(covariance.diagonal()))
        order = covariance.diagonal().argsort(descending=True, stable=True)
        backwards = order.flip(0)
        factor = torch.linalg.cholesky(covariance[backwards][:, backwards]).flip(0, 1)
        left = factor.diagonal().square()  # What an input's error still costs once the later ones have made up for it.
        feedback = (factor / factor.diagonal()).T.contiguous()
        importance = torch.empty_like(left).scatter_(0, order, left)
        noise, parts, cost = self._input_noise(scheme), [], 0.0
        step = max(_WEIGHTS_AT_ONCE // len(order), 1)
        for rows, outputs in zip(self._weight.split(step), self._evidence.outputs.split(step), strict=True):
            weight = _as_input(rows, scheme, weights=True)
            scales, zeros = _grid(weight.unflatten(1, (-1, scheme.block)), importance.view(-1, scheme.block), scheme)
            codes, misses = _round_in_order(weight, scales, zeros, order, feedback, scheme)
            cost += float(outputs @ (misses.square() @ left + weight.square() @ noise)) / 2
            parts.append((codes.unflatten(1, (-1, scheme.block)), scales, zeros.byte()))
        return Quantized(*(torch.cat(part).numpy() for part in zip(*parts, strict=True))), cost

    def _input_noise(self, scheme: Scheme) -> torch.Tensor:
        """The variance that rounding to int8 adds to each input, summed over the tokens by their cost."""
        costs, total = self._evidence.tokens, torch.zeros(())
        for inputs, some in zip(
            self._evidence.inputs.split(_TOKENS_AT_ONCE), costs.split(_TOKENS_AT_ONCE), strict=True
        ):
            steps = input_steps(_as_input(inputs, scheme).unflatten(1, (-1, scheme.block)), scheme)
            total = total + some @ steps.square() / 12
        return total.repeat_interleave(scheme.block)


def _covariance(inputs: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Of the scaled tokens. It is symmetric, so only the bands on and above the diagonal are worked out."""
    upper = torch.zeros(width := inputs.shape[1], width)
    for some, scale in zip(inputs.split(_TOKENS_AT_ONCE), scales.split(_TOKENS_AT_ONCE), strict=True):
        scaled = some * scale[:, None]
        for start in range(0, width, _BAND):
            upper[start : start + _BAND, start:].addmm_(scaled[:, start : start + _BAND].T, scaled[:, start:])
    return upper.triu_() + upper.triu(1).T


def _floored(squares: torch.Tensor) -> torch.Tensor:
    """An input that the requests never lit may still be used by others."""
    return squares + 0.01 * squares.median() + 1e-8 * squares.mean() + 1e-30


def _as_input(values: torch.Tensor, scheme: Scheme, weights: bool = False) -> torch.Tensor:
    """Along the last axis, as the operator sees them."""
    if scheme.gains is not None:
        values = values * torch.from_numpy(1 / scheme.gains if weights else scheme.gains)
    if spare := -values.shape[1] % scheme.block:
        values = functional.pad(values, (0, spare))
    if scheme.rotated:
        values = (values.reshape(-1, scheme.block) @ torch.from_numpy(scheme.rotation)).view(values.shape)
    return values


def _grid(blocks: torch.Tensor, importance: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's step, which float16 holds exactly, and the code that means 0."""

    def storable(steps: torch.Tensor) -> torch.Tensor:
        return steps.clamp(2**-24, 65504).half().float()

    if scheme.bits == 8:
        return storable(blocks.abs().amax(2) / 127), torch.full(blocks.shape[:2], 128.0)
    low, high = blocks.amin(2).clamp(max=0), blocks.amax(2).clamp(min=0)
    best = [torch.full_like(low, torch.inf), storable(high - low), torch.zeros_like(low)]
    for share in _RANGES:
        steps = storable((high - low) * share / 15)
        zeros = (7.5 - (low + high) / (2 * steps)).round().clamp(0, 15)
        exact = blocks / steps[..., None]
        misses = exact.round().clamp_(-zeros[..., None], 15 - zeros[..., None]).sub_(exact)
        error = misses.square_().mul_(importance).sum(2) * steps.square()
        best = [new.where(error < best[0], old) for new, old in zip((error, steps, zeros), best, strict=True)]
    return best[1], best[2]


def _round_in_order(
    weight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    order: torch.Tensor,
    feedback: torch.Tensor,
    scheme: Scheme,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes; and in rounding order, how far each fell from the value that would have made up for earlier errors."""
    exact = weight.T[order].contiguous()
    wanted, errors, codes = exact.clone(), torch.empty_like(exact), np.empty(exact.shape, np.uint8)
    # The inner loop is in NumPy, whose calls cost a fifth of torch's.
    steps, offsets = (np.ascontiguousarray(values.numpy().T) for values in (scales, zeros))
    exact_, wanted_, errors_, feedback_ = (values.numpy() for values in (exact, wanted, errors, feedback))
    inputs, top = order.tolist(), 2**scheme.bits - 1
    for start in range(0, len(inputs), _INPUTS_AT_ONCE):
        stop = min(start + _INPUTS_AT_ONCE, len(inputs))
        wanted[start:stop].addmm_(feedback[start:stop, :start], errors[:start])
        for at in range(start, stop):
            step, zero = steps[block := inputs[at] // scheme.block], offsets[block]
            wanted_[at] += np.einsum("i,ij->j", feedback_[at, start:at], errors_[start:at])
            code = codes[inputs[at]] = np.minimum(np.maximum(np.rint(wanted_[at] / step) + zero, 0), top)
            value = (code - zero) * step
            errors_[at] = exact_[at] - value
            wanted_[at] -= value
    return torch.from_numpy(codes).T.contiguous(), wanted.T
