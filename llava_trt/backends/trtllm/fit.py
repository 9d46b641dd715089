"""What TensorRT-LLM would refuse only at the end of a long build, or would quietly compute as something else."""

import math

from llava_trt.backends.base import BuildSettings, kv_bytes_per_token
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.trtllm.interpreter import Interpreter
from llava_trt.checkpoint.description import Decoder
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.dtypes import numpy_dtype
from llava_trt.errors import UserError
from llava_trt.memory import GIB
from llava_trt.options import Quantization

# Those for which its decoding attention has a kernel.
HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_QUANTISED_BYTES = {"int8": 1.0, "fp8": 1.0, "int4": 0.5}


def check_decoder(decoder: Decoder, settings: BuildSettings, interpreter: Interpreter) -> None:
    ranks = settings.tp_size
    if decoder.heads % ranks or decoder.mlp_size % ranks or (decoder.kv_heads % ranks and ranks % decoder.kv_heads):
        raise UserError(
            f"--tp-size {ranks} does not divide this model's {decoder.heads} heads, {decoder.kv_heads} key heads and "
            f"MLP width of {decoder.mlp_size}. Use a number that does."
        )
    unsupported = {
        f"the activation {decoder.activation}": decoder.activation != "silu",
        f"attention heads of size {decoder.head_dim}": decoder.head_dim not in HEAD_SIZES,
    }
    if interpreter.api == "executor":
        unsupported |= {"MLP biases": decoder.mlp_bias, "YaRN rope scaling": decoder.rope.kind == "yarn"}
    for feature, used in unsupported.items():
        if used:
            raise UserError(f"The trtllm back end does not implement {feature}. Use --backend tensorrt.")


def check_quantisation(weights: Quantization, device: int) -> None:
    """On data-centre Blackwell, trtllm-build takes neither weight-only integers nor scales per row."""
    gpu = availability.gpu_properties(device)
    capability = gpu.major, gpu.minor
    if (10, 0) <= capability < (12, 0):
        fix = "Leave out --weights."
    elif weights == "fp8" and capability < (8, 9):
        fix = "Use --weights int8."
    else:
        return
    raise UserError(f"TensorRT-LLM cannot build {weights} engines for the {availability.gpu_name(device)}. {fix}")


def check_gpu_memory(checkpoint: Checkpoint, settings: BuildSettings, interpreter: Interpreter, device: int) -> None:
    """Counts only what the engine cannot start without, against all of the GPU's memory."""
    decoder, weights = checkpoint.description.decoder, 0.0
    for name, shape in checkpoint.weights.shapes.items():
        if name.startswith("decoder."):
            quantised = settings.weights if name.startswith("decoder.layers.") else None
            size = _QUANTISED_BYTES[quantised] if quantised else numpy_dtype(settings.dtype).itemsize
            weights += math.prod(shape) * size
    unfused = interpreter.api == "executor" and settings.dtype == "float32"
    workspace = _unfused_attention_bytes(decoder, settings) if unfused else 0
    one_request = settings.max_seq_len * kv_bytes_per_token(decoder, settings.dtype)
    needed = (weights + workspace + one_request) / settings.tp_size
    if needed > (total := availability.gpu_properties(device).totalGlobalMem):
        fix = "Use --weights or --tp-size, or lower --max-seq-len."
        if unfused:
            fix = (
                f"Attention in float32 takes {workspace / settings.tp_size / GIB:.1f} GiB of that. "
                "Lower --max-seq-len or --max-batch-size, or use a 16-bit --dtype."
            )
        raise UserError(
            f"This engine needs at least {needed / GIB:.1f} GiB on each GPU, and cuda:{device} has {total / GIB:.1f} "
            f"GiB. {fix}"
        )


def _unfused_attention_bytes(decoder: Decoder, settings: BuildSettings) -> int:
    """It reserves two buffers of scores for a full batch of the longest prompts."""
    return 2 * 4 * settings.max_batch_size * decoder.heads * settings.max_seq_len**2
