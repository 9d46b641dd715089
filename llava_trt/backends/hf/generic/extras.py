"""What a processor gives beside pixels and token ids, as JSON, and back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

# Longer tensors, which are mostly masks, are written as runs of equal values.
_SPELLED_OUT = 16


def to_json(values: Mapping[str, Any]) -> str:
    return json.dumps(dict(values), default=_written, sort_keys=True, separators=(",", ":"))


def from_json(text: str) -> dict[str, Any]:
    return dict(json.loads(text, object_hook=_read))


def stand_in(shape: Sequence[int]) -> torch.Tensor:
    """Zeros in the place of pixels. They take no memory, and little JSON."""
    return torch.zeros(()).expand(*shape)


def is_stand_in(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() > 1 and not any(value.stride())


def joined(outputs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """An image processor's outputs for single images, as one for them all."""
    return {key: _joined([output[key] for output in outputs]) for key in outputs[0]}


def placed(values: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    def place(value: Any) -> Any:
        return value.to(device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value

    return {key: place(value) for key, value in values.items()}


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if not torch.is_tensor(values[0]):
        return values[0]
    rest = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
    if is_stand_in(values[0]):
        return stand_in([sum(map(len, values)), *rest])
    padded = [value.new_zeros((len(value), *rest)) for value in values]
    for target, value in zip(padded, values, strict=True):
        target[tuple(map(slice, value.shape))] = value
    return torch.cat(padded)


def _written(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    tensor = torch.as_tensor(value)
    written = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    if is_stand_in(tensor):
        return written
    if tensor.numel() <= _SPELLED_OUT:
        return written | {"values": tensor.flatten().tolist()}
    values, counts = tensor.flatten().unique_consecutive(return_counts=True)
    return written | {"values": values.tolist(), "counts": counts.tolist()}


def _read(written: dict[str, Any]) -> Any:
    if not {"dtype", "shape"} <= written.keys():
        return written
    if "values" not in written:
        return stand_in(written["shape"])
    values = torch.tensor(written["values"], dtype=getattr(torch, written["dtype"]))
    if "counts" in written:
        values = values.repeat_interleave(torch.tensor(written["counts"]))
    return values.reshape(written["shape"])
