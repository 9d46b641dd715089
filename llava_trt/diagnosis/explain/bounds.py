"""Refuses an index that is out of range before a GPU sees it.

The search tries changes that do not suit the model. On a CPU such an index raises an error, and the change is dropped.
On a GPU it ends all further use of the device in this process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_A_DIMENSION = ("index_select", "gather", "scatter", "scatter_add", "index_add", "index_copy", "index_fill")


class OutOfRange(IndexError):
    pass


class CheckedIndices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, low, size in _ranges(func.overloadpacket.__name__.rstrip("_"), args):
            if index.numel() and not index.is_meta and bool(((index < low) | (index >= size)).any()):
                raise OutOfRange(f"An index of {func} is out of range for a size of {size}.")
        return func(*args, **kwargs or {})


def _ranges(operation: str, args: Any) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, its least allowed value, and the size that it indexes."""
    if operation == "embedding":
        yield args[1], 0, len(args[0])
    elif operation in _ALONG_A_DIMENSION and args[0].ndim:
        size = args[0].shape[args[1]]
        yield args[2], -size * (operation == "index_fill"), size
    elif operation == "masked_scatter":  # Each true place takes the next value of the source.
        yield torch.broadcast_tensors(args[0], args[1])[1].sum() - 1, -1, args[2].numel()
    elif operation in ("index", "index_put"):
        dimension = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dimension], args[0].shape[dimension]
            dimension += index.ndim if is_mask else 1
