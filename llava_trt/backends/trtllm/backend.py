"""The `trtllm` back end."""

import dataclasses
import logging
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llava_trt import stages
from llava_trt.backends.base import BuildSettings, Engine, Runtime, refuse_options
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.tensorrt.device import device_index
from llava_trt.backends.trtllm.build import build_language
from llava_trt.backends.trtllm.fit import check_decoder, check_gpu_memory, check_quantisation
from llava_trt.backends.trtllm.interpreter import Interpreter, find_interpreter, visible_gpus, worker_environment
from llava_trt.backends.trtllm.language import StartWorker, WorkerLanguage
from llava_trt.backends.trtllm.language_engine import (
    LanguageEngine,
    built_engine,
    check_release,
    engine_folder,
    engine_stamp,
    exported_decoder,
)
from llava_trt.backends.trtllm.process import LOG_VARIABLE, Worker
from llava_trt.backends.trtllm.worker.wire import Message
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.errors import UserError
from llava_trt.options import BuildOptions, DType, LoadOptions
from llava_trt.progress import progress

NAME = "trtllm"
DEFAULT_DTYPE: DType = "float16"
LANGUAGE_FOLDER = "language"

logger = logging.getLogger(__name__)


def cannot_run(options: BuildOptions) -> str | None:
    try:
        find_interpreter(options)
    except UserError as error:
        return str(error)
    return availability.cannot_run()


def check_build(options: BuildOptions) -> None:
    refuse_options(options, NAME, "vision_weights")
    if options.weights in ("int16", "int8-per-channel"):
        raise UserError(f"--weights {options.weights} is for onnx. On trtllm, use int8, which has one scale a channel.")
    if options.weights and options.dtype == "float32":
        raise UserError("TensorRT-LLM quantises only 16-bit models. Leave out --weights, or use --dtype float16.")
    # TensorRT-LLM builds on the GPU that will run the engine.
    if lack := cannot_run(options):
        raise UserError(lack)
    interpreter = find_interpreter(options)
    if interpreter.api == "llm" and (options.weights or options.language_engine):
        flag = "--weights" if options.weights else "--language-engine"
        raise UserError(f"{flag} needs engines, and TensorRT-LLM {interpreter.version} has none. Use release 1.2.1.")
    if interpreter.api == "llm" and options.dtype == "float32":
        raise UserError(
            f"TensorRT-LLM {interpreter.version} has no float32 kernels. Use --dtype float16 or bfloat16, "
            "or --backend tensorrt."
        )
    if options.language_engine:
        check_release(engine_folder(options.language_engine), interpreter)
    elif options.weights:
        check_quantisation(options.weights, device_index(options))
    # Otherwise the ranks would fail to start, after the whole build.
    if options.tp_size:
        first, (_, count) = device_index(options), availability.cuda_runtime().cudaGetDeviceCount()
        if first + options.tp_size > count:
            raise UserError(
                f"--tp-size {options.tp_size} needs that many GPUs from cuda:{first} on, and CUDA finds {count} in "
                "all. Lower it."
            )


def environment(options: BuildOptions) -> dict[str, str]:
    found = {**availability.environment(device_index(options)), "tensorrt_llm": find_interpreter(options).version}
    if options.language_engine:
        folder = engine_folder(options.language_engine)
        found["language_engine"] = f"{folder} {engine_stamp(folder)}"
    return found


def build(checkpoint: Checkpoint, settings: BuildSettings, options: BuildOptions, folder: Path) -> dict[str, Any]:
    from llava_trt.backends.tensorrt.vision import build_vision

    interpreter, description = find_interpreter(options), checkpoint.description
    device = device_index(options)
    details: dict[str, Any] = {"api": interpreter.api, "tensorrt_llm": interpreter.version}
    if options.language_engine:
        own = _own_engine(options.language_engine, description, settings).folder
        details["language_engine"] = {"folder": str(own), "stamp": engine_stamp(own)}
    else:
        check_decoder(description.decoder, settings, interpreter)
        check_gpu_memory(checkpoint, settings, interpreter, device)
        build_language(checkpoint, settings, interpreter, folder.absolute() / LANGUAGE_FOLDER, device)
    if description.vision:
        details["vision"] = build_vision(checkpoint, settings, folder, device)
    return details


