"""Measurements -> a verdict and its causes. Nothing here runs a model."""

from dataclasses import dataclass, replace
from typing import Literal

from llava_trt.diagnosis.measurements import (
    PLAIN_CONTROL,
    REFERENCE_CONTROL,
    Accepted,
    Bug,
    Earlier,
    Finding,
    Flip,
    Measurements,
    Tried,
    Trigger,
)
from llava_trt.diagnosis.stages import LANGUAGE_STAGES, STAGES, TABLE, Span, Stage, in_order
from llava_trt.numerics.floor import NOISE_MULTIPLE, is_near_tie
from llava_trt.requests.questions import Index
from llava_trt.wording import count, listed

Verdict = Literal["match", "noise", "drift", "inconclusive"]
Status = Literal["agrees", "drifts", "unclear", "not checked", "absent"]
MOST_ANSWERS = 0.9
MOST_ADVISED = 3
_PATHS = LANGUAGE_STAGES[1:]


@dataclass(frozen=True)
class Cause:
    stage: Stage
    stages: Span
    """Every stage that the evidence cannot tell from it, itself included."""
    checks: list[Finding]
    """The decisive ones first."""
    restored: list[Index] | None
    reproduced: list[Index]
    fix: str
    bug: Bug | None = None
    swapped: bool = True
    """`restored` comes from a swap of its stages, and not from mending the bug in transformers."""
    conditions: tuple[Tried, ...] = ()
    """Those that show it."""
    explored: bool = False
    """Nothing else shows it."""

    @property
    def sentences(self) -> list[str]:
        return list(dict.fromkeys(one.evidence for found in (self.checks, self.conditions) for one in found))

    @property
    def trigger(self) -> Trigger | None:
        return self.conditions[0].trigger if self.conditions else None

    def is_in(self, accepted: Accepted | None) -> bool:
        """Where several kinds of bug give the same output, to accept one is to accept the output."""
        return bool(accepted and self.bug and self.bug.name in accepted.names)

    @property
    def restores(self) -> int | None:
        return None if self.restored is None else len(self.restored)

    @property
    def answers(self) -> set[Index]:
        """The changed ones that are put down to it."""
        return {*(self.restored or ()), *self.reproduced}

    @property
    def cost(self) -> float:
        """For ordering. A cost that is unknown comes after any that is known, and before none."""
        return len(self.restored or ()) + len(self.reproduced) or (0.5 if self.restored is None else 0)


@dataclass(frozen=True)
class Judged:
    verdict: Verdict
    stages: dict[Stage, Status]
    causes: list[Cause]
    near_ties: list[Flip]
    explained: list[Flip]
    """Those that a cause restores or reproduces. Some may be near-ties too."""
    unexplained: list[Flip]
    doubts: list[str]
    """Why it is inconclusive or, beside the causes, what else is unsettled."""

    def fate_of(self, earlier: Earlier) -> Literal["gone", "still there", "unclear"]:
        if any(cause.stage == earlier.stage or set(cause.stages) <= set(earlier.stages) for cause in self.causes):
            return "still there"
        agrees = self.causes and all(self.stages[stage] in ("agrees", "absent") for stage in earlier.stages)
        return "gone" if agrees or self.verdict in ("match", "noise") else "unclear"


