"""The files for the engine's makers. What is the user's stays out of them, and goes in one file apart if needed."""

import re
from typing import Any

from llava_trt.diagnosis.explain.changes import Change, names
from llava_trt.diagnosis.explain.handout import exhibits, script
from llava_trt.diagnosis.explain.handout.examples import Examples, is_public, own_examples, users_examples
from llava_trt.diagnosis.explain.inquiry import Inquiry
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.explain.proof import Proof, without
from llava_trt.diagnosis.measurements import Bug
from llava_trt.diagnosis.options import BUG_REPORT_FILE, PRIVATE_DATA_FILE, SCRIPT_DATA_FILE, SCRIPT_FILE
from llava_trt.diagnosis.report.bug_report import bug_report
from llava_trt.storage import expanded
from llava_trt.wording import listed


def handout(inquiry: Inquiry, proof: Proof, bugs: list[Bug]) -> dict[str, str]:
    observer, found = inquiry.observer, inquiry.study.found
    own = own_examples(inquiry, proof)
    users = users_examples(inquiry, proof, own)
    hub_id, private = _hub_id(found.reference), names(tuple(users.showing))
    public_bugs = [_for_outsiders(observer, proof, bug, own) for bug in bugs]
    texts = script.code(proof.changes) | {
        SCRIPT_DATA_FILE: script.data(observer, own, hub_id, private=False),
        BUG_REPORT_FILE: bug_report(found, public_bugs, hub_id, observer.model_class, private),
    }
    if private:
        texts[PRIVATE_DATA_FILE] = script.data(observer, users, hub_id, private=True)
        found.note(
            f"Only your own requests showed {listed(private)}, so {SCRIPT_FILE} reads one from {PRIVATE_DATA_FILE}. "
            f"That file holds your words and pictures, and {BUG_REPORT_FILE} and {SCRIPT_DATA_FILE} do not."
        )
    return texts


def _hub_id(checkpoint: str) -> str | None:
    return checkpoint if re.fullmatch(r"\w[\w.-]*/[\w.-]+", checkpoint) and not expanded(checkpoint).exists() else None


def _for_outsiders(observer: Observer, proof: Proof, bug: Bug, own: Examples) -> Bug:
    def describe(change: Change) -> str:
        if is_public(change, own):
            return change.description()
        return f"has a bug of the kind {change.entry.name}, whose details may quote the reporter's text"

    shown: dict[str, Any] = {"tokens": [], "crops": []}
    if seen := next((seen for change, seen in own.showing.items() if change.entry.name == bug.name), None):
        shown = exhibits.side_by_side(observer, without(own.changes, bug.name), own.changes, seen)
    return bug.model_copy(update=exhibits.in_words(proof, bug.name, describe) | shown)
