"""What an engine's replies owe to each other. A report's scripts copy these, so they use only the standard library.

A rule gives its error as a multiple of rounding, with a sentence, or None if the replies show nothing either way.
"""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

CERTAIN = 1000.0
"""No rounding can cause it."""
LIKELY = 3.5
"""A close call can cause it, so it takes several in a row to show a fault."""
COMPARED = 8
"""How many of a token's likeliest rivals are compared."""


class Step(NamedTuple):
    key: str
    """The token's bytes in hexadecimal, or a colon and its id. Empty if unknown."""
    logprob: float
    top: list[tuple[str, float]]


class Reply(NamedTuple):
    text: str
    finish: str | None
    prompt_tokens: int | None
    reply_tokens: int | None
    steps: list[Step]
    reasons: bool = False
    """The text starts with reasoning, to which a server need not apply stop strings."""


class Pair(NamedTuple):
    body: dict[str, Any]
    reply: Reply
    other: Reply
    """To the request's twin."""
    noise: float
    """How far rounding moves a logit."""


Judgement = tuple[float, str] | None
Rule = Callable[[Pair], Judgement]


def is_known(key: str) -> bool:
    """Servers spell many tokens as nothing, or as U+FFFD."""
    return bool(key) and "efbfbd" not in key


def piece(step: Step) -> str:
    return bytes.fromhex(step.key.partition(":")[0]).decode(errors="replace")


def words(reply: Reply) -> str:
    """A server may strip a reply, and a reply may end inside a character."""
    return reply.text.rstrip("\ufffd").strip()


def is_complete(reply: Reply) -> bool:
    """Some servers give no odds for a part of a character."""
    return len(reply.steps) >= (reply.reply_tokens or 0) - (reply.finish == "stop")


def odds_gap(first: Reply, second: Reply) -> float | None:
    """How far the likeliest logits lie apart, over the steps that surely followed the same tokens."""
    gaps = []
    for one, two in zip(first.steps, second.steps, strict=False):
        if one.key != two.key and not (is_complete(first) and is_complete(second)):
            break
        moves = [ours - theirs for (_, ours), (_, theirs) in zip(one.top[:COMPARED], two.top, strict=False)]
        if len(moves) > 1:
            gaps.append(statistics.stdev(moves))
        if one.key != two.key or not (is_known(one.key) or (first.text == second.text and not one.key)):
            break
    return float(statistics.fmean(gap**4 for gap in gaps) ** 0.25) if gaps else None


def shares_tokens(first: Reply, second: Reply) -> bool:
    """As far as the shorter goes."""
    pairs = list(zip(first.steps, second.steps, strict=False))
    return bool(pairs) and all(one.key and one.key == two.key for one, two in pairs)


def contrast(text: str, wanted: str) -> str:
    same = next((at for at, pair in enumerate(zip(text, wanted, strict=False)) if pair[0] != pair[1]), None)
    start = max((min(len(text), len(wanted)) if same is None else same) - 20, 0)
    return f"{'...' * bool(start) + text[start:][:50]!r} in place of {'...' * bool(start) + wanted[start:][:50]!r}"


def same(pair: Pair) -> Judgement:
    if (gap := odds_gap(pair.reply, pair.other)) is None:
        return same_text(pair)
    evidence = f"its logits move by {gap:.2g} from its twin's, where rounding gives {pair.noise:.2g}"
    parted = same_text(pair) or (0.0, "")
    return max((gap / pair.noise, evidence), parted if parted[0] == CERTAIN else (0.0, ""))


def same_text(pair: Pair) -> Judgement:
    reply, other = pair.reply, pair.other
    if words(reply) == words(other):
        return (0.0, "") if words(reply) else None
    sure = shares_tokens(reply, other) and len(reply.steps) == len(other.steps) and is_complete(reply)
    sure = sure and all(is_known(step.key) for step in reply.steps)
    return CERTAIN if sure else LIKELY, f"it says {contrast(words(reply), words(other))}"


def differs(pair: Pair) -> Judgement:
    """Two different inputs never give the very same odds."""
    if (gap := odds_gap(pair.reply, pair.other)) is None:
        return None
    if gap > 1e-6 or pair.reply.text != pair.other.text:
        return 0.0, ""
    return CERTAIN, "it gives the very same odds as for a twin that differs from it"


