"""From a user's options to what will be built, and the fingerprint under which it is cached."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from llava_trt import __version__
from llava_trt.backends.base import ENGINE_BACKENDS, BuildSettings, get_backend
from llava_trt.backends.trtllm.language_engine import engine_settings
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.engine.manifest import Calibration
from llava_trt.errors import UserError
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.options import BackendName, BuildOptions

DEFAULT_MAX_BATCH_SIZE = 8


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def library_versions() -> dict[str, str]:
    """transformers counts for an engine too: it reads the config and sets up the tokenizer."""
    return {"llava-trt": __version__, "transformers": version("transformers")}


@dataclass(frozen=True)
class BuildPlan:
    """Made without reading the checkpoint's config, so that a cached engine is found without transformers."""

    source: CheckpointSource
    backend: BackendName
    options: BuildOptions
    environment: dict[str, str]
    calibration: Calibration | None = None
    rounded: PlannedWeights | None = None

    @property
    def fingerprint(self) -> str:
        parts = [self.source.identity, self._choices(), self.options.language_engine, self.environment]
        if self.backend == "onnx" and {"weights", "vision_weights"} & self._choices().keys():
            parts.append("own kernels")  # A quantised graph still opens, but is slower, so it is built again.
        return fingerprint(*parts, *([self.calibration.model_dump()] if self.calibration else []))

    def settings(self, description: ModelDescription) -> BuildSettings:
        positions, options = description.decoder.max_positions, self.options
        if (options.max_seq_len or 0) > positions:
            raise UserError(f"This model has {positions} positions. Use a --max-seq-len of at most that.")
        if description.vision is None and (options.vision_dtype or options.vision_weights):
            raise UserError("This model has no vision stage. Leave out --vision-dtype and --vision-weights.")
        choices = self._choices()
        length = min(positions, choices.get("max_seq_len", description.default_max_seq_len))
        return BuildSettings(**choices | {"max_seq_len": length})

    def _choices(self) -> dict[str, Any]:
        defaults = {
            "dtype": get_backend(self.backend).DEFAULT_DTYPE,
            "vision_dtype": "float32",
            "max_batch_size": DEFAULT_MAX_BATCH_SIZE,
            "tp_size": 1,
        }
        if self.options.language_engine:
            defaults |= engine_settings(self.options.language_engine)
        given = self.options.model_dump(include=set(BuildSettings.model_fields), exclude_none=True)
        if self.calibration:
            given["weights"] = f"int{min(choice.bits for choice in self.calibration.plan.values())}"
        return defaults | given | {"backend": self.backend}


def choose_backend(options: BuildOptions) -> BackendName:
    """The back end asked for or else the best one that runs here and honours the options."""
    if options.backend == "hf":
        raise UserError("The hf back end runs a checkpoint as it is, with nothing to build. Choose another --backend.")
    name: BackendName | None = options.backend
    if name is None and (options.language_engine or options.trtllm_python or options.tp_size):
        name = "trtllm"
    if name is None:
        name = next((other for other in ENGINE_BACKENDS[:-1] if _suits(other, options)), ENGINE_BACKENDS[-1])
    return name


def _suits(name: BackendName, options: BuildOptions) -> bool:
    backend = get_backend(name)
    if getattr(options, "device", None) == "cpu" or backend.cannot_run(options):
        return False
    try:
        backend.check_build(options)
    except UserError:
        return False
    return True


def plan_build(source: CheckpointSource, name: BackendName, options: BuildOptions) -> BuildPlan:
    return BuildPlan(source, name, options, library_versions() | get_backend(name).environment(options))
