"""Whether a model fits in memory, and how."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from llava_trt.backends.hf.anatomy import Anatomy
from llava_trt.backends.hf.layerwise import layer_matrices
from llava_trt.checkpoint.files import StoredTensor
from llava_trt.memory import NotEnoughMemoryError, require_memory

logger = logging.getLogger(__name__)

# Activations and the cache of a short request, as a share of the weights.
HEADROOM = 1.15


def narrow_weights(
    outline: Any, dtype: str, vision_dtype: str, device: torch.device, stored: Iterable[StoredTensor]
) -> dict[str, torch.dtype]:
    """The weights to hold in 16 bits: none if the model fits as it is. Refuses one that does not fit either way.

    `stored` includes the tensors that the decoder's layers are filled from, unchanged.
    """
    anatomy = Anatomy(outline)
    sizes = ((anatomy.language_weights, dtype), (anatomy.vision_weights, vision_dtype))
    needed = sum(weight.numel() * getattr(torch, name).itemsize for weights, name in sizes for weight in weights)
    try:
        _require(needed, dtype, device)
        return {}
    except NotEnoughMemoryError:
        kinds = {tensor.dtype for tensor in stored if len(tensor.shape) > 1}
        if dtype != "float32" or kinds not in ({"float16"}, {"bfloat16"}):
            raise
    matrices = layer_matrices(outline)
    _require(needed - 2 * sum(weight.numel() for weight in matrices.values()), dtype, device)
    logger.info("The weights do not fit in float32, so each layer is widened as it runs. That is slower, and as exact.")
    return dict.fromkeys(matrices, getattr(torch, str(kinds.pop())))


def _require(weight_bytes: int, dtype: str, device: torch.device) -> None:
    needed = int(HEADROOM * weight_bytes)
    what, narrower = f"transformers in {dtype}", "--dtype bfloat16, " if getattr(torch, dtype).itemsize > 2 else ""
    require_memory(needed, what, f"Use {narrower}an engine with --weights int8, or a machine with more memory.")
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        require_memory(needed, f"On {device}, {what}", f"Use {narrower}--device cpu, or a larger GPU.", free)
