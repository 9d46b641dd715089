"""How one sequence of token ids differs from another, spelt out."""

from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.input_steps import IMAGE
from llava_trt.diagnosis.recording.sides import Side
from llava_trt.wording import listed, quoted

SHOWN_TOKENS = 8
SHOWN_EDITS = 6
CONTEXT = 2
Speller = Callable[[Sequence[int]], Sequence[Any]]


class Edit(NamedTuple):
    position: int
    """In the reference's sequence."""
    wanted: tuple[int, ...]
    got: tuple[int, ...]
    before: tuple[int, ...]


def edits(reference: Sequence[int], other: Sequence[int], text_only: bool = False) -> list[Edit]:
    """With `text_only`, image rows are left out, and so is where they go."""
    pieces, own = (_pieces(token_ids, text_only) for token_ids in (reference, other))
    starts = [at for at, _ in pieces] + [len(reference)]
    wanted, got = ([piece for _, piece in side] for side in (pieces, own))
    return [
        Edit(starts[start], _joined(wanted[start:stop]), _joined(got[own_start:own_stop]), _context(wanted[:start]))
        for tag, start, stop, own_start, own_stop in SequenceMatcher(None, wanted, got, autojunk=False).get_opcodes()
        if tag != "equal"
    ]


def spelt_out(found: Sequence[Edit], reference: Side, engine: Side) -> str:
    """Each side's ids are spelt by its own vocabulary."""

    def spell(side: Side, token_ids: Sequence[int]) -> Sequence[Any]:
        record = side.run(input_steps.spell, token_ids)
        return record["texts"] if record.ok else token_ids

    return in_words(found, partial(spell, reference), partial(spell, engine))


def in_words(found: Sequence[Edit], reference: Speller, engine: Speller) -> str:
    def words(edit: Edit) -> str:
        wanted, got, before = _spelt(reference, edit.wanted), _spelt(engine, edit.got), _spelt(reference, edit.before)
        change = f"has {got} for {wanted}" if got and wanted else f"adds {got}" if got else f"lacks {wanted}"
        return f"{change} at position {edit.position}" + (f" (after {before})" if before else "")

    return listed([*map(words, found[:SHOWN_EDITS]), *found[SHOWN_EDITS:]], SHOWN_EDITS)


def _pieces(token_ids: Sequence[int], text_only: bool) -> list[tuple[int, tuple[int, ...]]]:
    """Single tokens, but an image as one piece: matching its equal tokens would take the square of their number."""
    pieces, at = list[tuple[int, tuple[int, ...]]](), 0
    for token, group in groupby(token_ids):
        run = tuple(group)
        if token != IMAGE:
            pieces += [(at + offset, (token,)) for offset in range(len(run))]
        elif not text_only:
            pieces.append((at, run))
        at += len(run)
    return pieces


def _joined(pieces: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(chain(*pieces))


def _context(pieces: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(piece[0] for piece in pieces[-CONTEXT:])


def _spelt(spell: Speller, token_ids: Sequence[int]) -> str:
    runs = [(token, len(list(run))) for token, run in groupby(token_ids)]
    shown = [token for token, _ in runs[:SHOWN_TOKENS]]
    words = zip(spell(shown), runs, strict=False)
    text = " ".join(quoted(word) + (f" x{repeats}" if repeats > 1 else "") for word, (_, repeats) in words)
    return text + " ..." * (len(runs) > SHOWN_TOKENS)
