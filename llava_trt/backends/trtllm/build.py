"""Checkpoint -> plain decoder -> TensorRT-LLM checkpoint -> engine."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from llava_trt.backends.base import BuildSettings
from llava_trt.backends.trtllm.export import export_decoder
from llava_trt.backends.trtllm.interpreter import Interpreter, visible_gpus, worker_environment
from llava_trt.backends.trtllm.process import run_step
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.progress import progress

# The Llama converter looks for "llava" and "vila" in the path that it is given, and then expects other weight names.
# So it runs in the scratch folder and is given these relative names.
EXPORTED, CONVERTED, BUILT = "decoder", "converted", "engine"


def build_language(
    checkpoint: Checkpoint, settings: BuildSettings, interpreter: Interpreter, target: Path, device: int
) -> None:
    decoder = checkpoint.description.decoder
    if interpreter.api == "llm":
        export_decoder(decoder, checkpoint.weights, settings.dtype, target)
        return
    # trtllm-build tunes every rank's engine on the first GPU that it sees.
    environment = worker_environment(interpreter.python) | visible_gpus(device, 1)
    # Beside the target, since a system's temporary folder is often too small for two copies of the weights.
    with TemporaryDirectory(dir=target.parent) as name:
        scratch = Path(name)
        export_decoder(decoder, checkpoint.weights, settings.dtype, scratch / EXPORTED)
        convert = interpreter.command(
            "convert", EXPORTED, CONVERTED, settings.dtype, settings.tp_size, settings.weights or ""
        )
        with progress("Converting it for TensorRT-LLM"):
            run_step("TensorRT-LLM's converter", convert, environment, scratch)
        shutil.rmtree(scratch / EXPORTED)
        with progress("Running trtllm-build"):
            command = [interpreter.python, "-m", "tensorrt_llm.commands.build", *_build_flags(settings)]
            run_step("trtllm-build", command, environment, scratch)
        (scratch / BUILT).rename(target)


def _build_flags(settings: BuildSettings) -> list[str]:
    length, batch = settings.max_seq_len, settings.max_batch_size
    flags = {
        "checkpoint_dir": CONVERTED,
        "output_dir": BUILT,
        "gemm_plugin": "auto",
        "max_batch_size": batch,
        "max_input_len": length,
        "max_seq_len": length,
        # The longest prompt fits in one step beside a batch that is decoding.
        "max_num_tokens": length + batch,
        # The table is split evenly over the batch, and a diagnosis injects every row of a prompt.
        "max_multimodal_len": length * batch,
        "logits_dtype": "float32",
        "context_fmha": "disable" if settings.dtype == "float32" else "enable",  # It has no float32 kernels.
        "use_paged_context_fmha": "disable",  # Only block reuse and chunked prompts need it.
    }
    return [*(f"--{name}={value}" for name, value in flags.items()), "--gather_context_logits"]
