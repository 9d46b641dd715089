"""Bugs that need a long prompt, or a reply that ends far in."""

from dataclasses import replace
from functools import partial
from random import Random

import torch

from eval.planted.bugs import after
from eval.planted.engine import Engine, Prepared, Tensor
from eval.planted.triggered.client import QUESTION, ask, user
from eval.planted.triggered.family import Family
from tests.support import tiny

FAMILY = Family("length")
WINDOW = 2047
_LONGEST_PROMPT, _KEPT_FIRST, _KEPT_LAST = 2048, 4, 1022
_CHUNK = 512
_SLOT = 512


def _filler(tokens: int) -> str:
    """The tiny vocabulary has no token of two digits."""
    return "".join(Random(0).choices("0123456789", k=tokens))


@FAMILY.bug(
    "long prompts keep their first 4 and last 1,022 tokens",
    "ollama/ollama/issues/17427",
    "prompt",
    partial(ask, messages=user(_filler(2100))),
)
def _truncated(engine: Engine) -> None:
    def ends(rows: Tensor) -> Tensor:
        return torch.cat([rows[:_KEPT_FIRST], rows[-_KEPT_LAST:]]) if len(rows) > _LONGEST_PROMPT else rows

    def truncate(prepared: Prepared) -> Prepared:
        return replace(prepared, input_ids=ends(prepared.input_ids), inputs_embeds=ends(prepared.inputs_embeds))

    after(engine, "prepare", truncate)


@FAMILY.bug(
    "each prefill chunk starts at the first feature row",
    "kekzl/imp/pull/1184",
    "splice prefill",
    partial(ask, messages=user(_filler(_CHUNK - 12), tiny.picture(), QUESTION)),
)
def _chunked_splice(engine: Engine) -> None:
    right = engine.splice
    engine.splice = lambda embeds, places, rows: torch.cat(
        [right(*chunk, rows) for chunk in zip(embeds.split(_CHUNK), places.split(_CHUNK), strict=True)]
    )


@FAMILY.bug(
    "positions rounded to bfloat16",
    "huggingface/candle/pull/3520",
    "prefill decode",
    partial(ask, messages=user(_filler(300))),
)
def _rounded_positions(engine: Engine) -> None:
    after(engine, "positions", lambda positions: positions.bfloat16().long())


@FAMILY.bug(
    "the sliding window ignored",
    "huggingface/candle/issues/3698",
    "prefill decode",
    partial(ask, messages=user(_filler(WINDOW + 300))),
    "llava-mistral",
)
def _no_window(engine: Engine) -> None:
    engine.decoder.config.sliding_window = None


@FAMILY.bug(
    "half of the context dropped during a reply",
    "ggml-org/llama.cpp/issues/7609",
    "decode",
    partial(ask, messages=user(_filler(_SLOT - 16)), max_tokens=16),
)
def _context_shift(engine: Engine) -> None:
    # With RoPE, hiding the oldest keys equals dropping them and moving the rest down.
    def mask(is_image: Tensor) -> Tensor | None:
        if not len(engine.job.prepared.input_ids) <= _SLOT < len(is_image):
            return None
        half = _SLOT // 2
        return torch.arange(len(is_image))[None] >= ((len(is_image) - 1) // half - 1) * half

    engine.mask = mask
