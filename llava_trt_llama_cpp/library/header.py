"""A projector file's metadata, which the multimodal API does not show. ggml's own reader gives it."""

import ctypes
import os
from typing import Any, NamedTuple

import llama_cpp

from llava_trt_llama_cpp.messages import Unusable

_UINT32, _STRING = 4, 8


class _ReadOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


class Header(NamedTuple):
    projector: str | None
    any_resolution: bool
    weights: str | None


def read_header(path: str) -> Header:
    if not (file := _call("init_from_file", ctypes.c_void_p, os.fsencode(path), _ReadOptions(True))):
        raise Unusable(f"{path} is damaged, or is not a GGUF file. Convert or copy it again.")
    file = ctypes.c_void_p(file)

    def place(key: str) -> ctypes.c_int64 | None:
        at = _call("find_key", ctypes.c_int64, file, key.encode())
        return None if at < 0 else ctypes.c_int64(at)

    def value(key: str, kind: int, getter: str, result: Any) -> Any:
        if (at := place(key)) is None or _call("get_kv_type", ctypes.c_int, file, at) != kind:
            return None
        return _call(getter, result, file, at)

    projector = value("clip.projector_type", _STRING, "get_val_str", ctypes.c_char_p)
    file_type = value("general.file_type", _UINT32, "get_val_u32", ctypes.c_uint32)
    header = Header(
        projector and projector.decode(errors="replace"),
        place("clip.vision.image_grid_pinpoints") is not None,
        None if file_type is None else weights_name(file_type),
    )
    _call("free", None, file)
    return header


def weights_name(file_type: int) -> str:
    return llama_cpp.llama_ftype_name(file_type).decode().removeprefix("(guessed) ").removeprefix("all ")


def _call(name: str, result: Any, *arguments: Any) -> Any:
    function = llama_cpp.llama_cpp._lib[f"gguf_{name}"]
    function.restype = result
    return function(*arguments)
