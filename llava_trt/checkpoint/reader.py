"""Opens a checkpoint. The model family is decided here, and nowhere else."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from tokenizers import Tokenizer

from llava_trt.checkpoint.adapters import merged
from llava_trt.checkpoint.configs import DECODER_TYPES, TransformersOnlyError, UnbuildableError, describe_decoder
from llava_trt.checkpoint.description import ModelDescription, SingleTile, Vision
from llava_trt.checkpoint.families import idefics3, llava, llava_next, text
from llava_trt.checkpoint.files import read_json
from llava_trt.checkpoint.original.model import ARCHITECTURES, load_original
from llava_trt.checkpoint.parts import Parts, load_parts
from llava_trt.checkpoint.processors import describe_chat, generation_settings, plain_tokenizer, with_aspect
from llava_trt.checkpoint.source import CheckpointSource, brings_code
from llava_trt.checkpoint.templates import chat_template, end_of_reply
from llava_trt.checkpoint.trained_parts import refuse_unused_weights
from llava_trt.checkpoint.weights import EMBEDDINGS, HEAD, Renames, Weights
from llava_trt.errors import UserError, first_line
from llava_trt.options import Aspect

# `convert` records here how a checkpoint is benchmarked, which its new config would not tell.
BENCHMARK_PROMPT_KEY = "llava_trt_benchmark_prompt"


class Family(Protocol):
    @property
    def RENAMES(self) -> Renames: ...

    def describe(self, parts: Parts) -> Vision | None: ...

    def benchmark_prompt(self, parts: Parts) -> str: ...


_FAMILIES: dict[str, Family] = {
    "llava": llava,
    "llava_next": llava_next,
    "llava_onevision": llava_next,
    "idefics3": idefics3,
    **dict.fromkeys(DECODER_TYPES, text),
}


@dataclass(frozen=True)
class Checkpoint:
    source: CheckpointSource
    description: ModelDescription
    weights: Weights
    tokenizer: Tokenizer
    parts: Parts
    """Shared: copy its config or processor before changing them."""


def read_checkpoint(source: CheckpointSource) -> Checkpoint:
    parts, description = describe_checkpoint(source)
    if description.decoder.tied_head and parts.updates.keys() & {EMBEDDINGS, HEAD}:
        raise UserError(
            f"{source.name} adapts the embeddings or the head, which its base model ties together. "
            "Untie them, merge with PEFT's merge_and_unload, and use the result."
        )
    refuse_unused_weights(source, description, parts.config, parts.tensors)
    weights = Weights(description, merged(parts.tensors, parts.updates))
    return Checkpoint(source, description, weights, plain_tokenizer(parts.tokenizer), parts)


def describe_checkpoint(source: CheckpointSource) -> tuple[Parts, ModelDescription]:
    """With the user's choices applied, and before the weights are checked."""
    config = read_json(source.holding("config.json") / "config.json")
    _refuse_quantised(source, config)
    try:
        return _describe(source, config)
    except UnbuildableError as error:
        if source.tower or source.base or not (brings_code(config) or _is_generator(config)):
            raise
        kind = str(config.get("model_type"))
        cause = str(error) if kind in _FAMILIES else f"Its model_type is {kind!r}, and engines take {_buildable()}."
        raise TransformersOnlyError(
            f"No engine can be built from {source.name}. {cause} Without one, --backend hf runs it in generate, eval "
            "and serve, and it can be the --reference with which diagnose checks any other engine."
        ) from None


def needs_remote_code(config: dict[str, Any]) -> bool:
    return brings_code(config) and not _is_generator(config)


