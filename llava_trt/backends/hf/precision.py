"""Makes a loaded model compute as an engine does, to measure what rounding alone costs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any
from unittest.mock import patch

import torch

from llava_trt.backends.hf.anatomy import Anatomy, weights_of
from llava_trt.backends.hf.families import VisionFamily, family_of
from llava_trt.backends.hf.layerwise import casting_as_they_run, is_narrow, round_afresh, written_by
from llava_trt.backends.hf.runtime import to_numpy
from llava_trt.graphs.quantize import LARGEST_CODE, Quantized, Scheme, quantize, scheme_for
from llava_trt.graphs.weight_plan import HEAD_PRODUCT, PlannedWeights, modules_of, product_of
from llava_trt.memory import require_memory
from llava_trt.options import Quantization

Rounding = Quantization | PlannedWeights | None
_WEIGHTS_AT_ONCE = 2**18  # Few enough to stay in the cores' caches.
_MANY_ROWS = 64  # Enough to repay widening a layer's weights.


def _quantized_linears(
    model: Any, weights: Rounding, vision_weights: Quantization | None
) -> Iterator[tuple[Any, Scheme, Quantized | None]]:
    """The layers that an engine quantises: the decoder's and the head, and those in the tower's blocks.

    A plan brings its own codes.
    """
    layers = torch.nn.ModuleList(Anatomy(model).layers)
    parents = [(layers, "decoder.layers", weights), (model.get_output_embeddings(), HEAD_PRODUCT, weights)]
    if vision_weights and isinstance(family := family_of(model.config)(model), VisionFamily):
        parents.append((family.tower_blocks, "tower", vision_weights))
    for parent, prefix, kind in parents:
        modules = dict(parent.named_modules(prefix=prefix))
        for name, module in modules.items():
            if not (kind and (matrix := _matrix_name(module))):
                continue
            if not isinstance(kind, PlannedWeights):
                yield module, scheme_for(name, getattr(module, matrix).shape[1], kind), None
                continue
            scheme, joined = kind.load(product := product_of(name))
            start = sum(len(modules[other].weight) for other in takewhile(name.__ne__, modules_of(product)))
            rows = slice(start, start + len(module.weight))
            yield module, scheme, Quantized(*(part[rows].copy() for part in vars(joined).values()))


def _matrix_name(module: Any) -> str:
    """open_clip's attention holds its input projection as a bare parameter."""
    if isinstance(module, torch.nn.Linear):
        return "weight"
    return "in_proj_weight" if hasattr(module, "in_proj_weight") else ""


def dequantize(model: Any, weights: Rounding, vision_weights: Quantization | None) -> None:
    """Replace weights for good with the values that a quantised engine computes with."""
    for linear, scheme, codes in _quantized_linears(model, weights, vision_weights):
        matrix = getattr(linear, _matrix_name(linear))
        write = partial(write_restored, codes or quantize(to_numpy(matrix), scheme), scheme)
        # A new parameter, so that an embedding table tied to the head keeps its values.
        if is_narrow(matrix):  # The rounded values need all of float32, and their codes only a byte each.
            rounded = written_by(write, matrix)
        else:
            write(rounded := torch.nn.Parameter(torch.empty_like(matrix), requires_grad=False))
        setattr(linear, _matrix_name(linear), rounded)


