"""The Python that has TensorRT-LLM, and what that Python offers."""

import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from sys import executable
from typing import Literal

from llava_trt.errors import UserError
from llava_trt.options import BuildOptions

PYTHON_VARIABLE = "LLAVA_TRT_TRTLLM_PYTHON"
WORKER = Path(__file__).with_name("worker") / "__main__.py"
PROBE_SECONDS = 60
_CHOOSE = f"Set --trtllm-python or {PYTHON_VARIABLE} to a Python that has TensorRT-LLM 1.0 or later."
# Importing TensorRT-LLM starts MPI. With these from srun, it would abort or wait to join our job's other tasks.
_JOB_VARIABLE = re.compile("SLURM_|PMI_|PMIX_(?!MCA_)")
# Before 1.0.0, the executor's config lacks fields that the worker sets.
_TOO_OLD = re.compile(r"0\.|1\.0\.0(rc|\.dev)")

Api = Literal["executor", "llm"]


@dataclass(frozen=True)
class Interpreter:
    python: str
    version: str
    """TensorRT-LLM's."""
    features: frozenset[str]
    """Of engines, pytorch and prompt_embeds."""
    tensorrt_libraries: str | None = None
    """Their folder, if pip installed them."""

    @property
    def api(self) -> Api:
        """executor: engines, up to 1.2. llm: an exported decoder under the LLM API."""
        return "executor" if "engines" in self.features and "prompt_embeds" not in self.features else "llm"

    @property
    def abilities(self) -> list[str]:
        """In a user's words."""
        engines, public = self.api == "executor", "prompt_embeds" in self.features
        route = "a prompt table" if engines else "prompt_embeds" if public else "a model class of llava-trt's"
        known = {
            f"takes embeddings through {route}": True,
            "builds and runs engines, with --weights, --language-engine and structured output": engines,
            "has no engines, so no --weights, --language-engine or structured output": not engines,
            "runs NVIDIA's own pipeline for `diagnose trtllm:CHECKPOINT`": "pytorch" in self.features,
        }
        return [ability for ability, has in known.items() if has]

    def rank_libraries(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A rank is a program of its own, in which no `import tensorrt` has loaded libnvinfer from pip's folder."""
        if self.tensorrt_libraries is None:
            return {}
        folders = filter(None, [self.tensorrt_libraries, environment.get("LD_LIBRARY_PATH")])
        return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}

    def command(self, task: str, *arguments: object) -> list[str]:
        return [self.python, str(WORKER), task, *map(str, arguments)]


def find_interpreter(options: BuildOptions) -> Interpreter:
    """The configured Python, or else this one. Starts no process unless there is reason to expect TensorRT-LLM."""
    python = configured_python(options)
    if not python and find_spec("tensorrt_llm") is None:
        raise UserError(f"TensorRT-LLM was not found. {_CHOOSE}")
    return _probe(python or executable)


def configured_python(options: BuildOptions) -> str | None:
    if not (chosen := options.trtllm_python or os.environ.get(PYTHON_VARIABLE)):
        return None
    if (python := shutil.which(os.path.expanduser(chosen))) is None:  # noqa: PTH111
        raise UserError(f"The TensorRT-LLM Python {chosen} is not a program. {_CHOOSE}")
    # Not resolved: a virtual environment's python is a link, and its target does not see the environment.
    return str(Path(python).absolute())


def worker_environment(python: str) -> dict[str, str]:
    """Ours, without what would point another Python at our libraries or our job, or let it send usage statistics."""
    ours = () if python == executable else ("PYTHONHOME", "PYTHONPATH")
    inherited = {name: value for name, value in os.environ.items() if not (name in ours or _JOB_VARIABLE.match(name))}
    # Its environment is not activated, and TensorRT-LLM runs programs from it to compile kernels.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(python).parent)])
    quiet = dict.fromkeys(("TRTLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1")
    return {**inherited, **quiet, "PATH": path, "PYTHONUNBUFFERED": "1"}


def visible_gpus(first: int, count: int) -> dict[str, str]:
    """The variable that shows a child process `count` of our devices."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = (visible.split(",") if visible else list(map(str, range(first + count))))[first : first + count]
    if len(chosen) < count:
        raise UserError(
            f"The engine needs {count} GPUs from cuda:{first} on, and CUDA_VISIBLE_DEVICES is {visible}. "
            "Add to it, or choose a lower --device."
        )
    return {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}


@functools.cache
def _probe(python: str) -> Interpreter:
    try:
        done = subprocess.run(
            [python, str(WORKER), "probe"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=worker_environment(python),
            timeout=PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"Cannot run {python}: {error}. {_CHOOSE}") from None
    try:
        found = json.loads(done.stdout.splitlines()[-1])
        version, features = found["version"], frozenset(found["features"])
    except (ValueError, LookupError, TypeError):
        said = next(reversed(done.stderr.strip().splitlines()), f"status {done.returncode}")[:300]
        raise UserError(f"{python} did not answer as Python 3.10 or later does ({said}). {_CHOOSE}") from None
    if version is None:
        raise UserError(f"TensorRT-LLM is not installed in {python}. {_CHOOSE}")
    if _TOO_OLD.match(version):
        raise UserError(f"TensorRT-LLM {version} is too old to run the language model. {_CHOOSE}")
    if not features:
        raise UserError(f"TensorRT-LLM {version} has neither engines nor the PyTorch back end. {_CHOOSE}")
    return Interpreter(python, version, features, found.get("tensorrt_libraries"))
