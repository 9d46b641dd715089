"""A checkpoint as transformers loads it: whole, at the dtypes asked for, and with none of its own code run unasked."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.utils import logging as transformers_logging

from llava_trt.backends.hf import assembly
from llava_trt.backends.hf.families import family_of
from llava_trt.backends.hf.fit import Fit, narrow_weights
from llava_trt.backends.hf.internals import kept_in_float32, loading_as
from llava_trt.backends.hf.layerwise import widen_as_they_run
from llava_trt.backends.hf.runtime import choose_device, quiet_and_exact
from llava_trt.checkpoint.files import StoredTensor
from llava_trt.checkpoint.parts import Parts
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.errors import UserError, first_line

_LAYERS = "decoder.layers."
# Loading changes torch's default dtype and a class attribute.
_LOADING = threading.Lock()


def load_model(
    checkpoint: Checkpoint,
    dtype: str = "float32",
    vision_dtype: str = "float32",
    device: str | None = None,
    attention: str | None = None,
) -> Any:
    """The dtypes may be float64 too. `attention` is transformers' `attn_implementation`, such as "eager"."""
    parts, target = checkpoint.parts, choose_device(device)
    with loading(checkpoint.source):
        family = family_of(parts.config)
        auto_class = getattr(transformers, family.auto_class)
        # A config can name an attention kernel to fetch from the hub, so the choice is never left to it.
        choices = {"attn_implementation": attention or "sdpa", "dtype": getattr(torch, dtype)}
        with torch.device("meta"):
            outline = auto_class.from_config(copy.deepcopy(parts.config), trust_remote_code=False, **choices)
        assembled = parts.original is not None or checkpoint.source.base is not None
        fit = narrow_weights(outline, dtype, vision_dtype, target, _unchanged_layers(parts), may_spread=not assembled)
        if assembled:
            model = assembly.outline(auto_class, parts, **choices)
            for name, kind in fit.narrow.items():
                weight = model.get_parameter(name)
                weight.data = torch.empty_like(weight, dtype=kind)
        else:
            with kept_in_float32(type(outline), family.image_paths() if vision_dtype != dtype else ()):
                model = from_pretrained(checkpoint.source, auto_class, type(outline), fit, **choices)
            if checkpoint.source.options.template:  # It may end a reply with another token.
                model.generation_config.eos_token_id = parts.generation.eos_token_id
        family(model).cast_vision(getattr(torch, vision_dtype))
        if assembled:
            assembly.fill(model, parts)
    return finished(model, target, fit)


def load_processor(checkpoint: Checkpoint) -> Any:
    """The processor with its Pillow image processor or, for a text-only model, the tokenizer."""
    return copy.deepcopy(checkpoint.parts.processor)


def finished(model: Any, device: torch.device, fit: Fit) -> Any:
    (model if fit.device_map else model.to(device)).eval()
    if fit.narrow:
        widen_as_they_run(model)
    return model


def _unchanged_layers(parts: Parts) -> list[StoredTensor]:
    """None if an adapter is merged into them, since the sums need all of float32."""
    if any(name.startswith(_LAYERS) for name in parts.updates):
        return []
    return [tensor for name, tensor in parts.tensors.items() if name.startswith(_LAYERS)]


def from_pretrained(source: CheckpointSource, auto_class: Any, model_class: Any, fit: Fit, **choices: Any) -> Any:
    """Weights get their dtypes and GPUs as they are read, so the model is never whole in float32."""
    choices = {"trust_remote_code": False, "local_files_only": True, "ignore_mismatched_sizes": True} | choices
    with loading_as(model_class, fit.narrow):
        model, report = auto_class.from_pretrained(
            source.folder, output_loading_info=True, device_map=fit.device_map, **choices
        )
    if random := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        raise UserError(
            f"transformers would leave {len(random)} weights of {source.name} random, among them "
            f"{random[0]}: they are missing or have the wrong shape. Download or convert the checkpoint again."
        )
    return model


@contextmanager
def loading(source: CheckpointSource) -> Iterator[None]:
    with _LOADING, quiet_and_exact, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        bars = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        try:
            yield
        except (OSError, ValueError, ImportError) as error:
            raise UserError(
                f"transformers cannot load {source.name}: {first_line(error)}. Check the checkpoint's files."
            ) from None
        finally:
            transformers_logging.set_tqdm_hook(bars)
