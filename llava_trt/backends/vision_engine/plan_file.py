"""A user's TensorRT plan. It loads only into the version that built it: ours, or the one in TensorRT-LLM's Python."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from llava_trt.backends.tensorrt import availability
from llava_trt.backends.tensorrt.device import device_index
from llava_trt.backends.tensorrt.library import load_library
from llava_trt.backends.trtllm.interpreter import (
    PYTHON_VARIABLE,
    WORKER,
    configured_python,
    visible_gpus,
    worker_environment,
)
from llava_trt.backends.trtllm.process import Calls
from llava_trt.backends.trtllm.worker.plan import PlanError, PlanRunner, Port
from llava_trt.backends.trtllm.worker.wire import Message
from llava_trt.backends.vision_engine.files import EngineFiles
from llava_trt.backends.vision_engine.graph import Graph
from llava_trt.dtypes import Array
from llava_trt.errors import EngineError, UserError, install_hint
from llava_trt.options import LoadOptions


def open_plan(files: EngineFiles, options: LoadOptions) -> Graph:
    path = files.path
    if options.device == "cpu":
        raise UserError(f"{path} is taken for a TensorRT plan, which needs a GPU. Leave out --device cpu.")
    device, python = device_index(options), configured_python(options)
    names = [name for name in availability.TITLES if availability.installed(name)]
    attempts: list[Callable[[], Graph]] = [partial(_PlanHere, path, name, device) for name in names]
    if python:
        likelier = files.from_nvidia_example or options.trtllm_python
        attempts.insert(0 if likelier else len(attempts), partial(_PlanInWorker, path, python, device))
    if not availability.has_driver() and not python:
        raise UserError(
            f"{path} is taken for a TensorRT plan, and no NVIDIA driver was found. Use the machine that built it, "
            "or give the .onnx file that it was built from."
        )
    reasons = []
    for attempt in attempts:
        try:
            return attempt()
        except UserError as error:
            reasons.append(str(error))
    reason = " ".join(reasons) or f"TensorRT is not installed. {install_hint('tensorrt')}"
    raise UserError(
        f"Cannot load {path} as a TensorRT plan. {reason} A plan needs the TensorRT version and the GPU that built "
        f"it. If TensorRT-LLM built it, set --trtllm-python or {PYTHON_VARIABLE} to that Python."
    )


class _Plan:
    weights_dtype: str | None = None
    weight_files: Sequence[Path] = ()


class _PlanHere(_Plan):
    def __init__(self, path: Path, name: str, device: int) -> None:
        if problem := availability.gpu_problem() or availability.library_problem(name):
            raise UserError(problem)
        self._library = library = load_library(name)
        library.errors.clear()
        try:
            self._runner = PlanRunner(library.create("Runtime"), availability.cuda_runtime(), path, device)
        except PlanError as error:
            raise self._failure(error) from None
        self.inputs, self.outputs = self._runner.inputs, self._runner.outputs

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        try:
            return self._runner.run(inputs, outputs)
        except PlanError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._runner.close()

    def _failure(self, error: PlanError) -> EngineError:
        library = self._library
        cause = f" ({library.cause()})" if library.errors else ""
        return EngineError(f"In {library.title} {library.api.__version__}, {error}{cause}.")


class _PlanInWorker(_Plan):
    def __init__(self, path: Path, python: str, device: int) -> None:
        variables = worker_environment(python) | visible_gpus(device, 1)
        command = [python, str(WORKER), "vision", str(path)]
        self._calls = calls = Calls("The vision engine's worker", command, variables, Message("open"))
        self.inputs, self.outputs = ([Port(*port) for port in calls.offer[side]] for side in ("inputs", "outputs"))

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        return self._calls.call(Message("run", {"outputs": list(outputs)}, dict(inputs))).tensors

    def close(self) -> None:
        self._calls.close()
