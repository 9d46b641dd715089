"""Loads a checkpoint that has no description, as transformers' auto classes do."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from llava_trt.backends.base import refuse_options
from llava_trt.backends.hf.fit import narrow_weights
from llava_trt.backends.hf.generic.facts import facts_of
from llava_trt.backends.hf.generic.routes import checked_pipeline
from llava_trt.backends.hf.load import ENGINE_OPTIONS, default_dtype
from llava_trt.backends.hf.pretrained import finished, from_pretrained, loading
from llava_trt.backends.hf.runtime import choose_device
from llava_trt.checkpoint.facts import ModelFacts
from llava_trt.checkpoint.files import read_json, stored_tensors
from llava_trt.checkpoint.processors import require_tokenizer
from llava_trt.checkpoint.reader import blaming_the_files, is_image_text, needs_remote_code
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.checkpoint.templates import TEMPLATE_NAMES, read_template
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.pipeline import Pipeline

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")


def load_any(source: CheckpointSource, options: LoadOptions) -> tuple[Any, Any]:
    """The model and its processor."""
    refuse_options(options, "hf", *ENGINE_OPTIONS)
    dtype, device = default_dtype(options), choose_device(options.device)
    if options.vision_dtype not in (None, dtype):
        raise UserError(f"All of {source.name} runs in one dtype. Leave out --vision-dtype, and use --dtype.")
    processor = load_any_processor(source, options)
    trust = {"trust_remote_code": options.trust_remote_code}
    with loading(source), blaming_the_files(source):
        config = transformers.AutoConfig.from_pretrained(source.folder, **trust)
        usual = _auto_class(source.name, config)
        remote = getattr(config, "auto_map", {}) if options.trust_remote_code else {}
        auto_class = getattr(transformers, next((name for name in _AUTO_CLASSES if name in remote), usual))
        # A config can name an attention kernel to fetch from the hub, so the choice is never left to it.
        choices = {"attn_implementation": "sdpa", "dtype": getattr(torch, dtype), **trust}
        with torch.device("meta"):
            try:
                outline = auto_class.from_config(copy.deepcopy(config), **choices)
            except ValueError:
                choices["attn_implementation"] = "eager"
                outline = auto_class.from_config(copy.deepcopy(config), **choices)
        narrow = narrow_weights(outline, dtype, dtype, device, stored_tensors(source.folder))
        model = from_pretrained(source, auto_class, type(outline), narrow, **choices)
    return finished(model, device, narrow), processor


def load_any_processor(source: CheckpointSource, options: LoadOptions) -> Any:
    """With its Pillow image processor, where it has one."""
    _refuse_choices(source.name, options)
    if needs_remote_code(read_json(source.folder / "config.json")) and not options.trust_remote_code:
        raise UserError(
            f"{source.name} brings Python code of its own, which transformers needs to run it. "
            "If you trust that code, pass --trust-remote-code."
        )
    require_tokenizer(source.folder)
    trust = {"trust_remote_code": options.trust_remote_code}
    with loading(source), blaming_the_files(source):
        processor = transformers.AutoProcessor.from_pretrained(source.folder, **trust)
        if hasattr(processor, "image_processor"):
            processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
                source.folder, backend="pil", **trust
            )
    if template := source.options.template:
        processor.chat_template = read_template(Path(template))
    return processor


def wrap_any(name: str, model: Any, processor: Any, options: LoadOptions) -> tuple[Pipeline, ModelFacts]:
    """The stages of a loaded model, which may be patched. It stays on its device and in its dtypes."""
    _refuse_choices(name, options)
    if _auto_class(name, model.config) != _AUTO_CLASSES[0] and not hasattr(processor, "image_processor"):
        processor = getattr(processor, "tokenizer", processor)
    elif any(getattr(processor, part, None) is None for part in ("image_processor", "image_token", "tokenizer")):
        raise UserError(
            f"{name} ({model.config.model_type}) has no processor that places images in a prompt, only a "
            f"{type(processor).__name__}. Save the model's processor with it, or use a chat model."
        )
    return checked_pipeline(name, model, processor, facts_of(model, processor), options)


def _refuse_choices(name: str, options: LoadOptions) -> None:
    given = {"--no-tiling": not options.tiling, "--aspect": options.aspect}
    if flag := next((flag for flag, value in given.items() if value), None):
        raise UserError(f"{name} prepares its inputs only as its processor does. Leave out {flag}.")
    if options.template in TEMPLATE_NAMES:
        raise UserError(f"{options.template} is a template for LLaVA. For {name}, give --template a Jinja file.")


def _auto_class(name: str, config: Any) -> str:
    image_text, causal, encoder_decoder, _ = _AUTO_CLASSES
    if not is_image_text(config.model_type):
        return encoder_decoder if config.is_encoder_decoder else causal
    if config.is_encoder_decoder:
        raise UserError(
            f"{name} ({config.model_type}) is an encoder-decoder model that reads images, which is not implemented. "
            "Use one that reads text alone, or a decoder-only model."
        )
    return image_text
