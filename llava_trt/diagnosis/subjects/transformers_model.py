"""A caller's transformers model, as a pipeline."""

from typing import Any

from llava_trt.backends.base import BuildSettings
from llava_trt.checkpoint.reader import read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.engine.model import Model, custom_fingerprint
from llava_trt.errors import UserError, validated
from llava_trt.options import LoadOptions


def is_transformers_model(model: object) -> bool:
    return hasattr(model, "config") and hasattr(model, "get_input_embeddings")


def wrap_transformers(module: Any, processor: Any, reference: str | None, options: LoadOptions) -> Model:
    """A caller's transformers model as it stands: on its device, in its dtypes, with its patches."""
    from llava_trt.backends.hf.families import family_of
    from llava_trt.backends.hf.load import wrap_model
    from llava_trt.backends.hf.pretrained import load_processor

    name = module.name_or_path or reference
    if not name:
        raise UserError("This model was not loaded from a checkpoint. Name the one to compare with as `reference`.")
    if module.training:
        raise UserError("This model is in training mode, where dropout changes its answers. Call its eval() first.")
    checkpoint = read_checkpoint(locate(name))
    pipeline = wrap_model(module, processor or load_processor(checkpoint), checkpoint.description, options)
    family = family_of(module.config)(module)
    dtypes = [_dtype(part) for part in (family.decoder, *family.vision_modules[:1])]
    choices = {"backend": "hf", "dtype": dtypes[0], "vision_dtype": dtypes[1] if dtypes[1:] else "float32"}
    limits = {"max_seq_len": pipeline.language.limits.max_seq_len, "max_batch_size": 1}
    settings = validated(BuildSettings, choices | limits, "model's")
    description, source, identity = checkpoint.description, checkpoint.source, custom_fingerprint()
    return Model(name, pipeline, description, checkpoint.tokenizer, settings, options, identity, source.folder, None)


def _dtype(part: Any) -> str:
    return str(part.dtype).removeprefix("torch.").replace("float64", "float32")
