"""The tower in bfloat16, on OpenVINO: ONNX Runtime has no bfloat16 product for CPUs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from llava_trt.backends.onnx.session import Session
from llava_trt.errors import import_extra

logger = logging.getLogger(__name__)


def import_openvino() -> ModuleType:
    with _without_telemetry():
        return import_extra("openvino", "openvino", "A bfloat16 tower on the onnx back end")


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """OpenVINO reports each import over the network, and has no switch. Without that package it uses a silent stub."""
    modules: dict[str, Any] = sys.modules
    blocked = modules.setdefault("openvino_telemetry") is None
    try:
        yield
    finally:
        if blocked:
            del modules["openvino_telemetry"]


def has_bfloat16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def warn_if_slow() -> None:
    if not has_bfloat16():
        logger.warning(
            "This CPU has no bfloat16 instructions, so the tower will be slow: OpenVINO imitates them or computes in "
            "float32. Leave out --vision-dtype."
        )


class Bfloat16Session(Session):
    """The graph and its weights are float32. OpenVINO narrows them as it compiles."""

    runtime = "OpenVINO"

    def run(self, output: str, inputs: dict[str, Any]) -> Any:
        with self._running() as model:
            return model(inputs)[output]

    def _open(self, path: Path, threads: int) -> Any:
        model = import_openvino().Core().read_model(path)
        model.reshape([1, *model.input().partial_shape.get_max_shape()[1:]])  # A fixed shape gets faster kernels.
        return compile_narrowed(model, threads)


def compile_narrowed(model: Any, threads: int) -> Any:
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    # Otherwise each thread gets an equal share, and all wait for the busiest core.
    return import_openvino().Core().compile_model(model, "CPU", settings | {"TBB_PARTITIONER": "AUTO"})
