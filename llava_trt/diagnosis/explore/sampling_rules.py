"""Whether a reply's tokens follow from its odds and its settings. Scripts copy these too, as they do `rules`."""

import math
import statistics
from collections import Counter
from typing import Any

from llava_trt.diagnosis.explore.rules import CERTAIN, LIKELY, Judgement, Pair, Step, is_known, odds_gap, varies

OTHER_TEMPERATURES = (0.05, 0.3, 0.6, 1.7, 3.0)
"""What the tokens are also tried against, as multiples of the temperature that was asked for."""


def has_raw_odds(pair: Pair) -> bool:
    """Some servers show their odds after the settings have changed them. The twin has no settings."""
    gap = odds_gap(pair.reply, pair.other)
    return gap is not None and gap <= 3 * pair.noise and len(pair.reply.steps[0].top) >= len(pair.other.steps[0].top)


def heats(pair: Pair) -> Judgement:
    """The twin is greedy."""
    found = varies(pair)
    return found and (found[0], "it gives the very same reply as at temperature 0")


def breaches(total: int, evidence: str) -> Judgement:
    return CERTAIN if total > 1 else LIKELY * total, evidence


def chooses(pair: Pair) -> Judgement:
    """At temperature 0, the likeliest token once OpenAI's penalties have fallen on the reply's own tokens."""
    if not has_raw_odds(pair):
        return None
    once, each = pair.body.get("presence_penalty", 0), pair.body.get("frequency_penalty", 0)
    seen: Counter[str] = Counter()
    wrong, mattered = 0, not (once or each)
    for step in pair.reply.steps:
        scores = [odds - once * (key in seen) - each * seen[key] for key, odds in step.top if is_known(key)]
        if is_known(step.key) and scores and not math.isnan(step.logprob):
            behind = max(scores) - (step.logprob - once * (step.key in seen) - each * seen[step.key])
            wrong += behind > 6 * pair.noise
            mattered = mattered or step.logprob < step.top[0][1] - 6 * pair.noise
            seen[step.key] += 1
    evidence = f"{wrong} of its {len(pair.reply.steps)} tokens are not those that the odds and settings call for"
    return breaches(wrong, evidence) if wrong or mattered else None


def penalises(pair: Pair) -> Judgement:
    """A repetition penalty scales logits, which odds do not show. So this sees only whether it does anything."""
    if pair.reply.text != pair.other.text or pair.body.get("repetition_penalty", 1) == 1:
        return 0.0, ""
    keys = [step.key for step in pair.other.steps]
    close = sum(
        is_known(step.key) and step.key in keys[:at] and len(step.top) > 1 and step.top[0][1] - step.top[1][1] < 1
        for at, step in enumerate(pair.other.steps)
    )
    return (
        (LIKELY, "the penalty changes nothing, though the reply repeats itself")
        if close > 1 and pair.reply.text
        else None
    )


def kept(step: Step, body: dict[str, Any], slack: float) -> int | None:
    """How many of the likeliest tokens the settings leave: at most with a positive slack, at least with a negative.

    None if that is more than are listed. The temperature comes first, as in transformers.
    """
    odds, heat = [odds for _, odds in step.top], body["temperature"]
    weights, sizes = [math.exp((one - odds[0]) / heat) for one in odds], []
    if (most := body.get("top_k", 0)) and most < len(odds):
        ranked = [one >= odds[most - 1] - slack if slack > 0 else one > odds[most] - slack for one in odds]
        sizes.append(sum(ranked))
    if least := body.get("min_p"):
        sizes.append(sum(weight >= least * math.exp(-slack / heat) for weight in weights))
    if (share := body.get("top_p", 1)) < 1:
        # No token beyond the list is likelier than its last.
        beyond = max(1 - sum(map(math.exp, odds)), 0) * weights[-1] / math.exp(max(odds[-1], -700))
        total = sum(weights) + (beyond if slack > 0 else 0) if heat <= 1 or slack < 0 else math.inf
        bar = share / (1 - share) * math.exp(slack / heat)
        size = sum(sum(weights[:at]) <= bar * (total - sum(weights[:at])) for at in range(len(weights)))
        sizes.append(sum(one >= odds[size - 1] - slack for one in odds) if slack > 0 else size)
    return min((size for size in sizes if size < len(odds)), default=None)


def samples(pair: Pair) -> Judgement:
    """No token is one that the settings cut off, and among those that they leave, the temperature holds."""
    body, slack = pair.body, 3 * pair.noise
    if not (body.get("temperature") and has_raw_odds(pair)):
        return None
    outside, cut, fits = 0, 0.0, [0.0] * len(OTHER_TEMPERATURES)
    for step in (step for step in pair.reply.steps if len(step.top) > 1 and not math.isnan(step.logprob)):
        odds = [odds for _, odds in step.top]
        if (most := kept(step, body, slack)) is not None:
            outside += step.logprob < odds[most - 1]
            cut += 1 - sum(map(math.exp, odds[:most]))
        least = kept(step, body, -slack)
        if (sure := odds[:least]) and step.logprob >= sure[-1]:
            asked = chance(step.logprob, sure, body["temperature"])
            for at, factor in enumerate(OTHER_TEMPERATURES):
                fits[at] += chance(step.logprob, sure, factor * body["temperature"]) - asked
    if outside:
        return breaches(outside, f"{outside} of its {len(pair.reply.steps)} tokens are ones that the settings cut off")
    cuts = body.get("min_p") or body.get("top_p", 1) < 1 or 0 < body.get("top_k", 0) < len(pair.reply.steps[0].top)
    # This ratio of likelihoods has a mean of 1 for a sound sampler, as the bets in numerics/floor.py assume.
    ratio, best = statistics.fmean(math.exp(min(fit, 50)) for fit in fits), fits.index(max(fits))
    if ratio < 5 and (cut < 1 if cuts else sorted(fits)[1] > -3):
        return None
    better = OTHER_TEMPERATURES[best] * body["temperature"]
    return 2 * ratio**0.25, f"its tokens fit temperature {better:.2g} far better than {body['temperature']:g}"


def chance(chosen: float, among: list[float], heat: float) -> float:
    return (chosen - among[0]) / heat - math.log(sum(math.exp((one - among[0]) / heat) for one in among))
