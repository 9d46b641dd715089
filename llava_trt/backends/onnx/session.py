"""ONNX Runtime sessions that share the CPU's cores by taking turns."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnxruntime

from llava_trt.backends.turns import Turns
from llava_trt.cores import usable_cores
from llava_trt.errors import EngineError, first_line
from llava_trt.memory import available_memory

onnxruntime.disable_telemetry_events()


class Cores(Turns):
    def __init__(self, threads: int | None) -> None:
        super().__init__()
        self.threads = threads or usable_cores()


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


class Session:
    """One graph. It loads on first use, so that a text prompt never pays for the tower."""

    runtime = "ONNX Runtime"

    def __init__(self, path: Path, cores: Cores) -> None:
        self._path = path
        self._cores = cores
        self._loaded: Any = None
        self._closed = False
        self._version = _version(path)

    def binding(self) -> Any:
        with self._running() as session:
            return session.io_binding()

    def run_bound(self, binding: Any) -> None:
        with self._running() as session:
            session.run_with_iobinding(binding)

    def run(self, output: str, inputs: dict[str, Any]) -> Any:
        with self._running() as session:
            return session.run([output], inputs)[0]

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def unload(self) -> None:
        """Until its next use."""
        self._loaded = None

    def close(self) -> None:
        self._loaded, self._closed = None, True

    def _open(self, path: Path, threads: int) -> Any:
        # Packing the weights on every core loads a third sooner, but holds all the unpacked ones until it ends.
        stored = sum(file.stat().st_size for file in path.parent.glob("*.weights"))
        return open_session(path, threads, pack_in_parallel=8 * stored < available_memory())

    @contextmanager
    def _running(self) -> Iterator[Any]:
        with self._cores.turn():
            if self._closed:
                raise EngineError("The model is closed. Load it again.")
            if self._loaded is None and _version(self._path) != self._version:
                # Otherwise a new tower could run with the old decoder.
                raise EngineError(f"{self._path.parent} was rebuilt or deleted while in use. Load it again.")
            try:
                self._loaded = self._loaded or self._open(self._path, self._cores.threads)
                yield self._loaded
            except Exception as error:  # ONNX Runtime's errors share no base class.
                raise EngineError(
                    f"{self.runtime} failed on {self._path} ({first_line(error)}). "
                    "Check the free memory, or rebuild the engine."
                ) from error


def open_session(path: Path | bytes, threads: int, pack_in_parallel: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Spinning between operators is worth much in a decode step; between runs it would starve other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.prepack.enable_parallel", str(int(pack_in_parallel)))
    # A memory plan is kept for every input shape, and prompts come in every length.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
