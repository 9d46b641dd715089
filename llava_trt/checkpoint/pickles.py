"""Tensors in a file that `torch.save` wrote. torch's restricted unpickler reads it, so none of its code runs."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

from llava_trt.dtypes import Array, numpy_dtype
from llava_trt.errors import UserError, first_line


def unreadable_weights(path: Path, error: Exception) -> UserError:
    # Deleting a file from the hub's cache would only link the same damaged copy again.
    return UserError(
        f"Cannot read the weights in {path} ({first_line(error)}). "
        f"Download the file again; for a hub model, with `hf download MODEL {path.name} --force-download`."
    )


class PickledTensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._mappable = zipfile.is_zipfile(path)
        tensors = self._load()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
        self.halves = {name: dtype for name, dtype in dtypes.items() if dtype in ("float16", "bfloat16")}
        # The format from before torch 1.6 can only be read whole.
        self._whole = None if self._mappable else tensors

    def read(self, name: str) -> Array:
        import torch

        # Mapped again for each tensor, because pages of a file that stays mapped count towards the process's memory.
        tensor = (self._whole or self._load())[name].detach()
        if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise UserError(
                f"The weight {name} is stored as {tensor.dtype}. Use the unquantised checkpoint, with --weights."
            )
        brain = tensor.dtype == torch.bfloat16
        values: Array = tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16")) if brain else tensor.numpy()
        return values.copy()

    def _load(self) -> dict[str, Any]:
        import torch

        try:
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mappable)
        except pickle.UnpicklingError:
            raise UserError(
                f"{self._path} is damaged or holds more than weights, and code from a checkpoint is never run. "
                "Download it again, or save its tensors alone."
            ) from None
        except Exception as error:  # A damaged file can raise anything.
            raise unreadable_weights(self._path, error) from None
        if isinstance(content, dict):
            content = content.get("state_dict", content)  # A training checkpoint has the optimiser's state too.
        if not isinstance(content, dict):
            raise UserError(f"{self._path} does not hold tensors by name. Save the model's state_dict.")
        return {str(name): tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}


def table_of_contents(path: Path) -> bytes:
    """The pickle that holds the tensors' names, as bytes. Empty if the file keeps none apart from its data."""
    try:
        with zipfile.ZipFile(path) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except zipfile.BadZipFile:
        return b""
