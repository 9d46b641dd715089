"""What passes between the subject and its worker."""

from typing import Any, NamedTuple

import numpy.typing as npt

# The multimodal API is experimental, and ggml's tensors are read by their layout.
RELEASE = "0.3.38"
IMAGE = -1

Array = npt.NDArray[Any]


class Refusal(Exception):
    """llama.cpp cannot take this request. It is a finding about the engine."""


class Unusable(Exception):
    """The files or the set-up are wrong. The message names the cause and the fix."""


class Settings(NamedTuple):
    model: str
    mmproj: str
    tiling: bool
    threads: int
    max_seq_len: int | None


class Facts(NamedTuple):
    weights: str
    vision_weights: str | None
    cuts_tiles: bool
    max_seq_len: int
    template: str | None
    special_tokens: dict[str, str]
    marker: str
    """The text that stands for an image."""


class Prompt(NamedTuple):
    token_ids: list[int]
    """IMAGE where an embedding stands in place of a token."""
    rows: Array
    """Those embeddings."""
