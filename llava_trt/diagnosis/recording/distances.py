"""How far one side's records and answers lie from the reference's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llava_trt.diagnosis.recording.profile import Profile
from llava_trt.diagnosis.recording.sketch import PIXEL_TOLERANCE
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.dtypes import Array, numpy_dtype
from llava_trt.numerics.floor import NOISE_MULTIPLE, is_near_tie
from llava_trt.numerics.metrics import (
    TensorError,
    centred,
    comparable_steps,
    kl_divergence,
    tensor_error,
    top1_agreement,
)

_BROKEN = "\ufffd"
UNBOUNDED = TensorError(np.inf, np.inf, 0, np.inf, 0)


def tensor_distance(expected: Record, got: Record) -> TensorError:
    if not got.ok:
        return UNBOUNDED
    reference, candidate = expected["values"], got["values"]
    return tensor_error(reference, candidate) if reference.shape == candidate.shape else UNBOUNDED


def pixel_gaps(reference: Array, engine: Array) -> Array:
    """Value for value. Pixels that have been through 16 bits are allowed that rounding, which is under one level."""
    gaps = np.nan_to_num(np.abs(reference - engine), nan=np.inf)
    for dtype in map(numpy_dtype, ("bfloat16", "float16")):
        with np.errstate(over="ignore"):
            if np.array_equal(engine.astype(dtype).astype(engine.dtype), engine):
                rounding = np.abs(reference - reference.astype(dtype).astype(reference.dtype))
                return np.where(gaps <= rounding + 2 * PIXEL_TOLERANCE, 0, gaps)
    return gaps


def layer_distances(expected: Record, got: Record) -> list[float]:
    """The worst row's error in each layer that both have. A whole layer's would show only its few huge rows."""
    reference, candidate = expected["values"], got["values"]
    if reference.shape[1:] != candidate.shape[1:]:
        return []
    return [tensor_error(*layer).worst_row_error for layer in zip(reference, candidate, strict=False)]


def shared_columns(reference: Profile, engine: Profile | None) -> Array:
    """The tokens that both sides have. Padding and the image placeholder differ between formats of one model."""
    sides = [reference, *filter(None, [engine])]
    size = min(side.vocab_size for side in sides)
    if engine is None or reference.vocab_size != engine.vocab_size:
        size = min(size, *(side.tokenizer_size for side in sides))
    return np.setdiff1d(np.arange(size), [side.placeholder_id for side in sides if side.placeholder_id is not None])


@dataclass(frozen=True)
class LogitDistance:
    positions: list[int]
    kl: list[float]
    relative: float
    worst_row: float
    top1: float
    largest_change: float
    largest_logit: float
    rows: Sequence[float] = ()
    """Each position's relative error."""


def logit_distance(
    expected: Record, parts: Sequence[tuple[Record, range]], columns: Array | slice = slice(None)
) -> LogitDistance | None:
    """Over each part's positions that lie in its range, and that `expected` has too. None if there are none."""
    rows = {position: row for row, position in enumerate(expected["positions"])}
    positions, found = [], []
    for record, wanted in parts:
        for position, logits in zip(record["positions"], record["logits"], strict=True):
            if position in wanted and position in rows:
                positions.append(position)
                found.append(logits[columns])
    if not positions:
        return None
    reference = centred(expected["logits"][[rows[position] for position in positions]][:, columns])
    candidate = centred(np.array(found))
    error = tensor_error(reference, candidate)
    return LogitDistance(
        positions,
        kl_divergence(reference, candidate).tolist(),
        error.relative,
        error.worst_row_error,
        top1_agreement(reference, candidate),
        float(np.nan_to_num(np.abs(candidate - reference).max(), nan=np.inf, posinf=np.inf)),
        float(np.abs(reference).max()),
        [tensor_error(*pair).relative for pair in zip(reference[:, None], candidate[:, None], strict=True)],
    )


def reply_distance(first: Record, second: Record, columns: Array | slice = slice(None)) -> LogitDistance | None:
    """Over the steps that two replies took after the same tokens, wherever their prompts ended."""
    if not (first.ok and second.ok and "logits" in first and "logits" in second):
        return None
    known = comparable_steps(first["token_ids"], second["token_ids"])
    return logit_distance(from_position(first, 0), [(from_position(second, 0), range(known))], columns)


def from_position(reply: Record, first: int) -> Record:
    """A reply, with its logits placed at the positions from `first` on."""
    positions = range(first, first + len(reply["token_ids"]))
    return Record({**reply.fields, "positions": positions}, reply.tensors)


def parting(reference: Answer, other: Answer) -> int:
    """The last token that both chose after the same tokens. A server gives no ids, so its text stands in."""
    if other.token_ids:
        return comparable_steps(reference.token_ids, other.token_ids) - 1
    if reference.text == other.text:
        return len(reference.token_ids) - 1
    lengths, at = reference.text_lengths, _text_parts_at(reference, other)
    # A token that completed no text may be where the two parted.
    while at > 0 and lengths[at - 1] == (lengths[at - 2] if at > 1 else 0):
        at -= 1
    return at


