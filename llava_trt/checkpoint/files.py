"""A checkpoint's files: its JSON settings, and its tensors under the names that they have on disk."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from llava_trt.checkpoint import pickles
from llava_trt.dtypes import Array
from llava_trt.errors import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
NON_LORA_FILE = "non_lora_trainables.bin"
PROJECTOR_FILE = "mm_projector.bin"
# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HALVES = {"F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    dtype: str | None = None
    """If the file gives it as a float of 16 bits: "float16" or "bfloat16"."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}. Give a checkpoint folder or an engine folder.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({first_line(error)}). Fix it, or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Fix it, or download it again.")
    return content


def has_weights(folder: Path) -> bool:
    return _weights_file(folder) is not None


def stored_tensors(folder: Path) -> list[StoredTensor]:
    if (file := _weights_file(folder)) is None:
        raise UserError(
            f"{folder} has no model.safetensors, no pytorch_model.bin and no index of shards. Download the weights too."
        )
    if file.suffix != ".json":
        return tensors_in(file)
    shards = sorted(set(read_json(file).get("weight_map", {}).values()))
    return [tensor for shard in shards for tensor in tensors_in(folder / shard)]


def mentions(folder: Path, text: str) -> bool:
    """Whether the name of some tensor of the whole model in `folder` has this text. It unpickles nothing."""
    if (file := _weights_file(folder)) is None:
        return False
    if file.suffix == ".bin":
        return text.encode() in pickles.table_of_contents(file)
    names = read_json(file).get("weight_map", ()) if file.suffix == ".json" else [t.name for t in tensors_in(file)]
    return isinstance(names, dict | list) and any(text in str(name) for name in names)


def _weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)


def tensors_in(path: Path) -> list[StoredTensor]:
    if path.suffix == ".safetensors":
        return _safetensors_tensors(path)
    file = pickles.PickledTensors(path)
    return [
        StoredTensor(name, shape, partial(file.read, name), file.halves.get(name))
        for name, shape in file.shapes.items()
    ]


def _safetensors_tensors(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            forms = {name: (tuple((part := file.get_slice(name)).get_shape()), part.get_dtype()) for name in names}
    except (OSError, SafetensorError) as error:
        raise pickles.unreadable_weights(path, error) from None
    return [
        StoredTensor(name, shape, partial(_read_tensor, path, name), _HALVES.get(dtype))
        for name, (shape, dtype) in forms.items()
    ]


def _read_tensor(path: Path, name: str) -> Array:
    # Opened for each tensor, because pages of a file that stays mapped count towards the process's memory.
    with safe_open(path, "numpy") as file:
        if (dtype := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"The weight {name} is stored as {dtype}. Use the unquantised checkpoint, with --weights.")
        tensor: Array = file.get_tensor(name)
    return tensor
