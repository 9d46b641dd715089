"""What a server shows of one reply, whatever its dialect."""

from collections.abc import Mapping
from dataclasses import dataclass, field

IMAGE = -1
"""In token ids that are given to a server, the place of one image row."""


@dataclass(frozen=True)
class Token:
    text: str
    """As the server spelt it."""
    logprob: float
    id: int | None = None
    data: bytes | None = None


@dataclass(frozen=True)
class Position:
    chosen: Token
    """Its log-probability is minus infinity if the server puts it outside the likeliest, and NaN if it gives none."""
    top: tuple[Token, ...]
    """The likeliest first, and only those with a finite log-probability. The chosen token is not left out."""


@dataclass(frozen=True)
class PromptIds:
    token_ids: tuple[int, ...]
    """What the server ran, in its own ids. Its image placeholders are left as they are."""
    hidden_rows: int = 0
    """Image rows that it counts without showing their place. They are not in `token_ids`."""


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str = "stop"
    prompt_tokens: int | None = None
    positions: tuple[Position, ...] = ()
    """Empty if the server gave no usable log-probabilities."""
    output_ids: tuple[int, ...] | None = None
    prompt: PromptIds | None = None
    prompt_odds: Mapping[int, tuple[Token, ...]] = field(default_factory=dict)
    """If asked for: at each prompt position, the likeliest tokens to come after it."""
    reasoning: str | None = None
    """What the server's parser took out of `text`, if it took anything. Empty if that was only its marks."""
    reply_tokens: int | None = None
