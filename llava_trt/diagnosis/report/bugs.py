"""What the search for the bug found, in words."""

from llava_trt.diagnosis.measurements import Bug, Measurements
from llava_trt.wording import count, listed


def wrong(found: Measurements, bug: Bug) -> str:
    if found.against_engine:
        shown = count(bug.reproduces.of, "prompt")
        return f"Unlike the reference, the engine {bug.description}. That holds for each of the {shown} that differ so."
    if bug.rivals:
        either = " or it ".join([bug.description, *bug.rivals.values()])
        return f"Either the engine {either}. Its output is the same each way, so we cannot tell which. {proof(found)}"
    also = f" The value is not certain: the evidence also fits an engine that {bug.also[0]}." if bug.also else ""
    if found.search and found.search.cut_short:
        also += " There was no time to try every other kind of bug that might look the same."
    return f"The engine {bug.description}.{also} {proof(found)}"


def proof(found: Measurements) -> str:
    assert found.search
    bug, several = found.search.bugs[0], len(found.search.bugs) > 1
    rows, of, close = bug.reproduces.rows, bug.reproduces.of, bug.reproduces.within_rounding
    changed = f"When transformers is made to do {'all that we found' if several else 'the same'}, it"
    if bug.faint:
        return f"{changed} comes closer to the engine's odds on {rows:,} of {count(of, 'fresh prompt')}."
    gives = "answer" if found.answered else "values"
    text = f"{changed} gives the engine's {gives} on {rows:,} of {count(of, 'fresh prompt')}."
    if found.search.whole:
        tipped = " On the others its odds match, and rounding tipped a close call." * (rows < close == of)
        return text + tipped
    own = f" and on {count(bug.probes, 'plainer prompt')} of our own" * bool(bug.probes)
    return f"{text} The odds match too on {close or 'none'} of them{own}, so more may be wrong."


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