def write_restored(quantized: Quantized, scheme: Scheme, target: torch.Tensor) -> None:
    """In torch alone: a large model does this for each token, and NumPy's threads would fight torch's for the cores."""
    step, rotation = max(_WEIGHTS_AT_ONCE // target.shape[1], 1), torch.from_numpy(scheme.rotation)
    parts = (torch.from_numpy(part).split(step) for part in (quantized.codes, quantized.zeros, quantized.scales))
    for rows, codes, zeros, scales in zip(target.split(step), *parts, strict=True):
        blocks = codes.float().sub_(zeros[..., None].float()).mul_(scales[..., None])
        values = (blocks @ rotation if scheme.rotated else blocks).flatten(1)[:, : target.shape[1]]
        rows.copy_(values if scheme.gains is None else values * torch.from_numpy(scheme.gains))


@contextmanager
def rounded_inputs(model: Any, weights: Rounding, vision_weights: Quantization | None) -> Iterator[None]:
    """Round each quantised layer's input, as our kernels do."""
    with ExitStack() as hooks:
        for linear, scheme, _ in _quantized_linears(model, weights, vision_weights):
            hooks.enter_context(linear.register_forward_pre_hook(partial(_round_input, scheme)))
        yield


def input_steps(blocks: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """What each block of inputs is rounded to multiples of."""
    largest = blocks.abs().amax(-1)
    if scheme.limits_pairs:
        largest = largest.maximum((blocks[..., ::2] + blocks[..., 1::2]).abs().amax(-1))
    return largest / LARGEST_CODE[max(scheme.bits, 8)]


def _round_input(scheme: Scheme, _layer: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    values, *others = inputs
    width = values.shape[-1]
    rotation = torch.from_numpy(scheme.rotation).to(values.device)
    gains = torch.as_tensor(1.0 if scheme.gains is None else scheme.gains, device=values.device)
    padded = torch.nn.functional.pad(values.float() * gains, (0, -width % scheme.block))
    blocks = padded.unflatten(-1, (-1, scheme.block)) @ rotation
    step = input_steps(blocks, scheme)[..., None].clamp(min=torch.finfo(torch.float32).tiny)
    return (((blocks / step).round() * step @ rotation).flatten(-2)[..., :width] / gains).to(values.dtype), *others


@contextmanager
def computing_in(model: Any, dtype: str, vision_dtype: str, *, afresh: bool = False) -> Iterator[None]:
    """Run as if loaded in other dtypes. Layers are cast as they run, so no second copy has to fit.

    Run nothing else meanwhile. A 16-bit model would repeat its own errors in its own dtype, and has lost its weights'
    last bits in any other. With its weights rounded `afresh`, it errs independently of itself, as an engine does.
    """
    anatomy = Anatomy(model)
    # A tower may ask its first block for its dtype.
    parts = (
        (anatomy.vision_weights, anatomy.tower_blocks[1:], vision_dtype),
        (anatomy.language_weights, anatomy.layers, dtype),
    )
    short_of_memory = any(map(is_narrow, anatomy.language_weights))
    with ExitStack() as undo:
        for weights, layers, name in parts:
            later = {id(weight) for layer in layers for weight in weights_of(layer)}
            now = [weight for weight in weights if id(weight) not in later]
            if afresh:
                _require_copies([*now, *(weights_of(layers[0]) if layers else ())], name)
            undo.enter_context(_cast(now, name, not (short_of_memory and name == "float64"), afresh))
            undo.enter_context(casting_as_they_run(layers, getattr(torch, name), afresh))
        if dtype == "float64":  # The grouped product that mixtures of experts use has no such kernel.
            undo.enter_context(
                patch.object(model.config.get_text_config(), "_experts_implementation_internal", "eager", create=True)
            )
        undo.enter_context(spelling_out_products(model))
        yield


def spelling_out_products(model: Any) -> ExitStack:
    """The layers' products are `_product`, until the result is closed."""
    anatomy, undo = Anatomy(model), ExitStack()
    for module in torch.nn.ModuleList([*anatomy.tower_blocks, *anatomy.layers]).modules():
        if type(module) is torch.nn.Linear and "forward" not in vars(module):
            module.forward = partial(_product, module)
            undo.callback(delattr, module, "forward")
    return undo


def _product(layer: Any, values: torch.Tensor) -> torch.Tensor:
    """A 16-bit product adds in float32 and rounds once. Most CPUs do that four times as fast when it is spelt out."""
    if values.is_cpu and values.element_size() == 2 and values.shape[:-1].numel() >= _MANY_ROWS:
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(values.float(), layer.weight.float(), bias).to(values.dtype)
    return torch.nn.functional.linear(values, layer.weight, layer.bias)


def _require_copies(weights: list[torch.Tensor], dtype: str) -> None:
    """A model that runs in 16 bits to fit may have no room for them, and the system would kill the process."""
    needed = sum(weight.numel() for weight in weights if weight.is_cpu) * getattr(torch, dtype).itemsize
    require_memory(needed, "Beside the reference, measuring rounding", "Use a machine with more memory.")


@contextmanager
def _cast(weights: list[torch.Tensor], dtype: str, keep: bool, afresh: bool) -> Iterator[None]:
    """A cast that loses nothing need not `keep` the originals."""
    originals = [(weight, weight.dtype, weight.data if keep else None) for weight in weights]
    try:
        for weight in weights:
            if afresh:
                weight.data = round_afresh(weight.data, torch.empty_like(weight, dtype=getattr(torch, dtype)))
            else:
                weight.data = weight.data.to(getattr(torch, dtype))
        yield
    finally:
        for weight, own_dtype, values in originals:
            weight.data = weight.data.to(own_dtype) if values is None else values
