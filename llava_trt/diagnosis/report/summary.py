"""A judged diagnosis in words, and as the fields of `diagnose --json`."""

import json
from typing import Any

from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.stages import TABLE
from llava_trt.diagnosis.verdict import Cause, Judged
from llava_trt.diagnosis.wording import count, listed, sentence
from llava_trt.multiple_choice.comparison import SIGNIFICANCE

# Fields are only ever added.
FORMAT_VERSION = 1


def headline(found: Measurements, judged: Judged) -> str:
    flips, causes = len(found.flips), judged.causes
    if not found.answered:
        text = "the engine shows no answers to compare"
    elif found.rows == 1:
        text = "the answer differs" if flips else "the answers are the same"
    elif flips:
        text = f"{flips:,} of {found.rows:,} answers differ{'s' * (flips == 1)}"
    else:
        text = f"all {found.rows:,} answers are the same"
    if causes and not flips:
        text += f", but {count(len(causes), 'fault')} {'was' if len(causes) == 1 else 'were'} found"
    if flips and judged.verdict == "noise":
        text += ", at a near-tie" if flips == 1 else ", all at near-ties"
    elif flips:
        explained, unexplained = len(judged.explained), len(judged.unexplained)
        ties = count(flips - explained - unexplained, "near-tie")
        text += f": {explained:,} traced to a cause, {ties} and {unexplained:,} unexplained"
    if found.floor_flips:
        changed, asked = found.floor_flips
        among = f" of the {count(asked, 'closest call')}" if asked else ""
        text += f". At this precision transformers itself changes {changed or 'none'}{among}"
    return sentence(text)


def agreement(judged: Judged) -> str:
    paths_agree = judged.stages["prefill"] != "drifts" and judged.stages["decode"] != "drifts"
    agreeing = [
        facts.agrees
        for stage, facts in TABLE.items()
        if facts.agrees and judged.stages[stage] == "agrees" and (stage != "language" or paths_agree)
    ]
    return sentence(f"within noise: {listed(agreeing)}") if agreeing else ""


def title(cause: Cause) -> str:
    return listed(cause.stages, len(TABLE), "or")


def doubt_about(cause: Cause) -> str:
    return f"What the engine shows cannot tell these apart; {cause.stage} is the likeliest." * (len(cause.stages) > 1)


def cost(found: Measurements, cause: Cause) -> str:
    if not found.flips:
        return "It changed no answer here, and may on other data." * found.answered
    sentences, swap, made = [], found.swaps.get(cause.stage), len(cause.reproduced)
    if cause.restores is not None:
        tried = swap.flips if swap else sum(flip.index in found.followed for flip in found.flips)
        opening = TABLE[cause.stage].swap if len(cause.stages) == 1 else "With transformers' stages in their place"
        text = f"{opening}, {cause.restores:,} of the {count(tried, 'answer')}"
        text += f"{' that were tried' * (tried < len(found.flips))} come{'s' * (cause.restores == 1)} back"
        if swap and swap.broken:
            text += (
                f", but {len(swap.broken):,} of {swap.agreeing:,} that agreed now differ{'s' * (len(swap.broken) == 1)}"
            )
        sentences += [sentence(text), swap.caveat if swap else ""]
    if made:
        answers = count(made, "more answer" if sentences else "answer")
        sentences.append(f"Given the engine's values here, transformers changes {answers} just as the engine does.")
    return " ".join(filter(None, sentences)) or "What it costs was not measured."


def remainder(found: Measurements, judged: Judged) -> str:
    """What is left once every cause is removed."""
    sentences, left = [], judged.unexplained
    if found.flips and len(judged.causes) > 1 and "all" in found.restored:
        sentences.append(f"With every cause removed at once, {count(len(found.restored['all']), 'answer')} come back.")
    if left:
        rows = f" ({'row' if len(left) == 1 else 'rows'} {listed([flip.index for flip in left], 5)})" * (found.rows > 1)
        why = "was not traced to a cause, and is no" if len(left) == 1 else "were not traced to a cause, and none is a"
        sentences.append(f"{count(len(left), 'changed answer')}{rows} {why} near-tie.")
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
        f"{finding}: accuracy is {accuracy['engine']:.1f}% against the reference's {accuracy['reference']:.1f}% "
        f"({count(lost, 'question')} lost, {gained:,} gained, p = {p_value:.2g})."
    )


def degeneracy(found: Measurements) -> str:
    if not found.degenerate:
        return ""
    rows = f" in {count(len(found.degenerate), 'row')} ({listed(found.degenerate, 3)})" if found.rows > 1 else ""
    return f"The engine's text is degenerate{rows}: it loops, or holds broken characters."


def summary(found: Measurements, judged: Judged) -> list[str]:
    causes = [
        " ".join(filter(None, [f"{title(cause)}:", cause.evidence, doubt_about(cause), cost(found, cause)]))
        for cause in judged.causes
    ]
    lines = [headline(found, judged), *causes, agreement(judged), remainder(found, judged), *judged.doubts]
    lines += [quality(found), degeneracy(found), *found.notes]
    return [line for line in lines if line]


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
        "reference": found.reference,
        "rows": found.rows,
        "flips": len(found.flips),
        "near_ties": len(judged.near_ties),
        "unexplained": len(judged.unexplained),
        "causes": [_cause(found, cause) for cause in judged.causes],
        "not_checked": found.not_checked,
        "stages": judged.stages,
        "injection": saved["injection"],
        "accuracy": saved["accuracy"],
        "degenerate": found.degenerate,
        "flipped": saved["flips"],
    }


def _cause(found: Measurements, cause: Cause) -> dict[str, Any]:
    swap = found.swaps.get(cause.stage)
    return {
        "stage": cause.stage,
        "stages": list(cause.stages),
        "evidence": cause.evidence,
        "restores": cause.restores,
        "breaks": len(swap.broken) if swap and swap.agreeing else None,
        "fix": cause.fix,
    }