def judge(found: Measurements) -> Judged:
    unsettled = [check for check in found.checks if check.unsettled]
    untrusted = [check for check in unsettled if check.name in (REFERENCE_CONTROL, PLAIN_CONTROL)]
    stages = _statuses(found)
    causes = [] if untrusted else _causes(found, stages)
    open_checks = untrusted or [check for check in unsettled if not _accounted_for(check, causes)]
    if found.search and found.search.bugs and not untrusted:
        causes = _with_bugs(causes, found.search.bugs, found.search.whole)
        open_checks = [check for check in open_checks if not (found.search.whole and _within(check, causes))]
        for cause in causes:
            if cause.bug:
                stages |= dict.fromkeys(cause.stages, "unclear" if cause.stages[1:] else "drifts")
    differing = [one for one in found.conditions if one.status == "differs" and not untrusted]
    causes = _with_conditions(found, causes, [one for one in differing if one.settled])
    for cause in (cause for cause in causes if cause.explored):
        kept = [stage for stage in cause.stages if stages[stage] not in ("drifts", "absent")]
        stages |= dict.fromkeys(kept, "unclear" if cause.stages[1:] else "drifts")
    accepted = found.search.accepted if found.search else None
    blamed = {stage for cause in causes if not cause.is_in(accepted) for stage in cause.stages}
    unconfirmed = [one for one in differing if not one.settled and blamed.isdisjoint(one.span)]
    doubted = STAGES if untrusted else [stage for check in open_checks for stage in check.stages]
    doubted = (*doubted, *(stage for one in unconfirmed for stage in one.span))
    settled = ("agrees", "drifts") if untrusted else ("agrees",)
    stages |= {stage: "unclear" for stage in doubted if stages[stage] in settled}

    near_ties = [flip for flip in found.flips if _is_near_tie(flip, found.logit_noise)]
    traced = {index for cause in causes for index in [*(cause.restored or ()), *cause.reproduced]}
    traced |= set(found.restored.get("all", ()) if causes else ())
    explained = [flip for flip in found.flips if flip.index in traced]
    accounted = traced | {flip.index for flip in near_ties}
    unexplained = [flip for flip in found.flips if flip.index not in accounted]

    doubts = list(map(_doubt, open_checks)) + [f"Not measured: {gap}." for gap in found.unmeasured]
    doubts += [f"{one.evidence} That was seen too seldom to rule out rounding." for one in unconfirmed]
    verdict: Verdict = "noise" if found.flips else "match"
    verdict = "drift" if causes else "inconclusive" if doubts or unexplained else verdict
    if accepted and causes and all(one.is_in(accepted) for one in causes):
        if accepted.deviating:
            doubts.append(f"With the accepted bugs, {count(len(accepted.deviating), 'prompt')} still deviate.")
        verdict = "inconclusive" if doubts else "noise" if accepted.differing else "match"
    return Judged(verdict, stages, causes, near_ties, explained, unexplained, doubts)


def _with_conditions(found: Measurements, causes: list[Cause], differing: list[Tried]) -> list[Cause]:
    """A condition joins a cause that it may be showing again. Otherwise it is a cause of its own, which comes last."""

    def shows(cause: Cause, one: Tried) -> bool:
        if cause.explored and not cause.bug:
            return set(cause.stages) == set(one.span)
        if cause.bug and not (one.general and one.family == "your data"):
            accepted = cause.is_in(found.search.accepted if found.search else None)
            # A bug is tried on a request alone, which cannot clear the engine's caches and batches.
            stateful = "batching" in one.span and not one.general
            if one.name in cause.bug.conditions and not stateful:
                return True
            # A bug of the steps after the first token also makes them disagree with the pass over the prompt.
            only_decoding = "decode" in cause.stages and "prefill" not in cause.stages
            if only_decoding and one.span[0] == "decode" and not accepted:
                return True
            if accepted or not (one.general or stateful):
                return False
        # A fault of every request is in the plain ones too, so it says nothing of an unusual one that is judged apart.
        apart = any(other.general for other in cause.conditions) and not one.general
        return not (apart or one.rows or set(cause.stages).isdisjoint(one.span)) or set(cause.stages) == set(one.span)

    causes = list(causes)
    plain_agrees = all(one.status == "agrees" for one in found.conditions if one.general)
    if plain_agrees and (stateful := [one for one in differing if one.family == "state" and one.span == ("batching",)]):
        # The checks before asked their requests again and together, so they may have met this fault.
        for at, cause in enumerate(causes):
            if cause.stages[1:] and not cause.bug:
                fix = found.advice.get("batching", TABLE["batching"].advice)
                causes[at] = replace(cause, stage="batching", stages=in_order([*cause.stages, "batching"]), fix=fix)
                differing = [*stateful, *(one for one in differing if one not in stateful)]
    for one in sorted(differing, key=lambda one: not one.general):
        homes = [at for at, cause in enumerate(causes) if shows(cause, one)]
        if not (homes or (one.general and one.family == "your data")):
            stage, fix = one.span[0], (not found.against_engine and one.fix) or _advice(found, one.span)
            causes.append(Cause(stage, in_order(one.span), [], [], [], fix, swapped=False, explored=True))
            homes = [len(causes) - 1]
        for at in homes if one.general else homes[:1]:
            rows = [*causes[at].reproduced, *one.rows]
            causes[at] = replace(causes[at], conditions=(*causes[at].conditions, one), reproduced=rows)
            causes[at] = replace(causes[at], explored=causes[at].explored or not (causes[at].checks or rows))
    return sorted(causes, key=lambda cause: cause.explored and not cause.reproduced)


