"""The result as a comment on a pull request."""

import re
from itertools import chain
from typing import Any

from llava_trt.diagnosis.asking.settings import SCRIPT_DATA_FILE, SCRIPT_FILE, SCRIPT_STEPS_FILE
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.report import bugs
from llava_trt.diagnosis.wording import count, percent, printable

SHOWN_FLIPS = 10
# GitHub takes 65,536 characters, and escaping can make a text several times longer.
SHOWN_LINES, LONGEST_LINE = 16, 600
CONTEXT = 40


def markdown(fields: dict[str, Any]) -> str:
    headline, *rest = fields["summary"]
    lines = [f"### {fields['verdict'].capitalize()}: {_text(headline)}", ""]
    lines += [f"{_text(fields['model'])} against transformers on {_text(fields['reference'])}.", ""]
    lines += [f"- {_text(line)}" for line in rest[:SHOWN_LINES]]
    if flips := sorted(fields["flipped"], key=lambda flip: (flip["near_tie"], -float(flip["margin"] or 0))):
        shown = flips[:SHOWN_FLIPS]
        title = f"{len(shown)} of " * (len(shown) < len(flips)) + count(len(flips), "changed answer")
        lines += ["", f"<details><summary>{title}, the most confident first</summary>", ""]
        lines += ["| prompt | both say | then transformers | the engine | kind |", "|---|---|---|---|---|"]
        lines += [f"| {' | '.join(map(_text, _cells(flip)))} |" for flip in shown]
        lines += ["", "</details>"]
    return "\n".join([*lines, "", "report.html has the rest, and what was not checked.", ""])


def bug_report(found: Measurements) -> str:
    """For the engine's makers."""
    assert found.search
    named, flips = found.search.bugs, sum(len(bug.flips) for bug in found.search.bugs)
    lines = [f"### Output differs from transformers' for {_text(found.reference)}", ""]
    if found.answered:
        lines += [f"With greedy decoding, {len(found.flips):,} of {count(found.rows, 'answer')} differ.", ""]
    for bug in named:
        lines += [f"- {_text(bugs.wrong(found, bug))}", f"  - Suggested fix: {_text(bug.fix)}"]
        for place in bug.tokens:
            ours, theirs = (_text(" ".join(chain(*side))) for side in list(zip(*place, strict=True))[:2])
            lines.append(f"  - transformers has the tokens {ours} where the engine has {theirs}")
    lines += ["", f"This accounts for {count(flips, 'changed answer')}."] if flips else []
    lines += ["", f"To see it with transformers alone, run `python {SCRIPT_FILE}` beside `{SCRIPT_STEPS_FILE}` and"]
    lines += [f"`{SCRIPT_DATA_FILE}`, which holds one request with its image.", "", f"- Engine: {_text(found.engine)}"]
    for side, facts in found.environment.items():
        lines.append(f"- {_text(side)}: {_text(', '.join(f'{name} {value}' for name, value in facts.items()))}")
    return "\n".join([*lines, ""])


def _cells(flip: dict[str, Any]) -> list[str]:
    parting, sides = flip["parting"], ("reference", "engine")
    same = parting["same_text"] if parting else 0

    def rest(side: str) -> str:
        said, odds = flip[side], parting and parting[side][side]
        text = said["error"] or said["text"][same:]
        more = text[:CONTEXT] + "…" * (len(text) > CONTEXT) or "(ends)"
        return more if odds is None else f"{more} ({percent(odds)})"

    shared = "…" * (same > CONTEXT) + flip["reference"]["text"][:same][-CONTEXT:]
    kind = "close call" if flip["near_tie"] else "confident" if parting else "other"
    return [str(flip["index"])[:CONTEXT], shared, *map(rest, sides), kind]


def _text(text: str) -> str:
    """It stays text: no markup, link or mention comes of it. A word joiner breaks what a backslash does not."""
    text = " ".join(printable(text[:LONGEST_LINE] + "…" * (len(text) > LONGEST_LINE)).split())
    text = re.sub(r"[\\`*_\[\]<>|~&$!#]|^[-+=]", r"\\\g<0>", text)
    return re.sub(r"[@#]|:(?=\S)|\bwww|\bGH(?=-\d)|^\d+(?=[.)] )", "\\g<0>\u2060", text, flags=re.IGNORECASE)