def _text_parts_at(reference: Answer, other: Answer) -> int:
    lengths = reference.text_lengths
    differs = (at for at, length in enumerate(lengths) if reference.text[:length] != other.text[:length])
    return next(differs, len(lengths) - 1)


def logit_gap(reference: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> float:
    """The least that some logit must have moved, judging by two lists of each step's highest log-probabilities.

    Sorted values need no token ids, and half their differences' range ignores a padded vocabulary's share.
    """
    gaps = [0.0]
    for expected, got in zip(reference, other, strict=False):
        if differences := [one - two for one, two in zip(expected, got, strict=False)]:
            gaps.append(float(np.nan_to_num(np.ptp(differences) / 2, nan=np.inf, posinf=np.inf)))
    return max(gaps)


def lead_at(answer: Answer, step: int) -> float:
    """How far the likeliest token led the next."""
    return sorted(answer.rivals[step].values())[1] if answer.rivals else answer.top[step][0] - answer.top[step][1]


def shared_steps(reference: Answer, other: Answer, logit_noise: float = 0) -> int:
    """How many steps surely followed the same tokens. Two tokens may start alike, so text is no proof at a near-tie."""
    last = parting(reference, other)
    if other.token_ids or reference.text == other.text:
        return last + 1
    ties = (at for at in range(last) if is_near_tie(lead_at(reference, at), NOISE_MULTIPLE * logit_noise))
    return next(ties, last) + 1


def answer_gap(reference: Answer, other: Answer, logit_noise: float = 0) -> float | None:
    """None unless both have odds: a gap between none would be 0, and pass."""
    if not (reference.top and other.top):
        return None
    return logit_gap(reference.top[: shared_steps(reference, other, logit_noise)], other.top)


def own_gap(first: Answer, second: Answer) -> float | None:
    """Between two of one side's replies. With no token ids, only equal texts are known to share later tokens."""
    if not (first.top and second.top):
        return None
    if first.token_ids and second.token_ids:
        return logit_gap(first.top[: comparable_steps(first.token_ids, second.token_ids)], second.top)
    return logit_gap(first.top if first.text == second.text else first.top[:1], second.top)


class Margins(NamedTuple):
    """As in `Flip`."""

    margin: float | None = None
    lead: float | None = None
    unlisted: bool = False


def margins(reference: Answer, other: Answer, text_of: Callable[[Sequence[int]], str | None]) -> Margins:
    """By how much each side preferred its own token where the two parted. `text_of` is the reference's detokeniser."""
    if other.error or not reference.rivals or reference.token_ids == other.token_ids:
        return Margins()
    at, token = fork_of(reference, other, text_of)
    rivals, own = reference.rivals[at], reference.token_ids[at]
    if token == own:
        return Margins()
    lead = lead_at(other, at) if at < len(other.top) else None
    if at < len(other.rivals):
        lead = other.rivals[at].get(own, max(other.rivals[at].values()))
    return Margins(rivals[token], lead) if token in rivals else Margins(max(rivals.values()), lead, unlisted=True)


def fork_of(reference: Answer, other: Answer, text_of: Callable[[Sequence[int]], str | None]) -> tuple[int, int | None]:
    """The step at which two replies part, and the other side's token there, if that is known."""
    at = parting(reference, other)
    if other.token_ids:
        return at, other.token_ids[at]
    # Parts of characters all look alike in a text, so the closest call among those steps is the likeliest.
    last, broken = _text_parts_at(reference, other), reference.text.find(_BROKEN)
    first = sum(length <= broken for length in reference.text_lengths) if broken >= 0 else at
    while 0 < first < at and reference.text_lengths[first - 1] == (0, *reference.text_lengths)[first - 1]:
        first -= 1
    steps = range(min(first, at), max(last, at) + 1)
    forks = [(step, token) for step in steps if (token := _spelt_by(reference, step, other.text, text_of)) is not None]
    return min(forks, key=lambda fork: reference.rivals[fork[0]][fork[1]], default=(at, None))


def _spelt_by(reference: Answer, at: int, text: str, text_of: Callable[[Sequence[int]], str | None]) -> int | None:
    """Which of the reference's other likely tokens continues into `text`, if any does."""
    before, text = reference.token_ids[:at], text.lstrip()
    start, fits = (text_of(before) or "").lstrip(), {}
    for token, behind in reference.rivals[at].items():
        if token != reference.token_ids[at] and (spelt := text_of([*before, token])) is not None:
            whole = (spelt := spelt.lstrip()).rstrip(_BROKEN)
            inside = whole != spelt and text.startswith(whole) and not text[len(whole) :][:1].isascii()
            if inside or (text.startswith(spelt) and (spelt != start or text == start)):
                fits[token] = (len(whole), -behind)
    return max(fits, key=fits.__getitem__, default=None)


def deviations(reference: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> list[float]:
    """For each step, how far the likeliest logits typically lie from the reference's."""
    steps = ([one - two for one, two in zip(*tops, strict=False)] for tops in zip(reference, other, strict=False))
    with np.errstate(invalid="ignore"):
        return [float(np.nan_to_num(np.std(step, ddof=1), nan=np.inf, posinf=np.inf)) for step in steps if step[1:]]
