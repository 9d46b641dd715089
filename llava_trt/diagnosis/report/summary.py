"""A judged diagnosis in words, and as the fields of `diagnose --json`."""

import json
from collections import Counter
from typing import Any, NamedTuple

from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import PLAIN_CONTROL, REFERENCE_CONTROL, Measurements, Swap
from llava_trt.diagnosis.report import bugs
from llava_trt.diagnosis.stages import TABLE
from llava_trt.diagnosis.verdict import Cause, Judged
from llava_trt.multiple_choice.comparison import SIGNIFICANCE
from llava_trt.wording import count, listed, number, place, sentence

# Fields are only ever added.
FORMAT_VERSION = 1
SHOWN_DEVIANTS = 3


class Account(NamedTuple):
    """What a report leads with."""

    wrong: str
    cost: str
    fix: str


_CLOSE_CALL = "transformers itself was nearly undecided"


def labels(found: Measurements) -> Account:
    """Of two engines, either may be the one that is right."""
    return Account("What differs" if found.against_engine else "What is wrong", "What it costs", "What to do")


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
        text = f"all {found.rows:,} answers are the same as transformers'"
    if causes and not flips:
        text += f", but {count(len(causes), fault(found))} {'was' if len(causes) == 1 else 'were'} found"
    if flips and judged.verdict == "noise":
        text += f", {'each ' * (flips > 1)}where {_CLOSE_CALL}"
    elif flips:
        explained, unexplained = len(judged.explained), len(judged.unexplained)
        ties = count(flips - explained - unexplained, "close call")
        cause = "cause" if found.against_engine else "fault"
        text += f": {explained:,} traced to a {cause}, {ties} and {unexplained:,} unexplained"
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


def account(found: Measurements, cause: Cause) -> Account:
    wrong = (
        bugs.wrong(found, cause.bug) if cause.bug else f"{_wrong(found, cause)} {found.reasons.get(cause.stage, '')}"
    )
    if cause.explored and len(cause.stages) == 1 and not found.reference:
        wrong = f"The fault is in {TABLE[cause.stage].name}."
    accepted = " You accept it with --ignore." * cause.is_in(found.search.accepted if found.search else None)
    return Account(f"{wrong.strip()} {_trigger(cause)}".strip() + accepted, cost(found, cause), cause.fix)


def _trigger(cause: Cause) -> str:
    sentences = []
    for trigger in filter(None, (one.trigger for one in cause.conditions)):
        script = f", and {trigger.script} tests for it" * bool(trigger.script)
        sentences.append(trigger.description + f" The request is {trigger.request}{script}." * bool(trigger.request))
    return " ".join(sentences)


def explored(found: Measurements) -> str:
    if not found.explored:
        return ""
    totals = Counter[str](one.status for one in found.conditions if one.family != "your data")
    verbs = {"agrees": "agreed", "differs": "differed", "refused": "refused", "not tried": "not tried"}
    tally = listed(f"{totals[status]} {verb}" for status, verb in verbs.items() if status in totals)
    text = f"{count(found.explored, 'request')} of our own explored {count(totals.total(), 'condition')}: {tally}."
    if refused := [one for one in found.conditions if one.status == "refused"]:
        text += f" The engine refused or failed on {listed((one.name for one in refused), 6)}."
    return text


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
    unsettled = {check.name for check in found.checks if check.unsettled}
    if unsettled & {REFERENCE_CONTROL, PLAIN_CONTROL}:
        fix = "Do not rely on this run, since the reference is unsteady. Record its traces again, on a CPU."
    elif found.against_engine and not (found.unmeasured or judged.doubts[len(unsettled) :]):
        fix = "Diagnose again on more prompts, or against the checkpoint, and read report.html for the details."
    elif unsettled or not judged.doubts:
        fix = "Diagnose again on more prompts and with a higher --controls, and read report.html for the details."
    elif not (found.reference or found.interrupted or found.lapsed):
        fix = "Name the checkpoint with --reference, and diagnose again."
    elif not found.unmeasured:
        fix = "Diagnose again with a higher --explore, and read the table of conditions in report.html."
    elif found.interrupted:
        fix = "Diagnose again." + " What transformers has answered is kept." * bool(
            found.reference and not found.against_engine
        )
    elif found.lapsed:
        fix = "See the engine's log for why requests failed. If a server is only slow, raise --timeout."
    else:
        fix = "Supply what could not be measured, and diagnose again."
    changed = f"{count(len(found.flips), 'answer')} changed here." if found.flips else "No answer changed here."
    return Account(
        f"That is not certain. {doubt}", changed if found.answered and found.rows else "That is unknown.", fix
    )


def agreement(found: Measurements, judged: Judged) -> str:
    paths_agree = judged.stages["prefill"] != "drifts" and judged.stages["decode"] != "drifts"
    agreeing = [
        facts.agrees
        for stage, facts in TABLE.items()
        if facts.agrees and judged.stages[stage] == "agrees" and (stage != "language" or paths_agree)
    ]
    return f"These agree with {found.rival}, up to rounding: {listed(agreeing)}." if agreeing else ""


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
    least = f"a mean KL of about {number(evidence.sensitivity)}"
    return f"{basis} A {fault(found)} that moves the odds by {least} would have shown, and a smaller one may not have."


def title(cause: Cause) -> str:
    return listed(cause.stages, len(TABLE), "or")