def _with_bugs(causes: list[Cause], bugs: list[Bug], whole: bool) -> list[Cause]:
    """A bug narrows the cause that holds it. A span is only an inference, so it stays only if more is wrong."""

    def holds(cause: Cause, bug: Bug) -> bool:
        return not set(cause.stages).isdisjoint([*bug.stages, *LANGUAGE_STAGES * ("language" in bug.stages)])

    named = []
    for bug in bugs:
        holders = [cause for cause in causes if holds(cause, bug)]
        home = min(holders, key=lambda cause: len(cause.stages), default=Cause(bug.stages[0], (), [], None, [], ""))
        span = [stage for stage in bug.stages if stage in home.stages and not bug.rivals] or list(bug.stages)
        if not home.stages[1:] and home.stages and not bug.rivals:
            span = list(home.stages)
        alone = len(home.stages) == 1 and sum(holds(home, other) for other in bugs) == 1
        swapped = alone and home.restored is not None
        restored = home.restored if swapped else bug.restored if whole else None
        made = [index for index in dict.fromkeys(bug.flips + home.reproduced * alone) if index not in (restored or ())]
        narrowed = replace(home, stage=span[0], stages=in_order(span), restored=restored, reproduced=made)
        named.append(replace(narrowed, fix=bug.fix, bug=bug, swapped=swapped))
    spans = [cause for cause in causes if cause.stages[1:]]
    others = [cause for cause in causes if cause not in spans and not any(holds(cause, bug) for bug in bugs)]
    telling = [bug for bug in bugs if bug.reproduces.rows >= MOST_ANSWERS * bug.reproduces.of]
    others += [] if whole else [span for span in spans if not any(holds(span, bug) for bug in telling)]
    return sorted(named, key=lambda cause: -cause.cost) + others


def _within(check: Finding, causes: list[Cause]) -> bool:
    return any(cause.bug and set(cause.stages) & set(check.stages) for cause in causes)


def _is_near_tie(flip: Flip, logit_noise: float) -> bool:
    """Both sides must have been nearly undecided: noise cannot make an engine sure of another answer."""
    if flip.margin is None or flip.unlisted:
        return False
    return is_near_tie(flip.margin, logit_noise) and is_near_tie(flip.lead or 0, NOISE_MULTIPLE * logit_noise)


def _accounted_for(check: Finding, causes: list[Cause]) -> bool:
    """A comparison from end to end is bound to fail once a stage within it has."""
    if check.stage is None:
        return any(set(cause.stages) & set(check.span) for cause in causes)
    return any(check in cause.checks for cause in causes)


def _doubt(check: Finding) -> str:
    return f"Unclear, in {listed(check.stages, joiner='or')}: {check.evidence}" if check.stage else check.evidence


