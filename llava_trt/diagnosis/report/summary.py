"""A judged diagnosis in words."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import AGAINST_ITSELF, PLAIN_CONTROL, REFERENCE_CONTROL, Measurements, Swap
from llava_trt.diagnosis.report import bugs
from llava_trt.diagnosis.stages import TABLE
from llava_trt.diagnosis.verdict import Cause, Judged
from llava_trt.multiple_choice.comparison import SIGNIFICANCE
from llava_trt.wording import count, listed, number, place, sentence

SHOWN_DEVIANTS, SHOWN_CONDITIONS = 3, 8


class Account(NamedTuple):
    """A cause, or the reason why there is no verdict."""

    title: str
    parts: dict[str, str]
    """By label: what is wrong, what it costs, what to do, and any evidence."""
    cause: Cause | None


class Step(NamedTuple):
    text: str
    command: str | None = None
    files: tuple[str, ...] = ()
    """Those in the report's folder that the text names."""

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"files": list(self.files)}


class Findings(NamedTuple):
    """All that is said of a diagnosis, in order. Each view lays it out, and adds no judgement of its own."""

    headline: str
    opening: list[str]
    accounts: list[Account]
    closing: list[str]


_CLOSE_CALL = "transformers itself was nearly undecided"
_BY_VALUE = ("preprocess", "prompt", "vision", "projector", "encoder", "splice")


def _parts(found: Measurements, *texts: str) -> dict[str, str]:
    """Of two engines, either may be the one that is right."""
    labels = ("What differs" if found.against_engine else "What is wrong", "What it costs", "What to do", "Evidence")
    return {label: text for label, text in zip(labels, texts, strict=False) if text}


def fault(found: Measurements) -> str:
    return "difference" if found.against_engine else "fault"


def headline(found: Measurements, judged: Judged) -> str:
    flips, causes = len(found.flips), judged.causes
    if not found.reference:
        agreeing = count(sum(one.status == "agrees" for one in found.conditions), "condition")
        text = f"the engine agrees with itself under {agreeing}"
    elif found.logged:
        replies = count(found.logged.replies, "logged reply", "logged replies")
        text = f"transformers replayed {replies}, {found.logged.sampled or 'none'} of them sampled"
    elif not found.rows:
        text = "no answer was compared yet"
    elif not found.answered:
        text = "the engine shows no answers to compare"
    elif found.rows == 1:
        text = "the answer differs from transformers'" if flips else "the answer is the same as transformers'"
    elif flips:
        text = f"{flips:,} of {found.rows:,} answers differ{'s' * (flips == 1)} from transformers'"
    else:
        text = f"{'both' if found.rows == 2 else f'all {found.rows:,}'} answers are the same as transformers'"
    if causes and not flips:
        joint = " when" if found.logged else ", though"
        text = f"{count(len(causes), fault(found))} {'was' if len(causes) == 1 else 'were'} found{joint} {text}"
    if flips and judged.verdict == "noise":
        text += f", {'each ' * (flips > 1)}where {_CLOSE_CALL}"
    elif flips:
        explained, unexplained = len(judged.explained), len(judged.unexplained)
        ties, traced = flips - explained - unexplained, f"traced to a {'cause' if found.against_engine else 'fault'}"
        kinds = {f"{explained:,} {traced}": explained, count(ties, "close call"): ties}
        kinds[f"{unexplained:,} unexplained"] = unexplained
        if explained == flips:
            text += f", and {'each' if flips > 1 else 'it'} was {traced}"
        else:
            text += f": {listed(kind for kind, total in kinds.items() if total)}"
    opening = "interrupted: " * found.interrupted + "of what failed before, " * (found.earlier is not None)
    return sentence(opening + found.worded(text))


def rechecked(found: Measurements, judged: Judged) -> list[str]:
    outcomes = {"gone": "is gone", "still there": "is still there", "unclear": "may or may not be gone"}
    lines = [
        f"The {fault(found)} in {listed(cause.stages, len(TABLE), 'or')}{f' ({cause.bug})' * bool(cause.bug)} "
        f"{outcomes[judged.fate_of(cause)]}."
        for cause in found.earlier or ()
    ]
    passed = found.earlier is not None and judged.verdict in ("match", "noise")
    return lines + ["For a verdict on all of your data, diagnose again without --recheck."] * passed


