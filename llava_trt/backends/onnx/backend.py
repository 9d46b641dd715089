"""Builds and opens CPU engines. Graphs run on ONNX Runtime, and quantised parts on our own kernels."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from llava_trt import stages
from llava_trt.backends.base import BuildSettings, Engine, Runtime, refuse_options
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.errors import UserError
from llava_trt.graphs.files import INTEGER_PARTS, Dialect, Part
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.kernels.weights import write_weights
from llava_trt.language.runner import Runner
from llava_trt.language.scheduler import Scheduler
from llava_trt.memory import require_memory
from llava_trt.options import BuildOptions, DType, LoadOptions

DEFAULT_DTYPE: DType = "float32"
_DIALECTS: tuple[Dialect, ...] = ("fused", "portable")


def cannot_run(options: BuildOptions) -> str | None:
    device = getattr(options, "device", None)
    return None if device in (None, "cpu") else f"It runs on the CPU, not on {device}. Use --backend tensorrt or hf."


def check_build(options: BuildOptions) -> None:
    refuse_options(options, "onnx", "tp_size", "language_engine", "trtllm_python")
    if options.dtype == "bfloat16":
        raise UserError("The onnx back end cannot run bfloat16 in the language model. Use float32 or float16.")
    if options.vision_dtype == "bfloat16":
        from llava_trt.backends.onnx.bfloat16_tower import import_openvino

        if options.vision_weights:
            raise UserError("A tower is either bfloat16 or quantised. Leave out --vision-dtype or --vision-weights.")
        import_openvino()
    if options.weights == "fp8":
        raise UserError("The onnx back end cannot run fp8 weights. Use int8 or int4.")


def environment(options: BuildOptions) -> dict[str, str]:
    return {name: version(name) for name in ("onnx", "onnxruntime")}


def build(
    checkpoint: Checkpoint,
    settings: BuildSettings,
    options: BuildOptions,
    folder: Path,
    rounded: PlannedWeights | None = None,
) -> dict[str, Any]:
    from llava_trt.graphs.write import write_decoder, write_projector, write_tower

    kinds: dict[Part, Any] = {"vision": settings.vision_weights, "decoder": rounded or settings.weights}
    if vision := checkpoint.description.vision:
        narrowed = settings.vision_dtype == "bfloat16"
        stored = "float32" if narrowed else settings.vision_dtype
        if not kinds["vision"]:
            write_tower(checkpoint, vision, folder, _DIALECTS, stored, "portable" if narrowed else "fused")
        write_projector(checkpoint, vision, folder, _DIALECTS, stored)
    if not kinds["decoder"]:
        write_decoder(checkpoint, folder, _DIALECTS, settings.dtype, settings.max_seq_len)
    for part in (parts := [part for part, kind in kinds.items() if kind]):
        write_weights(checkpoint.weights, folder, part, kinds[part])
    return {INTEGER_PARTS: parts} if parts else {}


def open(engine: Engine, embed: stages.Embedder, options: LoadOptions) -> Runtime:
    from llava_trt.backends.onnx.bfloat16_tower import warn_if_slow
    from llava_trt.backends.onnx.runner import OnnxRunner
    from llava_trt.backends.onnx.session import Cores
    from llava_trt.backends.onnx.vision import Projector, Tower

    refuse_options(options, "onnx", "language_engine", "trtllm_python")
    fix = "Build it with --weights int8 or int4, or use a machine with more."
    require_memory(needed := loaded_bytes(engine.folder, engine.settings), "This engine", fix)
    cores = Cores(options.threads)
    if engine.settings.vision_dtype == "bfloat16":
        warn_if_slow()
    tower, projector = Tower(engine, cores), Projector(engine.folder, cores)

    def close_vision() -> None:
        tower.close()
        projector.close()

    runner: Runner
    if "decoder" in engine.details.get(INTEGER_PARTS, ()):
        from llava_trt.backends.onnx.integer import IntegerRunner

        runner = IntegerRunner(engine, cores, close_vision)
    else:
        runner = OnnxRunner(engine, cores, close_vision, needed)
    language = Scheduler(runner, embed, engine.prefix_cache_bytes(options, "float32"), cores.turn)
    return Runtime(tower, projector, language)


def loaded_bytes(folder: Path, settings: BuildSettings) -> int:
    """What the weights take once each graph has been used. Until then they take nothing."""
    total = 0
    for file in folder.glob("*.weights"):
        decoder = file.stem == "decoder"
        stored = (settings.weights or settings.dtype) if decoder else (settings.vision_weights or settings.vision_dtype)
        total += file.stat().st_size * (2 if stored == "float16" else 1)  # It is widened as it loads.
    return total
