"""Whether a model fits in memory, and how."""

import logging
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from itertools import chain, product
from typing import Any, NamedTuple

import torch

from llava_trt.backends.hf.anatomy import Anatomy, weights_of
from llava_trt.backends.hf.layerwise import layer_matrices
from llava_trt.checkpoint.files import StoredTensor
from llava_trt.memory import NotEnoughMemoryError, require_memory

logger = logging.getLogger(__name__)

# Activations and the cache of a short request, as a share of the weights.
HEADROOM = 1.15


class Fit(NamedTuple):
    narrow: dict[str, torch.dtype]
    """The weights to hold in 16 bits."""
    device_map: dict[str, int] | None
    """Each module's GPU, if the usual one does not hold them all."""


def narrow_weights(
    outline: Any,
    dtype: str,
    vision_dtype: str,
    device: torch.device,
    stored: Iterable[StoredTensor],
    may_spread: bool = True,
) -> Fit:
    """The first way in which the model fits. None of them changes its numbers. Refuses one that fits in no way.

    `stored` includes the tensors that the decoder's layers are filled from, unchanged.
    """
    anatomy = Anatomy(outline)
    parts = ((anatomy.language_weights, dtype), (anatomy.vision_weights, vision_dtype))
    whole = {
        id(weight): weight.numel() * getattr(torch, name).itemsize for weights, name in parts for weight in weights
    }
    try:
        _require(sum(whole.values()), dtype, device)
        return Fit({}, None)
    except NotEnoughMemoryError as error:
        shortage = error
    ways: list[tuple[dict[str, torch.dtype], dict[int, int]]] = [({}, whole)]
    kinds = {tensor.dtype for tensor in stored if len(tensor.shape) > 1}
    if dtype == "float32" and kinds in ({"float16"}, {"bfloat16"}):
        matrices = layer_matrices(outline)
        halved = {id(weight): 2 * weight.numel() for weight in matrices.values()}
        ways.append((dict.fromkeys(matrices, getattr(torch, str(kinds.pop()))), whole | halved))
    # A device that the user named has an index, and is honoured.
    several = may_spread and device == torch.device("cuda") and torch.cuda.device_count() > 1
    for spread, (narrow, sizes) in product((False, True)[: 1 + several], ways):
        device_map = _over_gpus(anatomy, sizes) if spread else None
        if not spread:
            try:
                _require(sum(sizes.values()), dtype, device)
            except NotEnoughMemoryError as error:
                shortage = error
                continue
        elif device_map is None:
            continue
        elif not find_spec("accelerate"):
            logger.warning("transformers would fit on several GPUs. For that, run: pip install accelerate")
            break
        else:
            logger.info("transformers does not fit on the first GPU, so its layers go on %s.", {*device_map.values()})
        if narrow:
            logger.info(
                "The weights do not fit in float32, so each layer is widened as it runs. That is slower, and as exact."
            )
        return Fit(narrow, device_map)
    raise shortage


def _over_gpus(anatomy: Anatomy, sizes: dict[int, int]) -> dict[str, int] | None:
    """Only the decoder's layers leave the first GPU, so that every stage takes and gives its values there."""
    layers = {layer: sum(sizes[id(weight)] for weight in weights_of(layer)) for layer in anatomy.layers}
    # Measuring rounding holds one layer in float64.
    spare = 8 * max((sum(weight.numel() for weight in weights_of(layer)) for layer in layers), default=0)
    room = {gpu: torch.cuda.mem_get_info(gpu)[0] / HEADROOM - spare for gpu in range(torch.cuda.device_count())}
    places, gpu = dict[Any, int](), 0
    for part, size in {None: sum(sizes.values()) - sum(layers.values()), **layers}.items():
        while room[gpu] < size:
            if (gpu := gpu + 1) not in room:
                return None
        room[gpu] -= size
        places[part] = gpu
    return {name: places.get(part, places[None]) for name, part in _beside(anatomy.model, layers.__contains__)}


def _beside(module: Any, is_layer: Callable[[Any], bool], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The layers, and all that lies beside them. To name a module above them would move them to its device."""
    own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    yield from ((prefix + name, None) for name, _ in own)
    for name, child in module.named_children():
        if is_layer(child) or not any(map(is_layer, child.modules())):
            yield prefix + name, child
        else:
            yield from _beside(child, is_layer, f"{prefix}{name}.")


def _require(weight_bytes: int, dtype: str, device: torch.device) -> None:
    needed = int(HEADROOM * weight_bytes)
    what, narrower = f"transformers in {dtype}", "--dtype bfloat16, " if getattr(torch, dtype).itemsize > 2 else ""
    require_memory(needed, what, f"Use {narrower}an engine with --weights int8, or a machine with more memory.")
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        require_memory(needed, f"On {device}, {what}", f"Use {narrower}--device cpu, or a larger GPU.", free)