def account(found: Measurements, cause: Cause, causes: Sequence[Cause] = ()) -> Account:
    bug = cause.bug
    wrong = bugs.wrong(found, bug) if bug else f"{_wrong(found, cause)} {found.reasons.get(cause.stage, '')}".strip()
    if cause.explored and len(cause.stages) == 1 and not found.reference:
        wrong = f"The fault is in {TABLE[cause.stage].name}."
    wrong = " ".join([wrong, *(one.trigger.description for one in cause.conditions if one.trigger)])
    wrong += " You accept it with --ignore." * cause.is_in(found.search.accepted if found.search else None)
    evidence = " ".join([*cause.sentences, bugs.proof(found, bug) if bug else ""]).strip()
    parts = _parts(
        found, wrong, cost(found, cause) + _overlap(found, cause, causes), _advice(found, cause)[0], evidence
    )
    return Account(f"{fault(found).capitalize()}: {listed(cause.stages, len(TABLE), 'or')}", parts, cause)


def _overlap(found: Measurements, cause: Cause, causes: Sequence[Cause]) -> str:
    elsewhere = {index for other in causes if other is not cause for index in other.answers}
    shared = len(cause.answers & elsewhere)
    also = f"{count(shared, 'answer')} here {'is' if shared == 1 else 'are'} also counted under another {fault(found)}"
    return f" The counts overlap: {also}." * bool(shared)


def _advice(found: Measurements, cause: Cause) -> tuple[str, list[Step]]:
    """A last sentence that gives a command becomes a step. Only a known reason has one, so outside text cannot."""
    words, start, rest = cause.fix.partition(": llava-trt ")
    if not (start and cause.stage in found.reasons):
        return cause.fix, []
    before, stop, last = words.rpartition(". ")
    return before + stop.strip(), [Step(f"{last}.", f"llava-trt {rest}")]


def advised(found: Measurements, judged: Judged) -> list[Step]:
    """The steps that need no report folder."""
    return [step for cause in judged.causes for step in _advice(found, cause)[1]]


def explored(found: Measurements) -> str:
    if not found.explored:
        return ""
    ours = [one for one in found.conditions if one.family != "your data"]
    totals = Counter[str](one.status for one in ours)
    untested = totals.pop("not tried", 0)
    verbs = {"agrees": "agreed", "differs": "differed", "refused": "refused"}
    tally = listed(f"{totals[status]} {verb}" for status, verb in verbs.items() if status in totals)
    text = f"{count(found.explored, 'request')} of our own explored {count(totals.total(), 'condition')}"
    text += f": {tally}." if tally else "."
    if found.reference and (alone := sum(one.detail == AGAINST_ITSELF for one in ours)):
        text += f" Of those that agreed, {alone} {'was' if alone == 1 else 'were'} held only against the engine itself."
    if untested:
        text += f" {count(untested, 'other condition')} could not be checked."
    if refused := [one for one in found.conditions if one.status == "refused"]:
        text += f" The engine refused or failed on {listed((one.name for one in refused), 6)}."
    return text


def untried(found: Measurements) -> list[str]:
    """The conditions that were not tried, as a gap for each reason. The report's table names them all."""
    by_reason = defaultdict(list)
    for one in found.conditions:
        if one.status == "not tried":
            by_reason[one.detail].append(one.name)
    return [
        f"{listed(names, SHOWN_CONDITIONS)}, {'each ' * (len(names) > 1)}because {why}"
        for why, names in by_reason.items()
    ]


def _wrong(found: Measurements, cause: Cause) -> str:
    where = listed((TABLE[stage].name for stage in cause.stages), len(TABLE), "or")
    if found.against_engine:
        return f"The engine differs from the reference in {where}." + " They show too little to tell which." * bool(
            cause.stages[1:]
        )
    if not cause.stages[1:]:
        return TABLE[cause.stage].fault
    return f"The fault is in {where}. The engine shows too little to tell which."


