"""The result as a comment on a pull request."""

import re
from functools import partial
from typing import Any

from llava_trt.diagnosis.report import literals
from llava_trt.diagnosis.report.summary import gaps
from llava_trt.wording import count, number, percent, printable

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
    rival = text(fields["reference_kind"]) if fields["reference"] else "itself"
    if fields["reference"] and fields["reference"] != fields["model"]:
        rival += f", on {text(fields['reference'])}"
    lines += [f"{text(fields['model'])} ({text(fields['engine'])}) against {rival}.", ""]
    lines += [f"- {text(line)}" for line in rest]
    lines += ["", "#### Next"] * bool(fields["next"])
    for step in fields["next"]:
        words = text(step["text"])
        for name in step["files"]:
            words = words.replace(as_code(name), f"[{as_code(name)}]({name})")
        lines += ["", words]
        if command := printable(step["command"] or "")[:longest]:
            lines += ["", f"{_fence(command, 3)}sh", command, _fence(command, 3)]
    if unchecked := gaps(fields):
        lines += ["", "#### Not checked", "", *(f"- {text(gap)}" for gap in unchecked)]
    if flips := sorted(fields["flipped"], key=lambda flip: (flip["near_tie"], -float(flip["margin"] or 0))):
        shown = flips[:SHOWN_FLIPS]
        title = f"{len(shown)} of " * (len(shown) < len(flips)) + count(len(flips), "changed answer")
        lines += ["", f"<details><summary>{title}, with the reference's widest lead first</summary>", ""]
        lines += ["The lead is how far the reference's token was ahead of the engine's, in the reference's logits.", ""]
        lines += ["| prompt | both say | then the reference | the engine | lead | kind |", "|---" * 6 + "|"]
        lines += ["| " + " | ".join(cell.replace("|", "\\|") for cell in _cells(flip)) + " |" for flip in shown]
        lines += ["", "</details>"]
    return "\n".join([*lines, "", "[report.html](report.html) has the rest.", ""])


def _cells(flip: dict[str, Any]) -> list[str]:
    parting, sides = flip["parting"], ("reference", "engine")
    same = parting["same_text"] if parting else 0

    def rest(side: str) -> str:
        said, odds = flip[side], parting and parting[side][side]
        text = said["error"] or said["text"][same:]
        more = _reply(text[:CONTEXT] + "…" * (len(text) > CONTEXT)) or "(ends)"
        return more if odds is None else f"{more} ({percent(odds)})"

    shared = "…" * (same > CONTEXT) + flip["reference"]["text"][:same][-CONTEXT:]
    kind = "close call" if flip["near_tie"] else "other" if flip["margin"] is None else "beyond rounding"
    lead = "" if flip["margin"] is None else "over " * flip["unlisted"] + number(float(flip["margin"]))
    return [as_text(str(flip["index"])[:CONTEXT]), _reply(shared), *map(rest, sides), lead, kind]


def _reply(text: str) -> str:
    """In quotes, since a space or a line break at its edge may be all that differs."""
    return text and as_code(repr(text))


def as_text(text: str, longest: int = MOST_CHARACTERS) -> str:
    """It stays text: whatever could become markup, a link or a mention is set as code, where it is left alone."""
    pieces = literals.split(printable(text[:longest] + "…" * (len(text) > longest)))
    text = "".join(as_code(piece) if literal else re.sub(r"\s+", " ", piece) for piece, literal in pieces).strip()
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))", r"\1\\", text)  # It would start a list.


def as_code(text: str) -> str:
    text = printable(text).replace("\n", " ")
    padding = " " * ("`" in text)
    return f"{_fence(text)}{padding}{text}{padding}{_fence(text)}"


def _fence(text: str, least: int = 1) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
