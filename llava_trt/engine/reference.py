"""A model on the hf back end: a checkpoint that transformers loads, or a model that the caller has loaded."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

from llava_trt.backends.base import BuildSettings
from llava_trt.checkpoint.configs import TransformersOnlyError
from llava_trt.checkpoint.processors import plain_tokenizer
from llava_trt.checkpoint.reader import Checkpoint, read_checkpoint
from llava_trt.checkpoint.source import CheckpointSource, locate
from llava_trt.engine.model import Model, custom_fingerprint
from llava_trt.engine.plan import fingerprint, library_versions
from llava_trt.errors import UserError, validated
from llava_trt.options import LoadOptions
from llava_trt.pipeline import Pipeline


def load_on_hf(name: str, options: LoadOptions) -> Model:
    source = locate(name, options=options)
    checkpoint = described_checkpoint(source)
    from llava_trt.backends.hf.generic.load import load_any
    from llava_trt.backends.hf.load import load_reference

    if checkpoint:
        model = _described(name, checkpoint, *load_reference(checkpoint, options), options)
    else:
        model = _undescribed(name, source, *load_any(source, options), options)
    identity = fingerprint(source.identity, model.settings.model_dump(), library_versions(), version("torch"))
    return replace(model, fingerprint=identity)


def wrap_transformers(module: Any, processor: Any, reference: str | None, options: LoadOptions) -> Model:
    """A caller's transformers model as it stands: on its device, in its dtypes, with its patches."""
    from llava_trt.backends.hf.generic.load import load_any_processor
    from llava_trt.backends.hf.load import wrap_model
    from llava_trt.backends.hf.pretrained import load_processor

    name = module.name_or_path or reference
    if not name:
        raise UserError("This model was not loaded from a checkpoint. Name the one to compare with as `reference`.")
    if module.training:
        raise UserError("This model is in training mode, where dropout changes its answers. Call its eval() first.")
    source = locate(name)
    if (checkpoint := described_checkpoint(source)) is None:
        return _undescribed(name, source, module, processor or load_any_processor(source, options), options)
    pipeline = wrap_model(module, processor or load_processor(checkpoint), checkpoint.description, options)
    return _described(name, checkpoint, pipeline, _settings(module, pipeline), options)


def described_checkpoint(source: CheckpointSource) -> Checkpoint | None:
    """None for a model that only transformers can run."""
    try:
        return read_checkpoint(source)
    except TransformersOnlyError:
        return None


def _described(
    name: str, checkpoint: Checkpoint, pipeline: Pipeline, settings: BuildSettings, options: LoadOptions
) -> Model:
    description, tokenizer, folder = checkpoint.description, checkpoint.tokenizer, checkpoint.source.folder
    return Model(name, pipeline, description, tokenizer, settings, options, custom_fingerprint(), folder, None)


def _undescribed(name: str, source: CheckpointSource, module: Any, processor: Any, options: LoadOptions) -> Model:
    from llava_trt.backends.hf.generic.load import wrap_any

    pipeline, facts = wrap_any(name, module, processor, options)
    tokenizer, settings = plain_tokenizer(getattr(processor, "tokenizer", processor)), _settings(module, pipeline)
    return Model(name, pipeline, None, tokenizer, settings, options, custom_fingerprint(), source.folder, None, facts)


def _settings(module: Any, pipeline: Pipeline) -> BuildSettings:
    from llava_trt.backends.hf.anatomy import Anatomy, dtype_name

    anatomy = Anatomy(module)
    choices = {"backend": "hf", "dtype": dtype_name(anatomy.dtype), "vision_dtype": dtype_name(anatomy.vision_dtype)}
    limits = {"max_seq_len": pipeline.language.limits.max_seq_len, "max_batch_size": 1}
    return validated(BuildSettings, choices | limits, "model's")