def _statuses(found: Measurements) -> dict[Stage, Status]:
    """A fault in a span leaves each of its stages unclear."""

    def status(stage: Stage) -> Status:
        checks = [check for check in found.checks if check.stage and check.decisive and stage in check.stages]
        if any(check.judgement == "fault" and len(check.stages) == 1 for check in checks):
            return "drifts"
        if stage in found.absent:
            return "absent"
        if any(check.unsettled for check in checks):
            return "unclear"
        return "agrees" if checks and stage not in found.unvouched else "not checked"

    stages = {stage: status(stage) for stage in STAGES}
    paths = {stages[path] for path in _PATHS}
    if "drifts" in paths and "agrees" not in paths:
        stages["language"] = "drifts"
    elif stages["language"] == "agrees" and paths != {"agrees"} and "drifts" not in paths:
        # The embedding table alone does not vouch for the language model.
        stages["language"] = "unclear" if "unclear" in paths else "not checked"
    return stages


def _causes(found: Measurements, stages: dict[Stage, Status]) -> list[Cause]:
    """`prefill` or `decode` is named only when the other agrees. Otherwise both are evidence for `language`."""
    named = [stage for stage, status in stages.items() if status == "drifts"]
    if "language" in named:
        named = [stage for stage in named if stage not in _PATHS]
    causes = []
    for stage in named:
        group = LANGUAGE_STAGES if stage in LANGUAGE_STAGES else (stage,)
        checks = [check for check in found.checks if check.stage in group and len(check.stages) == 1]
        one_path_unseen = stage == "language" and "not checked" in [stages[path] for path in _PATHS]
        twins = [path for path in _PATHS if one_path_unseen and stages[path] == "drifts"]
        causes.append(_cause(found, stage, in_order([stage, *twins]), checks))
    faults = [check for check in found.checks if check.unsettled and check.judgement == "fault"]
    for check in sorted(faults, key=lambda check: len(check.stages)):
        # A span that holds a narrower cause may show nothing but that cause, so it stays a doubt.
        rivals = [cause for cause in causes if not all(_apart(other, check) for other in cause.checks or [check])]
        if check.stage and not any(set(cause.stages) & set(check.stages) for cause in rivals) and check.span[1:]:
            within = [other for other in found.checks if other.stage and set(other.stages) <= set(check.stages)]
            causes.append(_cause(found, check.stage, check.stages, [one for one in within if not _apart(one, check)]))
    return sorted(causes, key=lambda cause: (-cause.cost if found.flips else 0, STAGES.index(cause.stage)))


def _apart(narrow: Finding, wide: Finding) -> bool:
    return (narrow.files, wide.files) == ("unusual", "plain")


def _cause(found: Measurements, stage: Stage, span: Span, checks: list[Finding]) -> Cause:
    checks = [check for check in checks if check.judgement != "noise"]
    checks.sort(key=lambda check: (not check.decisive, check.judgement != "fault"))
    fix = next((check.fix for check in checks if check.fix), _advice(found, span))
    if span == ("image",):  # Each of its checks is about another kind of file.
        fix = " ".join(dict.fromkeys(check.fix or _advice(found, span) for check in checks)) or fix
    return Cause(stage, span, checks, found.restored.get(stage), found.reproduced.get(stage, []), fix)


def _advice(found: Measurements, span: Span) -> str:
    """Advice for one stage of many would be a guess."""
    if found.against_engine:
        own = found.advice.get(span[0], "") * (not span[1:])
        return f"To learn which of the two is right, diagnose each against the checkpoint. {own}".strip()
    stages = dict.fromkeys("language" if stage in _PATHS and "language" in span else stage for stage in span)
    if len(stages) > MOST_ADVISED:
        return "Let the diagnosis see between these stages, through a plug-in or dumped tensors, and run it again."
    return " ".join(dict.fromkeys(found.advice.get(stage, TABLE[stage].advice) for stage in stages))
