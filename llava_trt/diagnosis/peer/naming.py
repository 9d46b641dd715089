"""Bugs that two engines' replies show by themselves, with no model to change."""

from collections.abc import Callable, Sequence

from llava_trt.diagnosis.explore.rules import Step, is_known, piece
from llava_trt.diagnosis.measurements import Bug, Measurements, Reproduction, SearchResult
from llava_trt.diagnosis.peer.replies import Pair
from llava_trt.diagnosis.stages import Stage
from llava_trt.requests.cases import Case

LEAST_PROMPTS, LEAST_SKIPS = 2, 6
_TEXTS: dict[tuple[str, str], Callable[[str], str]] = {
    ("stripped-space", "strips whitespace from the reply's start"): str.lstrip,
    ("stripped-space", "strips whitespace from the reply's ends"): str.strip,
    ("space-markers", "leaves the marker Ġ in place of a space"): lambda text: text.replace(" ", "Ġ"),
    ("space-markers", "leaves the marker ▁ in place of a space"): lambda text: text.replace(" ", "▁"),
}


def name(found: Measurements, bug: str, stage: Stage, description: str, fix: str, holds: Sequence[bool]) -> bool:
    """Only if it holds for every prompt that could show it."""
    if len(holds) < LEAST_PROMPTS or not all(holds):
        return False
    if found.search is None:
        found.search = SearchResult(bugs=[], whole=False, ruled_out=[], out_of_time=False, requests=0, seconds=0)
    reproduces = Reproduction(rows=len(holds), of=len(holds), within_rounding=len(holds))
    nothing = {"probes": 0, "rivals": {}, "also": [], "flips": [], "tokens": [], "crops": []}
    fields = {"name": bug, "stages": (stage,), "description": description, "fix": fix, "reproduces": reproduces}
    found.search.bugs.append(Bug.model_validate(fields | nothing))
    return True


def name_text(found: Measurements, same_tokens: Sequence[Pair]) -> None:
    for (bug, description), change in _TEXTS.items():
        holds = [change(pair.wanted.text) == pair.got.text for pair in same_tokens]
        if name(found, bug, "detokenize", description, "Have both sides decode a reply in the same way.", holds):
            return


def name_penalty(found: Measurements, pairs: dict[Case, Pair], tie: float) -> None:
    """A penalty passes over the likeliest token only if that has occurred before."""
    repeated = {}
    for case, pair in pairs.items():
        texts = [part for turn in case.conversation().messages for part in turn.parts if isinstance(part, str)]
        steps = pair.got.steps
        skips = [at for at, step in enumerate(steps) if skips_best(step, tie) and is_known(step.top[0][0])]
        for at in skips:
            best = steps[at]._replace(key=steps[at].top[0][0])
            in_prompt = not piece(best).strip().isalnum() or piece(best).strip() in " ".join(texts)
            repeated[case, at] = in_prompt or best.key in [step.key for step in steps[:at]]
    if len(repeated) >= LEAST_SKIPS and not any(
        skips_best(step, tie) for pair in pairs.values() for step in pair.wanted.steps
    ):
        holds = [all(repeated[key] for key in repeated if key[0] is case) for case in {case for case, _ in repeated}]
        description = (
            "passes over tokens that have occurred before, as a repetition, presence or frequency penalty does"
        )
        fix = f"Give both sides the same penalties. {found.advice.get('sampling', '')}".strip()
        name(found, "penalty", "sampling", description, fix, holds)


def skips_best(step: Step, tie: float) -> bool:
    return bool(step.top) and step.top[0][1] - step.logprob > tie
