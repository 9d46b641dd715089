"""Builds and opens ONNX Runtime engines."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from llava_trt import stages
from llava_trt.backends.base import BuildSettings, Engine, Runtime, refuse_options
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.errors import UserError
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.language.scheduler import Scheduler
from llava_trt.memory import require_memory
from llava_trt.options import BuildOptions, DType, LoadOptions

DEFAULT_DTYPE: DType = "float32"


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
            raise UserError("A tower is either bfloat16 or int8. Leave out --vision-dtype or --vision-weights.")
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
    from llava_trt.graphs.write import write_decoder, write_vision

    if settings.vision_dtype == "bfloat16":
        write_vision(checkpoint, folder, ("fused", "portable"), "float32", tapped="portable")
    else:
        write_vision(checkpoint, folder, ("fused", "portable"), settings.vision_dtype, settings.vision_weights)
    weights = rounded or settings.weights
    write_decoder(checkpoint, folder, ("fused", "portable"), settings.dtype, settings.max_seq_len, weights)
    return {}


def open(engine: Engine, embed: stages.Embedder, options: LoadOptions) -> Runtime:
    from llava_trt.backends.onnx.bfloat16_tower import warn_if_slow
    from llava_trt.backends.onnx.runner import OnnxRunner
    from llava_trt.backends.onnx.session import Cores
    from llava_trt.backends.onnx.vision import Projector, Tower

    refuse_options(options, "onnx", "language_engine", "trtllm_python")
    fix = "Build it with --weights int8 or int4, or use a machine with more."
    require_memory(needed := loaded_bytes(engine.folder, engine.settings), "This engine", fix)
    cores = Cores(options.threads)
    if bfloat16 := engine.settings.vision_dtype == "bfloat16":
        warn_if_slow()
    tower, projector = Tower(engine.folder, cores, bfloat16), Projector(engine.folder, cores)

    def close_vision() -> None:
        tower.close()
        projector.close()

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