def is_image_text(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _is_generator(config: dict[str, Any]) -> bool:
    from transformers.models.auto import modeling_auto as auto

    kind = str(config.get("model_type"))
    of_text = (*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    return is_image_text(kind) or kind in of_text


def _describe(source: CheckpointSource, config: dict[str, Any]) -> tuple[Parts, ModelDescription]:
    with _quietly(), blaming_the_files(source):
        if source.tower:
            parts = load_original(source, source.tower, config)
        else:
            parts = load_parts(source, _family(source, config).RENAMES)
        family = _FAMILIES[parts.config.model_type]
        vision = _with_aspect(parts, family, source.options.aspect)
        if template := source.options.template or (parts.original.template if parts.original else None):
            _use_template(parts, vision, template)
        prompt = getattr(parts.config, BENCHMARK_PROMPT_KEY, None) or family.benchmark_prompt(parts)
        if prompt == "llava" and template:  # That prompt would bypass the template.
            prompt = "llava-chat"
        description = ModelDescription(
            decoder=describe_decoder(parts.config.get_text_config(), bool(parts.config.tie_word_embeddings)),
            vision=vision,
            chat=describe_chat(parts.processor, prompt),
            generation=generation_settings(parts.generation),
        )
    if vision and not parts.original:
        _check_placeholder(vision, parts.tokenizer)
    return parts, description


def _refuse_quantised(source: CheckpointSource, config: dict[str, Any]) -> None:
    """A QLoRA folder's own config says how its base was loaded for training, not how anything is stored."""
    if source.base:
        config = read_json(file) if (file := source.base / "config.json").is_file() else {}
    if config.get("quantization_config"):
        fix = "Give --base-model the unquantised one" if source.base else "Use the unquantised checkpoint"
        raise UserError(
            f"{source.base or source.name} sets quantization_config, which is not implemented. {fix}, with --weights."
        )


def _use_template(parts: Parts, vision: Vision | None, choice: str) -> None:
    tokenizer = parts.tokenizer
    image = parts.original.image_markup if parts.original else vision.placeholder if vision else ""
    # A processor adds the start token to a template's output. A text-only model's template must write it.
    bos = vision is None and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    parts.processor.chat_template = chat_template(choice, image, bos)
    # A model that was tuned from a base model keeps the base's end token, and LLaVA's code stops at the template's.
    ends = parts.generation.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    if (end := tokenizer.get_added_vocab().get(end_of_reply(choice))) not in (None, *ends):
        parts.generation.eos_token_id = [*ends, end]


def _family(source: CheckpointSource, config: dict[str, Any]) -> Family:
    if (model_type := str(config.get("model_type"))) not in _FAMILIES:
        raise UnbuildableError(
            f"{source.name} has model_type {model_type!r}, which is not supported. Use one of: {_buildable()}."
        )
    return _FAMILIES[model_type]


def _buildable() -> str:
    return f"{', '.join(_FAMILIES)}; or, in LLaVA's original format: {', '.join(ARCHITECTURES)}"


def _with_aspect(parts: Parts, family: Family, aspect: Aspect | None) -> Vision | None:
    vision = family.describe(parts)
    if aspect is None:
        return vision
    if vision is None:
        raise UserError("This model reads text only. Leave out --aspect.")
    if isinstance(vision.preprocessing.geometry, SingleTile):
        parts.processor.image_processor = with_aspect(parts.processor.image_processor, vision.tower.image_size, aspect)
        return family.describe(parts)
    return vision.model_copy(update={"preprocessing": vision.preprocessing.model_copy(update={"square": aspect})})


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers remarks on settings in terms of its own API. Those that matter here are reported by name."""
    from transformers.utils import logging as transformers_logging

    def drop(record: logging.LogRecord) -> bool:
        return not record.name.startswith("transformers")  # A handler may serve other loggers too.

    handlers = list(transformers_logging.get_logger().handlers)
    for handler in handlers:
        handler.addFilter(drop)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(drop)


@contextmanager
def blaming_the_files(source: CheckpointSource) -> Iterator[None]:
    """transformers and tokenizers raise errors of any type, bare `Exception` too, on a malformed file."""
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:
        raise UserError(
            f"Cannot read the config, tokenizer or processor of {source.name} "
            f"({type(error).__name__}: {first_line(error)}). Fix those files, or download them again."
        ) from error


def _check_placeholder(vision: Vision, tokenizer: Any) -> None:
    if (actual := tokenizer.get_vocab().get(vision.placeholder)) != vision.placeholder_id:
        raise UserError(
            f"config.json gives the image token id {vision.placeholder_id}, but the tokenizer has {actual} for "
            f"{vision.placeholder}. Use the tokenizer that belongs to this checkpoint."
        )
