"""What this machine has of the NVIDIA stack. With no driver, asking whether plans can run imports none of it."""

import ctypes
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from llava_trt.errors import UserError, first_line, install_hint

TENSORRT, RTX = "tensorrt", "tensorrt_rtx"
TITLES = {TENSORRT: "TensorRT", RTX: "TensorRT-RTX"}
EXTRAS = {TENSORRT: "tensorrt", RTX: "tensorrt-rtx"}
_OLDEST = {TENSORRT: (10, 14), RTX: (1, 7)}


def cannot_run() -> str | None:
    """What is missing for running plans, with the fix."""
    return gpu_problem() or library_problem(library_name())


def cannot_build() -> str | None:
    """What is missing for building plans, with the fix. TensorRT-RTX needs no GPU for that."""
    if not installed(RTX) and gpu_problem():
        return f"Building plans without a usable NVIDIA GPU needs TensorRT-RTX. {install_hint(EXTRAS[RTX])}"
    return library_problem(library_name())


def environment(device: int = 0, library: str | None = None) -> dict[str, str]:
    """What a plan built here is tied to. TensorRT-RTX compiles for the GPU when it loads a plan."""
    name = library or library_name()
    return {name: import_library(name).__version__} | ({} if name == RTX else {"gpu": gpu_name(device)})


def library_name() -> str:
    """The module that builds plans here: TensorRT where it can, as it tunes them on the GPU itself."""
    return RTX if installed(RTX) and (not installed(TENSORRT) or gpu_problem()) else TENSORRT


def gpu_properties(device: int) -> Any:
    status, properties = cuda_runtime().cudaGetDeviceProperties(device)
    if status:
        raise UserError(f"Cannot use cuda:{device} ({status.name}). Choose a --device that nvidia-smi lists.")
    return properties


def gpu_name(device: int) -> str:
    properties = gpu_properties(device)
    name = properties.name.split(b"\0")[0].decode()
    return f"{name} (compute capability {properties.major}.{properties.minor})"


def cuda_runtime() -> Any:
    return import_module("cuda.bindings.runtime")


def import_library(name: str) -> Any:
    return import_module(name)


def installed(name: str) -> bool:
    return find_spec(name) is not None


def has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def gpu_problem() -> str | None:
    if not has_driver():
        return (
            "No NVIDIA driver was found. Use a machine with an NVIDIA GPU (in Docker, --gpus all), or --backend onnx."
        )
    try:
        status, _ = cuda_runtime().cudaGetDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"cuda-bindings cannot be loaded ({first_line(error)}). {install_hint(EXTRAS[TENSORRT])}"
    if status:
        return (
            f"CUDA finds no usable GPU ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES; "
            "CUDA 13 needs driver 580 or later."
        )
    return None


def library_problem(name: str) -> str | None:
    hint = install_hint(EXTRAS[name])
    if not installed(name):
        return f"{TITLES[name]} is not installed. {hint}"
    try:
        version = import_library(name).__version__
    except (ImportError, OSError) as error:
        return f"{TITLES[name]} cannot be loaded ({first_line(error)}). {hint}"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST[name]:
        return f"{TITLES[name]} {version} is older than {'.'.join(map(str, _OLDEST[name]))}. {hint}"
    return None
