"""A model's facts, from transformers' own config and processor."""

import json
from typing import Any

from llava_trt.checkpoint.facts import ModelFacts, flattened
from llava_trt.checkpoint.processors import generation_settings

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
    placeholder_id = getattr(config, "image_token_id", None)
    settings = config.to_dict()
    towers = {key: settings.pop(key) for key in list(settings) if "vision" in key and isinstance(settings[key], dict)}
    decoder = {key: settings.pop(key) for key in config.sub_configs if getattr(config, key, None) is text}
    own = {key: value for key, value in vars(processor).items() if isinstance(value, int | float | str)}
    stages = {
        "preprocess": {"image_processor": processor.image_processor.to_dict()},
        "prompt": {"processor": own},
        "vision": towers,
        # The top of a config holds the projector's keys, among others that no one stage reads.
        "projector": settings if decoder else {},
        "language": decoder or settings,
    }
    return ModelFacts(
        reads_images=True,
        placeholder=str(processor.image_token),
        placeholder_id=getattr(processor, "image_token_id", None) if placeholder_id is None else placeholder_id,
        cuts_tiles=False,
        max_positions=positions,
        default_max_seq_len=min(positions, _USUAL_MAX_SEQ_LEN),
        vocab_size=text.vocab_size,
        benchmark_prompt="vlmevalkit",
        generation=generation_settings(model.generation_config),
        config={stage: _flat(values) for stage, values in stages.items() if values},
        described=False,
    )


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(values, default=str))
    return {key: value for key, value in flattened(plain) if not _IDLE_KEYS & set(key.split("."))}
