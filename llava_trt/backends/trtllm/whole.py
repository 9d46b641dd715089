"""A checkpoint that TensorRT-LLM's PyTorch back end loads whole, in a worker."""

from pathlib import Path

from llava_trt.backends.tensorrt.device import device_index
from llava_trt.backends.trtllm.interpreter import Interpreter, visible_gpus, worker_environment
from llava_trt.backends.trtllm.process import LOG_VARIABLE, Calls
from llava_trt.backends.trtllm.worker.wire import Message
from llava_trt.errors import EngineError, UserError
from llava_trt.options import LoadOptions
from llava_trt.progress import progress


def open_whole(folder: Path, interpreter: Interpreter, max_seq_len: int, options: LoadOptions) -> Calls:
    if "pytorch" not in interpreter.features:
        raise UserError(f"TensorRT-LLM {interpreter.version} has no PyTorch back end. Install a whole release.")
    gpus = options.tp_size or 1
    variables = worker_environment(interpreter.python) | visible_gpus(device_index(options), gpus)
    if options.threads:
        variables["OMP_NUM_THREADS"] = str(options.threads)
    fields = {"folder": str(folder), "max_seq_len": max_seq_len, "gpus": gpus}
    opening = Message("open", {**fields, "trust_remote_code": options.trust_remote_code})
    try:
        with progress("Starting TensorRT-LLM"):
            return Calls("The TensorRT-LLM worker", interpreter.command("checkpoint"), variables, opening)
    except EngineError as error:
        raise EngineError(
            f"{error} Set {LOG_VARIABLE}=1 to see its whole log. For a model that TensorRT-LLM does not load whole, "
            "such as LLaVA-1.5, diagnose the checkpoint with --backend trtllm."
        ) from None
