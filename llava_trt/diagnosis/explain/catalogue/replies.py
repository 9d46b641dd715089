"""From the logits to the reply: the sampler and the detokenizer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from llava_trt.diagnosis.explain.catalogue.language import SCALES
from llava_trt.diagnosis.explain.changes import Parameters, Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run
from llava_trt.wording import quoted

_DECODE_FIX = "Decode the whole reply with the checkpoint's tokenizer, with skip_special_tokens=True."
_SCOPES: dict[str, dict[str, Any]] = {
    "": {},
    " on the reply's tokens only": {"reply_only": True},
    " on the last 64 tokens": {"last": 64},
}


def _roundest_first(low: int, high: int, step: int) -> list[float]:
    """From hundredths."""
    hundredths = sorted(range(low, high + 1, step), key=lambda value: (value % 10 > 0, value % 5 > 0))
    return [value / 100 for value in hundredths]


def _penalties(scene: Scene) -> Iterator[Parameters]:
    for scope in _SCOPES.values():
        for value in _roundest_first(100, 200, 5 if scope else 1):
            yield {"setting": "repetition_penalty", "value": value, "scope": tuple(scope.items())}
    for setting in ("frequency_penalty", "presence_penalty"):
        yield from ({"setting": setting, "value": value, "scope": ()} for value in _roundest_first(5, 200, 5))
    yield from ({"setting": "no_repeat_ngram_size", "value": size, "scope": ()} for size in range(1, 7))


def _penalty_in_words(setting: str, value: float, scope: tuple[tuple[str, Any], ...]) -> str:
    return f"applies a {setting} of {value:g}" + next(words for words, own in _SCOPES.items() if own == dict(scope))


def _penalty_fix(setting: str, value: float, **_: Any) -> str:
    off = int(setting == "repetition_penalty")
    return f"Set {setting} to {off} in the engine, in place of {value:g}, unless generation_config.json has a value."


@entry("penalty", "sampling", "choices", _penalty_in_words, _penalty_fix, _penalties)
def penalise(run: Run, setting: str, value: float, scope: tuple[tuple[str, Any], ...]) -> None:
    run.sampling |= {setting: value, **dict(scope)}


@entry("penalty", "sampling", "words", _penalty_in_words, _penalty_fix, _penalties, fit="value")
def penalise_and_report(run: Run, setting: str, value: float, scope: tuple[tuple[str, Any], ...]) -> None:
    run.sampling |= {setting: value, **dict(scope)}
    run.set(run, "reported", run.scores)


def _endings(scene: Scene) -> Iterator[Parameters]:
    run, seen = scene.run, scene.seen
    piece = run.tokenizer.convert_ids_to_tokens
    if passed := run.ends.intersection(seen.reply[:-1]):
        yield from ({"tokens": tuple(piece(sorted(ends))), "ends": False} for ends in (passed, run.ends))
    if seen.stopped:
        following = int(run.logits(run.prepare(seen.request), seen.reply)[-1].argmax())
        yield from ({"tokens": (piece(token),), "ends": True} for token in [*seen.reply[-1:], following])


@entry(
    "end-tokens",
    "sampling",
    "choices",
    lambda tokens, ends: f"{'stops' if ends else 'does not stop'} at {' or '.join(map(quoted, tokens))}",
    "Give the engine every eos_token_id of generation_config.json, and no other.",
    _endings,
    quotes=True,
)
def change_ends(run: Run, tokens: tuple[str, ...], ends: bool) -> None:
    token_ids = set(run.tokenizer.convert_tokens_to_ids(list(tokens)))
    run.ends = run.ends | token_ids if ends else run.ends - token_ids


@entry(
    "minimum-length",
    "sampling",
    "choices",
    "does not let a reply end before {tokens} tokens",
    "Set the engine's minimum length (min_tokens, min_length or min_new_tokens) to 0.",
    lambda scene: [{"tokens": tokens} for tokens in range(len(scene.seen.reply) + 1)],
)
def set_minimum(run: Run, tokens: int) -> None:
    run.sampling["min_new_tokens"] = tokens


def _forced(scene: Scene) -> Iterator[Parameters]:
    pieces, budget = scene.run.tokenizer.convert_ids_to_tokens(scene.seen.reply), scene.seen.budget
    yield from ({"pieces": tuple(pieces[:length])} for length in range(1, min(len(pieces), budget - 1, 3) + 1))


@entry(
    "forced-tokens",
    "sampling",
    "choices",
    lambda pieces: f"starts every reply with {quoted(''.join(pieces))}",
    "Remove the forced tokens (forced_bos_token_id, a grammar or a logit bias) from the engine's settings.",
    _forced,
    quotes=True,
)
def force_start(run: Run, pieces: tuple[str, ...]) -> None:
    right, forced = run.scores, run.tokenizer.convert_tokens_to_ids(list(pieces))

    def scores(logits: Tensor, prompt: list[int], reply: list[int]) -> Tensor:
        if len(reply) >= len(forced):
            return right(logits, prompt, reply)
        return logits.where(torch.arange(len(logits)) == forced[len(reply)], -torch.inf)

    run.set(run, "scores", scores)


@entry(
    "logprob-temperature",
    "sampling",
    "words",
    "reports log-probabilities at a temperature of {temperature:g}",
    "Have the engine report log-probabilities from the raw logits.",
    grid(lambda scene: scene.seen.answer and not scene.seen.answer.rivals, temperature=SCALES),
    fit="temperature",
)
def report_at_temperature(run: Run, temperature: float) -> None:
    run.after("reported", lambda logits: logits / temperature)


@entry(
    "space-markers",
    "detokenize",
    "text",
    "leaves the marker {marker} in place of a space",
    _DECODE_FIX,
    grid(marker=["Ġ", "▁"], newline=["\n", "Ċ", "<0x0A>"]),
)
def show_markers(run: Run, marker: str, newline: str) -> None:
    run.after("text", lambda text: text.replace(" ", marker).replace("\n", newline))


@entry(
    "split-characters",
    "detokenize",
    "text",
    "decodes tokens one by one, which breaks characters and can lose spaces",
    _DECODE_FIX,
    grid(broken=["\ufffd", ""]),
)
def decode_one_by_one(run: Run, broken: str) -> None:
    right = run.text
    run.set(run, "text", lambda reply: "".join(right([token]) for token in reply).replace("\ufffd", broken))


@entry("special-tokens-shown", "detokenize", "text", "shows special tokens in the reply", _DECODE_FIX)
def show_specials(run: Run) -> None:
    run.set(run, "text", run.tokenizer.decode)


@entry(
    "stripped-space",
    "detokenize",
    "text",
    lambda method: f"strips whitespace from the reply's {'start' if method == 'lstrip' else 'ends'}",
    "Leave the reply's whitespace as it is decoded, or strip it on both sides before you compare.",
    grid(method=["strip", "lstrip", "rstrip"]),
)
def strip_reply(run: Run, method: str) -> None:
    run.after("text", getattr(str, method))