def open(engine: Engine, embed: stages.Embedder, options: LoadOptions) -> Runtime:
    from llava_trt.backends.tensorrt.vision import open_vision

    refuse_options(options, NAME, "prefix_cache_mib")
    if lack := cannot_run(options):
        raise UserError(lack)
    if own := engine.details.get("language_engine"):
        command = f"{engine.rebuild_command} --language-engine {shlex.quote(own['folder'])}"
        engine = dataclasses.replace(engine, rebuild_command=command)
    interpreter = find_interpreter(options)
    language_engine = _language_engine(engine, interpreter, options)
    start = _worker_starter(interpreter, language_engine, engine.description, options)
    fix = f"Set {LOG_VARIABLE}=1 to see its whole log. For another GPU, rebuild with: {engine.rebuild_command}"
    with ExitStack() as opened:
        # The plans go first, since TensorRT-LLM sizes its cache by the memory that is left.
        plans = open_vision(engine, engine.details["vision"], options) if engine.description.vision else None
        if plans:
            opened.callback(plans.close)
        with progress("Starting TensorRT-LLM"):
            language = WorkerLanguage(language_engine, start, fix, release=opened.pop_all().close)
    _report_gaps(language_engine)
    if plans is None:
        return Runtime(stages.no_vision, stages.no_vision, language)
    return Runtime(plans.tower, plans.projector, language)


def _own_engine(folder: Path, description: ModelDescription, settings: BuildSettings) -> LanguageEngine:
    own = built_engine(engine_folder(folder), description.decoder, settings)
    if description.vision and (own.table_rows or 0) < (rows := description.vision.rows_per_tile):
        raise UserError(
            f"The engine in {folder} takes {own.table_rows} image rows per request, and one image needs {rows}. "
            f"Run trtllm-build with a --max_multimodal_len of at least {rows} times the batch size of "
            f"{settings.max_batch_size}, or lower --max-batch-size."
        )
    return own


def _language_engine(engine: Engine, interpreter: Interpreter, options: LoadOptions) -> LanguageEngine:
    details, rebuild = engine.details, f"Rebuild it with: {engine.rebuild_command}"
    # An engine is tied to its release. An exported decoder is not.
    if details["api"] != interpreter.api or (
        interpreter.api == "executor" and details["tensorrt_llm"] != interpreter.version
    ):
        raise UserError(
            f"{engine.folder} was built for TensorRT-LLM {details['tensorrt_llm']}, and {interpreter.python} has "
            f"{interpreter.version}. {rebuild}"
        )
    own = details.get("language_engine")
    if options.language_engine and not (own and engine_folder(options.language_engine) == Path(own["folder"])):
        raise UserError(
            f"{engine.folder} was not built with this --language-engine. Give the checkpoint as the model instead."
        )
    if own:
        if engine_stamp(Path(own["folder"])) != own["stamp"]:
            raise UserError(f"The engine in {own['folder']} has changed or moved since it was checked. {rebuild}")
        return _own_engine(Path(own["folder"]), engine.description, engine.settings)
    folder, decoder = engine.folder.absolute() / LANGUAGE_FOLDER, engine.description.decoder
    if interpreter.api == "llm":
        return exported_decoder(folder, decoder, engine.settings)
    return built_engine(folder, decoder, engine.settings)


def _worker_starter(
    interpreter: Interpreter, engine: LanguageEngine, description: ModelDescription, options: LoadOptions
) -> StartWorker:
    variables = worker_environment(interpreter.python) | visible_gpus(device_index(options), engine.gpus)
    if engine.gpus > 1:
        variables |= interpreter.rank_libraries(variables)
    if options.threads:
        variables["OMP_NUM_THREADS"] = str(options.threads)
    limits = engine.limits
    windows = [min(window or limits.max_seq_len, limits.max_seq_len) for window in description.decoder.windows]
    model = {
        "api": interpreter.api,
        "folder": str(engine.folder),
        "dtype": engine.dtype,
        "vocab_size": limits.vocab_size,
        "max_seq_len": limits.max_seq_len,
        "max_batch_size": limits.max_batch_size,
        "gpus": engine.gpus,
        "windows": windows,
    }

    def start(on_message: Callable[[Message], None], on_exit: Callable[[str], None]) -> Worker:
        worker = Worker(interpreter.command("serve"), variables, on_message, on_exit)
        worker.send(Message("open", model))
        return worker

    return start


def _report_gaps(engine: LanguageEngine) -> None:
    if not engine.takes_whole_prompts:
        logger.warning(
            "The language engine's prompt table holds %d rows per request, so only image rows are injected. "
            "For whole prompts, build it with a --max_multimodal_len of %d times the batch size.",
            engine.table_rows,
            engine.limits.max_seq_len,
        )
    if not engine.context_logits:
        logger.warning("The language engine gives no prompt logits. Build it with --gather_context_logits.")