def cost(found: Measurements, cause: Cause) -> str:
    if found.logged:
        return "A log cannot show which answers it changed. Diagnose the engine itself on these requests to count them."
    if cause.explored and cause.reproduced:
        return f"It changes {count(len(cause.reproduced), 'answer')}."
    if cause.explored and found.rows and not found.own_data:
        return "Your data never triggers it, as it was asked here. Any request like that one can go wrong."
    if cause.explored or found.own_data:
        return "That depends on your data. Give it with --data to count the answers."
    if not found.flips:
        return (
            "It changed no answer here, and may on other data." if found.answered and found.rows else "That is unknown."
        )
    sentences, swap, made = [], _swap(found, cause), len(cause.reproduced)
    if cause.restores is not None:
        tried = swap.flips if swap else sum(flip.index in found.followed for flip in found.flips)
        opening = TABLE[cause.stage].swap if len(cause.stages) == 1 else "With transformers' stages in their place"
        if found.search and not (cause.swapped or found.against_engine):
            opening, tried = "With this bug alone mended", len({i for bug in found.search.bugs for i in bug.flips})
        some = "all" if cause.restores == tried > 1 else f"{cause.restores or 'none'} of the"
        answers = "the changed answer" if cause.restores == tried == 1 else f"{some} {count(tried, 'changed answer')}"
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


def _swap(found: Measurements, cause: Cause) -> Swap | None:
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
    if accuracy is None or not found.flips:
        return ""
    lost, gained, p_value = accuracy["right_to_wrong"], accuracy["wrong_to_right"], accuracy["p_value"]
    finding = "Different, but not shown to be worse"
    if p_value < SIGNIFICANCE:
        finding = "Different, and worse" if lost > gained else "Different, and it scores higher"
    return (
        f"{finding}: the engine gets {accuracy['engine']:.1f}% of the questions right, and {found.rival} "
        f"{accuracy['reference']:.1f}% ({lost:,} lost, {gained:,} gained, p = {p_value:.2g})."
    )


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
    return count(found.rows, "prompt") + rotated * (0 < found.questions < found.rows)


def summary(found: Measurements, judged: Judged) -> list[str]:
    """What is wrong, what it costs and what to do come first, and the evidence after them."""
    budget, doubts = gate(found), judged.doubts
    accounts = [account(found, cause) for cause in judged.causes]
    if judged.verdict == "inconclusive":
        accounts, doubts = [doubtful(found, judged), *accounts], doubts[1:]
    lines = [headline(found, judged), *rechecked(found, judged), budget.account if budget else ""]
    lines += [all_clear(found, judged), worth(found, judged)]
    for at, one in enumerate(accounts, 1):
        which = f" ({at} of {len(accounts)})" * (len(accounts) > 1)
        lines += [f"{label}{which}: {text}" for label, text in zip(labels(found), one, strict=True)]
    lines.append(quality(found))
    lines += [f"Evidence ({title(cause)}): {cause.evidence}" for cause in judged.causes]
    lines += [*deviants(found), agreement(found, judged), explored(found), remainder(found, judged)]
    lines += [f"Both sides were given {asked(found)}." * (0 < found.questions < found.rows), *doubts]
    return [line for line in [*lines, degeneracy(found), *found.notes, found.reference_settings] if line]


def result(found: Measurements, judged: Judged) -> dict[str, Any]:
    saved = json.loads(found.model_dump_json(include={"flips", "injection", "accuracy"}))
    ties = {flip.index for flip in judged.near_ties}
    for flip in saved["flips"]:
        flip["near_tie"] = flip["index"] in ties
        flip["restored_by"] = [cause.stage for cause in judged.causes if flip["index"] in (cause.restored or ())]
        flip["reproduced_by"] = [cause.stage for cause in judged.causes if flip["index"] in cause.reproduced]
    return {
        "format_version": FORMAT_VERSION,
        "verdict": judged.verdict,
        "summary": summary(found, judged),
        "model": found.model,
        "engine": found.engine,
        "reference": found.reference or None,
        "reference_kind": found.reference_kind if found.reference else None,
        "rows": found.rows,
        "flips": len(found.flips),
        "near_ties": len(judged.near_ties),
        "unexplained": len(judged.unexplained),
        "causes": [_cause(found, cause) for cause in judged.causes],
        "search": found.search and found.search.model_dump(exclude={"bugs"}),
        "gate": (budget := gate(found)) and budget.fields(),
        "evidence": found.evidence and found.evidence.model_dump(exclude={"has_odds"}),
        "recheck": found.earlier
        and [one.model_dump(mode="json") | {"now": judged.fate_of(one)} for one in found.earlier],
        "logged": found.logged and found.logged.model_dump(),
        "conditions": {one.name: one.status for one in found.conditions},
        "not_checked": found.not_checked,
        "stages": judged.stages,
        "injection": saved["injection"],
        "accuracy": saved["accuracy"],
        "degenerate": found.degenerate,
        "flipped": saved["flips"],
    }


def _cause(found: Measurements, cause: Cause) -> dict[str, Any]:
    swap, bug = _swap(found, cause), cause.bug
    return {
        "stage": cause.stage,
        "stages": list(cause.stages),
        "evidence": cause.evidence,
        "restores": cause.restores,
        "breaks": len(swap.broken) if swap and swap.agreeing else None,
        "fix": cause.fix,
        "trigger": cause.trigger and cause.trigger.model_dump(),
        "bug": bug.model_dump(include={"name", "description", "reproduces"}) if bug and not bug.rivals else None,
        "candidates": {bug.name: bug.description} | bug.rivals if bug and bug.rivals else {},
    }
