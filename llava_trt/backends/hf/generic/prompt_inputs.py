"""What a prompt hands its model beside token ids and pixels, in a form that outlives an edit of its text."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from llava_trt.backends.hf.generic.extras import from_json, to_json
from llava_trt.prompt.conversation import Prompt, Span


@dataclass(frozen=True)
class PromptInputs:
    tokens: int
    images: int
    rows: list[int]
    """The length of each run of placeholders."""
    inputs: dict[str, Any] = field(default_factory=dict)
    marks: dict[str, torch.Tensor] = field(default_factory=dict)
    """The inputs that only tell text from image rows: the value for each of the two."""
    checksum: int | None = None
    """Of the token ids, if the inputs hold for no others."""
    text: str | None = None
    """For a model whose processor has to run again."""

    @classmethod
    def of(cls, prompt: Prompt, images: int, inputs: Mapping[str, Any], text: str | None = None) -> Self:
        length = len(prompt.token_ids)
        is_image = _is_image(prompt.image_spans, length)
        marks, others, bound = {}, {}, text is not None
        for key, value in inputs.items():
            if torch.is_tensor(value) and value.shape == (1, length):
                pair = value[0, [is_image.argmin(), is_image.argmax()]]
                if torch.equal(pair[is_image], value[0]):
                    marks[key] = pair
                    continue
            others[key] = value
            bound |= torch.is_tensor(value) and length in value.shape[1:]
        checksum = _checksum(prompt.token_ids) if bound else None
        return cls(length, images, _lengths(prompt.image_spans), others, marks, checksum, text)

    @classmethod
    def read(cls, prompt: Prompt) -> Self | None:
        """None if the prompt has none, or was cut to text alone."""
        found = cls(**from_json(prompt.extras)) if prompt.extras else None
        return None if found and found.rows and not prompt.image_spans else found

    def written(self) -> str:
        return to_json(vars(self))

    def fit(self, prompt: Prompt) -> bool:
        same_start = self.checksum in (None, _checksum(prompt.token_ids[: self.tokens]))
        return same_start and self.rows == _lengths(prompt.image_spans)

    def marks_for(self, prompt: Prompt) -> dict[str, torch.Tensor]:
        is_image = _is_image(prompt.image_spans, len(prompt.token_ids))
        return {key: pair[is_image][None] for key, pair in self.marks.items()}


def _is_image(spans: Sequence[Span], length: int) -> torch.Tensor:
    """[tokens], of 0 and 1."""
    flags = torch.zeros(length, dtype=torch.long)
    for start, stop in spans:
        flags[start:stop] = 1
    return flags


def _lengths(spans: Sequence[Span]) -> list[int]:
    return [stop - start for start, stop in spans]


def _checksum(token_ids: Sequence[int]) -> int:
    return zlib.crc32(str(list(token_ids)).encode())
