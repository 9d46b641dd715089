"""A model's facts, from transformers' own config and processor."""

import json
from typing import Any

from llava_trt.checkpoint.facts import ModelFacts, flattened
from llava_trt.checkpoint.processors import generation_settings
from llava_trt.errors import UserError

# Room for the largest image of the models with dynamic resolution, which takes 16,384 tokens.
_USUAL_MAX_SEQ_LEN = 32768
# These say how a model is stored or loaded, and nothing of what it computes.
_IDLE_KEYS = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "id2label",
    "image_processor_type",
    "initializer_range",
    "label2id",
    "max_position_embeddings",
    "processor_class",
    "tie_word_embeddings",
    "transformers_version",
    "use_cache",
    "vocab_size",
}


def facts_of(model: Any, processor: Any) -> ModelFacts:
    config, text = model.config, model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or _USUAL_MAX_SEQ_LEN
    ids = (getattr(holder, "image_token_id", None) for holder in (config, processor))
    settings = config.to_dict()
    towers = {key: settings.pop(key) for key in list(settings) if "vision" in key and isinstance(settings[key], dict)}
    decoder = {key: settings.pop(key) for key in config.sub_configs if getattr(config, key, None) is text}
    own = {key: value for key, value in vars(processor).items() if isinstance(value, int | float | str)}
    reads_images = hasattr(processor, "image_processor")
    encoder = {
        key: settings.pop(key) for key in list(settings) if config.is_encoder_decoder and key.startswith("encoder")
    }
    positions *= 2 if config.is_encoder_decoder else 1  # The prompt and the reply each have their own.
    stages = {
        "preprocess": {"image_processor": processor.image_processor.to_dict()} if reads_images else {},
        "prompt": {"processor": own} if reads_images else {},
        "encoder": encoder,
        "vision": towers,
        # The top of a config holds the projector's keys, among others that no one stage reads.
        "projector": settings if decoder and reads_images else {},
        "language": decoder or settings,
    }
    return ModelFacts(
        reads_images=reads_images,
        placeholder=str(processor.image_token) if reads_images else None,
        placeholder_id=next((found for found in ids if found is not None), None) if reads_images else None,
        cuts_tiles=False,
        max_positions=positions,
        default_max_seq_len=min(positions, _USUAL_MAX_SEQ_LEN),
        vocab_size=text.vocab_size,
        benchmark_prompt="vlmevalkit",
        generation=generation_settings(model.generation_config),
        config={stage: _flat(values) for stage, values in stages.items() if values},
        described=False,
        decoder_start=_decoder_start(model) if config.is_encoder_decoder else None,
    )


def _decoder_start(model: Any) -> int:
    """As `generate` chooses it."""
    settings = model.generation_config
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if not isinstance(start, int):
        raise UserError("This encoder-decoder model names no one token to start a reply. Set decoder_start_token_id.")
    return start


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(values, default=str))
    return {key: value for key, value in flattened(plain) if not _IDLE_KEYS & set(key.split("."))}
