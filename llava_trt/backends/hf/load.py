"""A pipeline whose every stage is transformers' own."""

from functools import partial
from typing import Any

from llava_trt.backends.base import BuildSettings, refuse_options
from llava_trt.backends.hf import text, vision
from llava_trt.backends.hf.anatomy import dtype_name
from llava_trt.backends.hf.families import VisionFamily, family_of
from llava_trt.backends.hf.feed import EmbeddingsFeed
from llava_trt.backends.hf.language import TransformersLanguage
from llava_trt.backends.hf.pretrained import load_model, load_processor
from llava_trt.backends.hf.runtime import choose_device
from llava_trt.backends.hf.settings import default_sampling
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.facts import ModelFacts
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.errors import UserError
from llava_trt.language.detokenizer import special_ids
from llava_trt.language.request import LanguageLimits
from llava_trt.options import MIB, DType, LoadOptions
from llava_trt.pipeline import Pipeline
from llava_trt.stages import no_vision
from llava_trt.vision.decode import decode_image

ENGINE_OPTIONS = (
    "weights",
    "vision_weights",
    "max_batch_size",
    "tp_size",
    "language_engine",
    "trtllm_python",
    "prefix_cache_mib",
)


def load_reference(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Pipeline, BuildSettings]:
    refuse_options(options, "hf", *ENGINE_OPTIONS)
    if options.vision_dtype and checkpoint.description.vision is None:
        raise UserError("This model has no vision stage. Leave out --vision-dtype.")
    settings = BuildSettings(
        backend="hf",
        dtype=default_dtype(options),
        vision_dtype=options.vision_dtype or "float32",
        max_seq_len=max_seq_len(ModelFacts.of(checkpoint.description), options),
        max_batch_size=1,
    )
    model = load_model(checkpoint, settings.dtype, settings.vision_dtype, options.device)
    return wrap_model(model, load_processor(checkpoint), checkpoint.description, options), settings


def wrap_model(model: Any, processor: Any, description: ModelDescription, options: LoadOptions) -> Pipeline:
    """The stages of a loaded model, which may be patched. A text-only model's `processor` is its tokenizer.

    The model stays on its device and in its dtypes, whatever `options` says.
    """
    family = family_of(model.config)(model)
    table = model.get_input_embeddings()
    facts, chat = ModelFacts.of(description), description.chat
    limits = LanguageLimits(max_seq_len(facts, options), 1, table.embedding_dim, facts.vocab_size)
    seeing = family if isinstance(family, VisionFamily) else None
    placeholder = processor.image_token if seeing else None
    prompter = text.Prompter(processor, chat.template, chat.content_parts, placeholder, seeing)
    image_stages: dict[str, Any] = dict.fromkeys(("image", "preprocess", "vision", "projector"), no_vision)
    image_stages |= {"splice": lambda _prompt, rows, _images: rows, "max_tiles": 0}
    if isinstance(family, VisionFamily) and description.vision:
        max_pixels = options.max_image_pixels
        square = description.vision.preprocessing.square
        preprocessor = partial(vision.Preprocessor, family, processor.image_processor, max_pixels, square)
        image_stages = {
            "preprocess": preprocessor(options.tiling),
            "preprocess_grouped": preprocessor(False) if family.groups_images else None,
            "vision": vision.Tower(family, description.vision.tower.layers, options.threads),
            "projector": vision.Projector(family, options.threads),
            "splice": vision.Splicer(family),
            "max_tiles": description.vision.max_tiles(limits.max_seq_len),
        }
    return Pipeline(
        **shared_stages(model, prompter, options) | image_stages,
        embed=text.Embedder(table),
        language=TransformersLanguage(EmbeddingsFeed(family), limits, options.threads),
    )


def shared_stages(model: Any, prompter: text.Prompter, options: LoadOptions) -> dict[str, Any]:
    """The fields of a pipeline that are alike for every model."""
    return {
        "image": partial(decode_image, max_bytes=options.max_image_bytes, max_pixels=options.max_image_pixels),
        "prompt": prompter,
        "detokenize": partial(text.Detokenizer, prompter.tokenizer),
        "special_ids": special_ids(prompter.tokenizer.backend_tokenizer),
        "sampling": default_sampling(model.generation_config),
        "embeds_dtype": options.embeds_dtype or dtype_name(model.get_input_embeddings().weight.dtype),
        "feature_cache_bytes": options.feature_cache_mib * MIB,
    }


def default_dtype(options: LoadOptions) -> DType:
    return options.dtype or ("float16" if choose_device(options.device).type == "cuda" else "float32")


def max_seq_len(facts: ModelFacts, options: LoadOptions) -> int:
    if (options.max_seq_len or 0) > facts.max_positions:
        raise UserError(f"This model has {facts.max_positions} positions. Use a --max-seq-len of at most that.")
    return options.max_seq_len or facts.default_max_seq_len