def doubtful(found: Measurements, judged: Judged) -> Account:
    """For a result that is neither a pass nor a fault."""
    doubt = judged.doubts[0] if judged.doubts else "Answers differ, though every stage that was checked agrees."
    changed = f"{count(len(found.flips), 'answer')} changed here." if found.flips else "No answer changed here."
    costs = changed if found.answered and found.rows else "That is unknown."
    fix = f"{remedy(found, judged)[0]} Then diagnose again."
    parts = _parts(found, f"This run could not tell. {doubt}", costs, fix)
    return Account(f"Neither a pass nor a {fault(found)}", parts, None)


def remedy(found: Measurements, judged: Judged) -> tuple[str, dict[str, Any]]:
    """What would settle an inconclusive result: in words, and as keywords for the next diagnosis."""
    unsettled = {check.name for check in found.checks if check.unsettled}
    if unsettled & {REFERENCE_CONTROL, PLAIN_CONTROL}:
        return "Do not rely on this run, since the reference is unsteady. Record its traces again, on a CPU.", {}
    if found.against_engine and not (found.unmeasured or judged.doubts[len(unsettled) :]):
        return "Use more prompts, or give the checkpoint as the reference.", {}
    if unsettled or not judged.doubts:
        by_stage = found.followed and not found.against_engine
        more = {"limit": None, "controls": max(32, 2 * len(found.followed))} if by_stage else {}
        return "Use more prompts" + ", and check more of them stage by stage with --controls" * bool(more) + ".", more
    if not (found.reference or found.interrupted or found.lapsed):
        return "Name the checkpoint with --reference.", {"reference": "CHECKPOINT"}
    if not found.unmeasured:
        return "Send more requests of our own, with a higher --explore.", {"explore": max(2000, 2 * found.explored)}
    if found.interrupted:
        kept = "What transformers has answered is kept. " * bool(found.reference and not found.against_engine)
        return f"{kept}Allow time for the rest.", {}
    if found.lapsed:
        return "See the engine's log for why requests failed. If a server is only slow, raise --timeout.", {}
    if any("--dtype" in gap for gap in found.unmeasured):
        return "Find out which dtype the engine computes in, and give it with --dtype.", {"dtype": "DTYPE"}
    return "A pass needs what was not measured, so remove the obstacle that is named here.", {}


def agreement(found: Measurements, judged: Judged) -> str:
    """A hidden value is left out, even if its stage agrees by what follows it. It is listed as not checked."""
    paths_agree = judged.stages["prefill"] != "drifts" and judged.stages["decode"] != "drifts"
    agreeing = [
        facts.agrees
        for stage, facts in TABLE.items()
        if facts.agrees
        and judged.stages[stage] == "agrees"
        and (stage != "language" or paths_agree)
        and (stage not in _BY_VALUE or facts.links[-1].output in found.shown)
    ]
    opening = f"Apart from the {fault(found)}{'s' * (len(judged.causes) > 1)}, nothing" if judged.causes else "Nothing"
    apart = " Each was judged on the reference's input, so that what differs elsewhere does not count against it."
    if not agreeing:
        return ""
    return f"{opening} beyond rounding was found in the following: {listed(agreeing)}.{apart * bool(judged.causes)}"


def gaps(fields: Mapping[str, Any]) -> list[str]:
    unseen = [TABLE[stage].name for stage, status in fields["stages"].items() if status == "not checked"]
    stages = [f"these stages, each by itself: {listed(unseen, len(unseen))}"] if unseen and fields["reference"] else []
    # A name from code keeps its case.
    return [f"{gap}." if "_" in gap.partition(" ")[0] else sentence(gap) for gap in [*stages, *fields["not_checked"]]]


