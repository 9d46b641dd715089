"""Builds and opens TensorRT engines."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llava_trt import stages
from llava_trt.backends.base import BuildSettings, Engine, Runtime, kv_bytes_per_token, refuse_options
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.tensorrt.device import device_index
from llava_trt.backends.tensorrt.gpu import Gpu
from llava_trt.backends.tensorrt.runner import TensorRtRunner, padded_length
from llava_trt.backends.tensorrt.signatures import Signature, decoder_signature
from llava_trt.backends.tensorrt.vision import VisionDetails, build_vision, load_vision
from llava_trt.checkpoint.description import Decoder
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.dtypes import numpy_dtype
from llava_trt.errors import UserError, validated
from llava_trt.language.scheduler import Scheduler
from llava_trt.memory import require_memory
from llava_trt.options import BuildOptions, DType, LoadOptions

DEFAULT_DTYPE: DType = "float16"

_MAX_CHUNK = 512
# Host memory for a build, in copies of the weights. The parser holds one and the plan another; TensorRT-RTX, having
# no GPU to work on, takes a third.
_WEIGHT_COPIES = {availability.TENSORRT: 2, availability.RTX: 3}


class Details(VisionDetails):
    """The sizes that the plans were built with, so that a later release can choose others."""

    cache_length: int
    max_chunk: int

    def decoder(self, decoder: Decoder, settings: BuildSettings) -> Signature:
        return decoder_signature(decoder, settings.dtype, settings.max_batch_size, self.cache_length, self.max_chunk)


def cannot_run(options: BuildOptions) -> str | None:
    return availability.cannot_run()


def check_build(options: BuildOptions) -> None:
    refuse_options(options, "tensorrt", "weights", "vision_weights", "tp_size", "language_engine", "trtllm_python")
    device_index(options)
    if problem := availability.cannot_build():
        raise UserError(problem)


def environment(options: BuildOptions) -> dict[str, str]:
    return availability.environment(device_index(options))


def build(checkpoint: Checkpoint, settings: BuildSettings, options: BuildOptions, folder: Path) -> dict[str, Any]:
    from llava_trt.backends.tensorrt.builder import build_plans
    from llava_trt.graphs.write import write_decoder

    _require_host_memory(checkpoint, settings)
    device, cache_length = device_index(options), padded_length(settings.max_seq_len)
    details = Details(
        **build_vision(checkpoint, settings, folder, device),
        cache_length=cache_length,
        max_chunk=min(_MAX_CHUNK, cache_length),
    )
    build_plans(
        lambda scratch: write_decoder(checkpoint, scratch, ("portable",), settings.dtype, cache_length),
        [details.decoder(checkpoint.description.decoder, settings)],
        folder,
        device,
    )
    return details.model_dump()


def open(engine: Engine, embed: stages.Embedder, options: LoadOptions) -> Runtime:
    refuse_options(options, "tensorrt", "language_engine", "trtllm_python")
    details = validated(Details, engine.details, "manifest entry")
    description, settings = engine.description, engine.settings
    decoder = details.decoder(description.decoder, settings)
    slot_bytes = details.cache_length * kv_bytes_per_token(description.decoder, settings.dtype)
    gpu = Gpu(engine, details.built_with, options)
    with ExitStack() as on_failure:
        on_failure.callback(gpu.close)
        gpu.require_memory([*details.signatures(description), decoder], settings.max_batch_size * slot_bytes)
        vision = load_vision(gpu, description, details, options)
        runner = TensorRtRunner(gpu, engine, decoder)
        language = Scheduler(runner, embed, engine.prefix_cache_bytes(options, settings.dtype), gpu.turns.turn)
        on_failure.pop_all()
    return Runtime(vision.tower, vision.projector, language)


def _require_host_memory(checkpoint: Checkpoint, settings: BuildSettings) -> None:
    shapes = checkpoint.weights.shapes
    parameters = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("decoder."))
    needed = _WEIGHT_COPIES[availability.library_name()] * parameters * numpy_dtype(settings.dtype).itemsize
    require_memory(needed, "Building the decoder plan", "Build on a machine with more, or in a 16-bit --dtype.")
