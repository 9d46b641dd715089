"""The result of a diagnosis, as `--json` prints it and Python returns it."""

import json
from typing import Any

from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.report import bugs
from llava_trt.diagnosis.report.summary import advised, summary, swap_of, untried
from llava_trt.diagnosis.verdict import Cause, Judged

# Fields are only ever added.
FORMAT_VERSION = 1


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
        "next": [step.fields() for step in advised(found, judged)],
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
        "not_checked": [*found.not_checked, *untried(found)],
        "stages": judged.stages,
        "injection": saved["injection"],
        "accuracy": saved["accuracy"],
        "degenerate": found.degenerate,
        "flipped": saved["flips"],
    }


def _cause(found: Measurements, cause: Cause) -> dict[str, Any]:
    swap, bug = swap_of(found, cause), cause.bug
    return {
        "stage": cause.stage,
        "stages": list(cause.stages),
        "evidence": " ".join(cause.sentences) or (bugs.proof(found, bug) if bug else ""),
        "restores": cause.restores,
        "breaks": len(swap.broken) if swap and swap.agreeing else None,
        "fix": cause.fix,
        "trigger": cause.trigger and cause.trigger.model_dump(),
        "bug": bug.model_dump(include={"name", "description", "reproduces"}) if bug and not bug.rivals else None,
        "candidates": {bug.name: bug.description} | bug.rivals if bug and bug.rivals else {},
    }