def all_clear(found: Measurements, judged: Judged) -> str:
    if judged.causes and judged.verdict in ("match", "noise"):
        return "No fault was found beside what you accept."
    if found.earlier is not None or ((budget := gate(found)) and not budget.passed):
        return ""
    if not found.reference:
        return "No fault was found, but one that is the same in every request would not show." * (
            judged.verdict == "match"
        )
    tipped = " Rounding alone can tip such an answer." * (judged.verdict == "noise")
    return f"No {fault(found)} was found, so there is nothing to fix.{tipped}" * (judged.verdict in ("match", "noise"))


def worth(found: Measurements, judged: Judged) -> str:
    if judged.verdict not in ("match", "noise") or not (evidence := found.evidence) or evidence.sensitivity is None:
        return ""
    basis = f"This rests on {count(evidence.tokens, 'token')} from {count(evidence.requests, 'request')}"
    basis += "." if evidence.has_odds else ", and on their text alone, as the engine gives no log-probabilities."
    least = f"A {fault(found)} that moves the odds by a mean KL of about {number(evidence.sensitivity)}"
    return f"{basis} {least} would have shown, and a smaller one may not have. A KL of 0 means the same odds."


def cost(found: Measurements, cause: Cause) -> str:
    if found.logged:
        return "A log cannot show which answers it changed. Diagnose the engine itself on these requests to count them."
    if cause.explored and cause.reproduced:
        return f"It changes {count(len(cause.reproduced), 'answer')}."
    if cause.explored and found.rows and not found.own_data:
        return "Your data never triggers it, as it was asked here. Any request like that one can go wrong."
    if cause.explored or found.own_data:
        return "That depends on your data, as only requests of our own were sent. Give yours with --data to find out."
    if not found.flips:
        return (
            "It changed no answer here, and may on other data." if found.answered and found.rows else "That is unknown."
        )
    sentences, swap, made = [], swap_of(found, cause), len(cause.reproduced)
    if cause.restores is not None:
        tried = swap.flips if swap else sum(flip.index in found.followed for flip in found.flips)
        opening = TABLE[cause.stage].swap if len(cause.stages) == 1 else "With transformers' stages in their place"
        if found.search and not (cause.swapped or found.against_engine):
            opening = f"With this bug {'alone ' * (len(found.search.bugs) > 1)}mended"
            tried = len({index for bug in found.search.bugs for index in bug.flips})
        some = "all" if cause.restores == tried > 1 else f"{cause.restores or 'none'} of the"
        answers = "the changed answer" if cause.restores == tried == 1 else f"{some} {count(tried, 'changed answer')}"
        answers = "both changed answers" if cause.restores == tried == 2 else answers
        text = f"{found.worded(opening)}, {answers}{' that we tried' * (tried < len(found.flips))}"
        text += f" come{'s' * (cause.restores <= 1)} back"
        if swap and swap.broken:
            text += (
                f", but {len(swap.broken):,} of {swap.agreeing:,} that agreed now differ{'s' * (len(swap.broken) == 1)}"
            )
        sentences += [sentence(text), swap.caveat if swap else ""]
    mended = sentences and not (swap and swap.caveat)
    if mended and (stuck := sum(index in found.followed or not cause.swapped for index in cause.reproduced)):
        sentences.append(f"It has a part in {count(stuck, 'more answer')}, for which mending it alone is not enough.")
        made -= stuck
    if made:
        answers = count(made, "more answer" if sentences else "answer")
        given = "the same bug" if cause.bug and not found.against_engine else "the engine's values here"
        same = "it" if made == 1 else "them"
        sentences.append(f"It accounts for {answers}: given {given}, {found.rival} changes {same} in the same way.")
    return " ".join(filter(None, sentences)) or "Its share of the changed answers was not measured."


def swap_of(found: Measurements, cause: Cause) -> Swap | None:
    return found.swaps.get(cause.stage) if cause.swapped else None