def grows(pair: Pair) -> Judgement:
    longer, shorter = pair.reply.prompt_tokens, pair.other.prompt_tokens
    if not (longer and shorter):
        return None
    return CERTAIN * (longer <= shorter), f"it counts {longer:,} prompt tokens, and {shorter:,} in a shorter prompt"


def keeps_limit(pair: Pair) -> Judgement:
    reply, most = pair.reply, pair.body.get("max_tokens") or pair.body["max_completion_tokens"]
    if (written := reply.reply_tokens or len(reply.steps)) > most:
        return CERTAIN, f"it writes {written} tokens where {most} are allowed"
    if not words(pair.other).startswith(words(reply)):
        return LIKELY, f"it says {contrast(words(reply), words(pair.other))}"
    if (pair.other.reply_tokens or len(pair.other.steps)) <= most + 1:
        return None
    return CERTAIN * (reply.finish == "stop"), "it cuts the reply at the limit, and yet gives the reason 'stop'"


def stops(pair: Pair) -> Judgement:
    reply, whole = pair.reply, pair.other.text
    if pair.other.reasons and pair.body.get("stop"):
        return None
    found = [(whole.index(stop), stop) for stop in pair.body.get("stop", ()) if stop in whole]
    end, stop = min(found, default=(len(whole), None))
    if words(reply) == (wanted := words(reply._replace(text=whole[:end]))):
        return 0.0, ""
    opening = f"given {stop!r}, " * bool(stop)
    sure = shares_tokens(reply, pair.other) and all(is_known(step.key) for step in reply.steps)
    return CERTAIN if sure else LIKELY, f"{opening}it says {contrast(words(reply), wanted)}"


def goes_on(pair: Pair) -> Judgement:
    """A started reply is not given back."""
    start, steps = pair.body["messages"][-1]["content"], pair.reply.steps
    if not (pair.body.get("continue_final_message") and words(pair.reply).startswith(start)):
        return 0.0, ""
    if "".join(map(piece, steps)).strip().startswith(start):
        return None
    return CERTAIN if steps else LIKELY, "its text repeats the start that it was given"


def continues(pair: Pair) -> Judgement:
    """The request starts its reply with the first tokens of the twin's, so it prefills what the twin decoded."""
    reply, other = pair.reply, pair.other
    given = (reply.prompt_tokens or 0) - (other.prompt_tokens or 0)
    start = "".join(map(piece, other.steps[:given]))
    if not (0 < given < len(other.steps) and start and pair.body["messages"][-1]["content"].endswith(start)):
        return None
    if len(start.split()) != sum(piece(step).startswith(" ") for step in other.steps[:given]) or start[0].isalnum():
        return None
    rest = other._replace(text="", reply_tokens=None, steps=other.steps[given:])
    if (gap := odds_gap(reply, rest)) is None:
        return None
    return gap / pair.noise, f"its logits move by {gap:.2g} when its own first words are put in the prompt"


def as_transformers(pair: Pair) -> Judgement:
    """`other` has transformers' count of the prompt, and its odds for each token of the faulty reply."""
    counted, wanted = pair.reply.prompt_tokens, pair.other.prompt_tokens
    if counted and wanted and counted != wanted:
        return CERTAIN, f"it counts {counted:,} prompt tokens where the reference has {wanted:,}"
    if (gap := odds_gap(pair.reply, pair.other)) is not None:
        return gap / pair.noise, f"its logits lie {gap:.2g} from the reference's, where rounding gives {pair.noise:.2g}"
    return CERTAIN * (pair.reply.text == pair.other.text), "it gives a reply that the reference would not"


def varies(pair: Pair) -> Judgement:
    """At temperature 1, a reply's own odds are the chance that it comes again."""
    reply = pair.reply
    if reply.text != pair.other.text:
        return 0.0, ""
    if not words(reply):
        return None
    evidence, surprise = "it samples the very same reply twice", -sum(step.logprob for step in reply.steps)
    if reply.steps and math.isfinite(surprise):
        return (CERTAIN, evidence) if surprise > 20 else (LIKELY, evidence) if surprise > 8 else None
    return (LIKELY, evidence) if (reply.reply_tokens or len(reply.text) / 4) >= 12 else None
