"""What serving, evaluating and diagnosing need to know of a model. Only a build needs its whole description."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from llava_trt.checkpoint.description import ModelDescription
from llava_trt.options import Frozen

# By the start of a description's key: the stage that reads it.
_STAGES = {
    "decoder.": "language",
    "vision.tower.": "vision",
    "vision.projector.": "projector",
    "vision.preprocessing.": "preprocess",
    "chat.template": "prompt",
}
# These differ between formats of one model. What matters of them shows in the weights and the logits.
_FORMAT_KEYS = {"decoder.vocab_size", "decoder.max_positions", "decoder.tied_head", "decoder.architecture"}


class ModelFacts(Frozen):
    reads_images: bool
    placeholder: str | None
    """The text that marks an image's place in a prompt."""
    placeholder_id: int | None
    """Stands for an image's rows among token ids."""
    cuts_tiles: bool
    """Whether --no-tiling changes anything."""
    max_positions: int
    default_max_seq_len: int
    vocab_size: int
    benchmark_prompt: str
    """The name of the multiple-choice prompt to use by default."""
    generation: dict[str, Any]
    """The keys that the checkpoint's generation config sets."""
    config: dict[str, dict[str, Any]]
    """By stage, then by dotted key: the JSON values that two sides of one model should share."""
    described: bool
    """Whether `config` has a description's keys, and not transformers' own. The two kinds cannot be compared."""
    rows_are_embeds: bool = True
    """Whether a pipeline's rows are just the decoder's `inputs_embeds`, and so compare with another engine's."""
    decoder_start: int | None = None
    """Only in an encoder-decoder model: the token that a reply follows. Its prompt's rows are the encoder's states."""

    @property
    def has_encoder(self) -> bool:
        return self.decoder_start is not None

    @classmethod
    def of(cls, description: ModelDescription) -> Self:
        vision, values = description.vision, dict(flattened(description.model_dump(mode="json")))
        config = {
            stage: {key: value for key, value in values.items() if key.startswith(start) and key not in _FORMAT_KEYS}
            for start, stage in _STAGES.items()
        }
        return cls(
            reads_images=vision is not None,
            placeholder=vision.placeholder if vision else None,
            placeholder_id=vision.placeholder_id if vision else None,
            cuts_tiles=vision is not None and vision.preprocessing.cuts_tiles,
            max_positions=description.decoder.max_positions,
            default_max_seq_len=description.default_max_seq_len,
            vocab_size=description.decoder.vocab_size,
            benchmark_prompt=description.chat.benchmark_prompt,
            generation=description.generation,
            config={stage: keys for stage, keys in config.items() if keys},
            described=True,
        )


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