def remainder(found: Measurements, judged: Judged) -> str:
    """What is left once every cause is removed."""
    sentences, left = list(filter(None, [bugs.unnamed(found)])), judged.unexplained
    if found.flips and len(judged.causes) > 1 and "all" in found.restored:
        back = len(found.restored["all"])
        sentences.append(f"With every fault removed at once, {count(back, 'answer')} come{'s' * (back == 1)} back.")
    if left:
        which = f" ({'prompt' if len(left) == 1 else 'prompts'} {listed([flip.index for flip in left], 5)})"
        sentences.append(
            f"No {fault(found)} was shown to explain {count(len(left), 'answer')}{which * (found.rows > 1)}."
        )
    untried = sum(flip.index not in found.followed and not flip.engine.error for flip in left)
    if untried and not found.against_engine:
        sentences.append(f"Of those, {untried:,} {'was' if untried == 1 else 'were'} not checked stage by stage.")
    if judged.verdict != "noise" and len(found.flips) > len(judged.explained) + len(left):
        sentences.append(
            f"A close call is an answer on which {found.worded(_CLOSE_CALL)}, so that rounding can tip it."
        )
    return " ".join(sentences)


def quality(found: Measurements) -> str:
    """Different and worse are separate findings."""
    accuracy = found.accuracy
    if accuracy is None or not found.flips or not (accuracy["engine"] or accuracy["reference"]):
        return ""
    lost, gained, p_value = accuracy["right_to_wrong"], accuracy["wrong_to_right"], accuracy["p_value"]
    # The cards show prompts, and the score counts questions.
    whole = " A question counts as right only if it is right in every order of its options." * _rotated(found)
    if not (lost or gained):
        return f"The score is {accuracy['engine']:.1f}% on both sides, which get the same questions right.{whole}"
    finding = "Different, but not shown to be worse"
    if p_value < SIGNIFICANCE:
        finding = "Different, and worse" if lost > gained else "Different, and it scores higher"
    return (
        f"{finding}: the engine gets {accuracy['engine']:.1f}% of the questions right, and {found.rival} "
        f"{accuracy['reference']:.1f}%. It loses {count(lost, 'question')} and gains {gained:,} "
        f"(p = {p_value:.2g}).{whole}"
    )


def _rotated(found: Measurements) -> bool:
    return 0 < found.questions < found.rows


def deviants(found: Measurements) -> list[str]:
    if not found.logged:
        return []
    worst = [f"{place(one.index).capitalize()}: {one.evidence}" for one in found.logged.worst[:SHOWN_DEVIANTS]]
    return [" ".join(["These deviate most.", *worst])] * bool(worst) + found.logged.in_common


def degeneracy(found: Measurements) -> str:
    if not found.degenerate:
        return ""
    if not found.reference:
        return f"The engine's text loops or holds broken characters with {listed(found.degenerate, 3)}."
    where = f", for {count(len(found.degenerate), 'prompt')} ({listed(found.degenerate, 3)})" * (found.rows > 1)
    return f"The engine's text loops or holds broken characters where {found.rivals} does not{where}."


def asked(found: Measurements) -> str:
    rotated = f" ({count(found.questions, 'question')}, each with its options rotated)"
    return count(found.rows, "prompt") + rotated * _rotated(found)


def findings(found: Measurements, judged: Judged) -> Findings:
    budget, doubts = gate(found), judged.doubts
    accounts = [account(found, cause, judged.causes) for cause in judged.causes]
    if judged.verdict == "inconclusive":
        accounts, doubts = [doubtful(found, judged), *accounts], doubts[1:]
    opening = [*rechecked(found, judged), budget.account if budget else "", all_clear(found, judged)]
    opening.append(worth(found, judged))
    closing = [quality(found), *deviants(found), agreement(found, judged), explored(found), remainder(found, judged)]
    closing += [f"Both sides were given {asked(found)}." * _rotated(found), *doubts]
    closing += [degeneracy(found), *found.notes, found.reference_settings]
    return Findings(headline(found, judged), list(filter(None, opening)), accounts, list(filter(None, closing)))


def summary(found: Measurements, judged: Judged) -> list[str]:
    said = findings(found, judged)
    lines = [said.headline, *said.opening]
    for at, one in enumerate(said.accounts, 1):
        which = f" ({at} of {len(said.accounts)})" * (len(said.accounts) > 1)
        lines += [f"{label}{which}: {text}" for label, text in one.parts.items()]
    return lines + said.closing
