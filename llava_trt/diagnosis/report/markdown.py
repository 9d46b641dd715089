"""The result as a comment on a pull request."""

import re
from functools import partial
from typing import Any

from llava_trt.wording import count, listed, percent, printable

SHOWN_FLIPS = 10
# GitHub takes 65,536 characters.
MOST_CHARACTERS = 65_000
CONTEXT = 40


def markdown(fields: dict[str, Any]) -> str:
    """No line is left out. If the whole is too long, as a server's huge error can make it, the longest are cut."""
    longest = MOST_CHARACTERS
    while len(page := _page(fields, longest)) > MOST_CHARACTERS and longest > 4 * CONTEXT:
        longest //= 2
    return page


def _page(fields: dict[str, Any], longest: int) -> str:
    text = partial(as_text, longest=longest)
    headline, *rest = fields["summary"]
    lines = [f"### {fields['verdict'].capitalize()}: {text(headline)}", ""]
    rival = f"{text(fields['reference'])} ({text(fields['reference_kind'])})" if fields["reference"] else "itself"
    lines += [f"{text(fields['model'])} against {rival}.", ""]
    lines += [f"- {text(line)}" for line in rest]
    unseen = [stage for stage, status in fields["stages"].items() if status == "not checked"]
    stages = [f"the stage{'s' * (len(unseen) > 1)} {listed(unseen, len(unseen))}"] if unseen else []
    if gaps := [*stages, *fields["not_checked"]]:
        lines += ["", "Not checked:", "", *(f"- {text(gap)}" for gap in gaps)]
    if flips := sorted(fields["flipped"], key=lambda flip: (flip["near_tie"], -float(flip["margin"] or 0))):
        shown = flips[:SHOWN_FLIPS]
        title = f"{len(shown)} of " * (len(shown) < len(flips)) + count(len(flips), "changed answer")
        lines += ["", f"<details><summary>{title}, the most confident first</summary>", ""]
        lines += ["| prompt | both say | then the reference | the engine | kind |", "|---|---|---|---|---|"]
        lines += [f"| {' | '.join(map(text, _cells(flip)))} |" for flip in shown]
        lines += ["", "</details>"]
    return "\n".join([*lines, "", "report.html has the rest.", ""])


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


def as_text(text: str, longest: int = MOST_CHARACTERS) -> str:
    """It stays text: no markup, link or mention comes of it. A word joiner breaks what a backslash does not."""
    text = " ".join(printable(text[:longest] + "…" * (len(text) > longest)).split())
    text = re.sub(r"[\\`*_\[\]<>|~&$!#]|^[-+=]", r"\\\g<0>", text)
    return re.sub(r"[@#]|:(?=\S)|\bwww|\bGH(?=-\d)|^\d+(?=[.)] )", "\\g<0>\u2060", text, flags=re.IGNORECASE)
