"""What the search for the bug found, in words."""

from itertools import pairwise

from llava_trt.diagnosis.measurements import Bug, Measurements
from llava_trt.wording import count, listed, quoted

_MARKS = {"·": "a space", "↵": "a line break"}


def wrong(found: Measurements, bug: Bug) -> str:
    if found.against_engine:
        return f"Unlike the reference, the engine {bug.description}."
    if bug.rivals:
        either = " or it ".join([bug.description, *bug.rivals.values()])
        return f"Either the engine {either}. Its output is the same each way, so we cannot tell which."
    also = f" The evidence also fits an engine that {bug.also[0]}." if bug.also else ""
    if found.search and found.search.cut_short:
        also += " There was no time to try every other kind of bug that might look the same."
    return f"The engine {bug.description}.{_doubled(bug)}{also}"


def _doubled(bug: Bug) -> str:
    """For a token that is added beside its like."""
    for place in bug.tokens:
        spelt = [piece for _, theirs, _ in place for piece in theirs]
        added = [theirs[0] for ours, theirs, _ in place if not ours and len(theirs) == 1]
        for token in added:
            if (token, token) in pairwise(spelt) and f"adds {quoted(token)}" in bug.description:
                return f" That is a second {quoted(token)}, as the prompt already has one there."
    return ""


def proof(found: Measurements, bug: Bug) -> str:
    assert found.search
    rows, of, close = bug.reproduces.rows, bug.reproduces.of, bug.reproduces.within_rounding
    if found.against_engine:
        return f"That holds for each of the {count(of, 'prompt')} that differ in this way, our own included."
    changed = f"When transformers is given {'the same bugs' if found.search.bugs[1:] else 'the same bug'}, it"
    share = f"{rows:,} of {count(of, 'prompt')} that we had not used to find the bug"
    if bug.faint:
        return f"{changed} comes closer to the engine's odds on {share}."
    text = f"{changed} gives the engine's {'answer' if found.answered else 'values'} on {share}."
    if rows < close == of:
        return f"{text} On the others its odds match, and rounding tipped a close call."
    if found.search.whole:
        return text
    still = f"On {of - close:,} of those prompts the probabilities still differ, so there" if close < of else "There"
    return f"{text} {still} may be another fault."


def legend(bug: Bug) -> str:
    """For the marks that its tokens hold."""
    shown = "".join(piece for place in bug.tokens for ours, theirs, _ in place for piece in ours + theirs)
    meanings = [f"{mark} stands for {meaning}" for mark, meaning in _MARKS.items() if mark in shown]
    return f"In these tokens, {listed(meanings)}." if meanings else ""


def unnamed(found: Measurements) -> str:
    """What was ruled out, if something is left that has no name."""
    search = found.search
    if search is None or search.whole or found.against_engine:
        return ""
    rest = "the rest of the difference" if search.bugs else "the engine"
    near = "".join(f" {sentence}" for sentence in search.near)
    if search.out_of_time:
        return f"The search for a bug that reproduces {rest} ran out of time. Raise --search-seconds.{near}"
    tried = f" These were tried: {listed(search.ruled_out, len(search.ruled_out))}." * bool(search.ruled_out)
    return f"No known kind of bug was shown to reproduce {rest}.{near}{tried}"
