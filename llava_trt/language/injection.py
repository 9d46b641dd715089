"""Prompt embeddings as named tensors: out of a pipeline, into one, and in safetensors files."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from llava_trt.dtypes import Array, numpy_dtype
from llava_trt.errors import UserError, first_line
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.prompt.conversation import Prompt, Span
from llava_trt.storage import atomic_file

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_VERSION_KEY = "llava_trt_format_version"
_NAMES = ("inputs_embeds", "input_ids", "image_spans", "attention_mask")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def named_tensors(prompt: Prompt, embeds: Array) -> dict[str, Array]:
    return {
        "inputs_embeds": embeds,  # [tokens, hidden]
        "input_ids": np.array(prompt.token_ids, np.int64),
        "image_spans": np.array(prompt.image_spans, np.int64).reshape(-1, 2),  # [spans, (start, stop)]
    }


def injected_request(
    inputs_embeds: Mapping[str, Any] | Array, prompt: Prompt | None, sampling: Sampling
) -> LanguageRequest:
    """A request for a caller's embeddings. The token ids are those that came with them, or else `prompt`'s."""
    given = inputs_embeds if isinstance(inputs_embeds, Mapping) else {"inputs_embeds": inputs_embeds}
    _check_names(list(given), "inputs_embeds")
    tensors = {name: _as_array(value, name) for name, value in given.items()}
    embeds = _unbatched(tensors["inputs_embeds"], 2)
    if embeds.ndim != 2 or not embeds.size or embeds.dtype.name not in _FLOATS:
        raise UserError(
            f"inputs_embeds is {embeds.dtype.name} of shape {list(embeds.shape)}. "
            "Give floats of shape [tokens, hidden] or [1, tokens, hidden]."
        )
    if "attention_mask" in tensors and not tensors["attention_mask"].all():
        raise UserError("The attention_mask hides some rows of inputs_embeds. Remove the padding.")
    token_ids = _token_ids(tensors, prompt, len(embeds))
    if prompt and prompt.token_ids != token_ids:
        logger.warning("The embeddings came with other token ids than the prompt's, so the prompt is not used.")
    if not prompt or prompt.token_ids != token_ids:
        prompt = Prompt((0,) * len(embeds) if token_ids is None else token_ids)
    if "image_spans" in tensors:
        prompt = replace(prompt, image_spans=_spans(tensors["image_spans"], len(embeds)))
    # A copy, because the request may run after the caller has gone on to change the array.
    return LanguageRequest(prompt, embeds.copy(), sampling, injected=True, has_token_ids=token_ids is not None)


def save_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    contiguous = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    content = safetensors.numpy.save(contiguous, {_VERSION_KEY: str(FORMAT_VERSION)})
    with atomic_file(path) as scratch:
        scratch.write_bytes(content)


def holds_saved_tensors(path: Path) -> bool:
    """Whether `save_tensors` wrote this file."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return _VERSION_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def load_embeds(path: Path) -> dict[str, Array]:
    """A file of `named_tensors`, or anyone's safetensors file that holds one tensor, under any name."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise UserError(
                    f"{path} has tensor format {version:.20}, and this release reads {FORMAT_VERSION}. "
                    "Upgrade llava-trt."
                )
            names = list(file.keys())
            if len(names) == 1 and names[0] not in ("raw_logits", "processed_logits"):
                return {"inputs_embeds": file.get_tensor(names[0])}
            _check_names(names, str(path))
            return {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read embeddings from {path}: {first_line(error)}. "
            "Give a safetensors file of floats, such as --save-embeds writes."
        ) from None


def _check_names(names: list[str], source: str) -> None:
    if "inputs_embeds" not in names or not set(names) <= set(_NAMES):
        raise UserError(
            f"{source} holds the tensors {names!r:.200}. "
            f"Give inputs_embeds and, if you have them, {', '.join(_NAMES[1:])}."
        )


def _as_array(value: Any, name: str) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.float()).astype(numpy_dtype("bfloat16"))
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}. Give a NumPy array or a torch tensor.") from None


def _unbatched(values: Array, dimensions: int) -> Array:
    return values[0] if values.ndim == dimensions + 1 and len(values) == 1 else values


def _token_ids(tensors: Mapping[str, Array], prompt: Prompt | None, length: int) -> tuple[int, ...] | None:
    if "input_ids" in tensors:
        ids = _unbatched(tensors["input_ids"], 1)
        if ids.shape != (length,) or ids.dtype.kind not in "iu":
            raise UserError(
                f"input_ids is {ids.dtype.name} of shape {list(ids.shape)}. "
                f"Give one integer for each of the {length} rows of inputs_embeds."
            )
        return tuple(ids.tolist())
    if prompt and len(prompt.token_ids) != length:
        raise UserError(
            f"inputs_embeds has {length} rows, but the prompt has {len(prompt.token_ids)} tokens. "
            "Give the prompt, images and tiling that it was made from, or no prompt."
        )
    return prompt.token_ids if prompt else None


def _spans(values: Array, length: int) -> tuple[Span, ...]:
    edges = values.ravel().tolist()
    if values.shape[1:] != (2,) or values.dtype.kind not in "iu" or [0, *edges, length] != sorted([0, *edges, length]):
        raise UserError(f"image_spans must be ascending [start, stop] pairs from 0 to {length}. Fix or remove it.")
    return tuple(Span(*pair) for pair in values.tolist())
