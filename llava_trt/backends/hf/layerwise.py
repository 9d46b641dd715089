"""Gives each layer its weights in another dtype only while it runs, so that no second copy of a model has to fit."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from llava_trt.backends.hf.anatomy import Anatomy, weights_of
from llava_trt.memory import return_freed_memory

# An attribute of a weight that is held narrow: a function that writes its float32 values into a tensor.
_WRITER = "llava_trt_writer"
Writer = Callable[[torch.Tensor], object]
# No power of two, so it shifts values against the grid of their dtype. Below 1, so none overflows.
_SHIFT = 11 / 16
_ROUNDED_AT_ONCE = 2**18


def casting_as_they_run(layers: Iterable[Any], dtype: torch.dtype, afresh: bool = False) -> ExitStack:
    """Until the result is closed. `afresh` has 16-bit weights written by `round_afresh`."""

    def writer(weight: torch.Tensor) -> Writer | None:
        if afresh:
            return partial(round_afresh, weight.data)
        return None if weight.dtype == dtype else _copier(weight.data)

    return _swapping(layers, dtype, writer)


def round_afresh(values: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Write 16-bit values with a new error, of the size of the one that they got when they were rounded."""
    rows = max(_ROUNDED_AT_ONCE // max(values.shape[1:].numel(), 1), 1)
    for source, part in zip(*(torch.atleast_1d(one).split(rows) for one in (values, target)), strict=True):
        part.copy_((source * _SHIFT).float() / _SHIFT if source.element_size() == 2 else source)
    return target


def layer_matrices(model: Any) -> dict[str, torch.Tensor]:
    """The weights that can be held narrow, by name. They are nearly all of a large model."""
    own = {id(weight) for layer in Anatomy(model).layers for weight in layer.parameters() if weight.ndim > 1}
    return {name: weight for name, weight in model.named_parameters() if id(weight) in own}


def widen_as_they_run(model: Any) -> None:
    """From now on, a model whose `layer_matrices` have 16 bits computes as if it had been loaded in float32."""
    for weight in layer_matrices(model).values():
        setattr(weight.requires_grad_(False), _WRITER, _copier(weight.data))
    _swapping(layers := Anatomy(model).layers, torch.float32, lambda weight: getattr(weight, _WRITER, None))
    for layer in layers:
        layer.register_forward_hook(lambda *_: return_freed_memory())


def is_narrow(weight: torch.Tensor) -> bool:
    return hasattr(weight, _WRITER)


def written_by(write: Writer, like: torch.Tensor) -> torch.nn.Parameter:
    """A weight to take the place of a narrow one. It holds no values: `write` gives them when its layer runs."""
    weight = torch.nn.Parameter(like.new_zeros(()).expand(like.shape), requires_grad=False)
    setattr(weight, _WRITER, write)
    return weight


def _copier(values: torch.Tensor) -> Writer:
    return lambda target: target.copy_(values)


def _swapping(layers: Iterable[Any], dtype: torch.dtype, writer: Callable[[torch.Tensor], Writer | None]) -> ExitStack:
    # Layers take turns with one set of tensors, because fresh memory costs more than the copying does.
    spare: dict[object, torch.Tensor] = {}
    held: list[tuple[torch.Tensor, torch.Tensor]] = []

    def swap(layer: Any, _inputs: Any) -> None:
        for number, weight in enumerate(weights_of(layer)):
            if write := writer(weight):
                if (key := (number, weight.shape, weight.device)) not in spare:
                    spare[key] = torch.empty_like(weight, dtype=dtype)
                write(spare[key])
                held.append((weight, weight.data))
                weight.data = spare[key]

    def restore(*_: Any) -> None:
        while held:
            weight, values = held.pop()
            weight.data = values

    hooks = ExitStack()
    for layer in layers:
        hooks.enter_context(layer.register_forward_pre_hook(swap))
        # The last to swap is the first to restore.
        hooks.enter_context(layer.register_forward_hook(restore, prepend=True, always_call=True))
    return hooks
