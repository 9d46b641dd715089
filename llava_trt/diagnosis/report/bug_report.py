"""A report for the engine's makers. It is given only what may be shown to outsiders."""

from collections.abc import Sequence
from itertools import chain

from llava_trt.diagnosis.measurements import Bug, Measurements
from llava_trt.diagnosis.options import PRIVATE_DATA_FILE, SCRIPT_DATA_FILE, SCRIPT_FILE, SCRIPT_STEPS_FILE
from llava_trt.diagnosis.report import bugs
from llava_trt.diagnosis.report.markdown import as_code, as_text
from llava_trt.wording import count, listed


def bug_report(
    found: Measurements, named: Sequence[Bug], hub_id: str | None, model_class: str, private: Sequence[str]
) -> str:
    """`private` names the bugs that only a user's request shows."""
    lines = [f"### Output differs from transformers' for {as_text(hub_id or f'a local {model_class}')}", ""]
    if found.flips:
        lines += [f"With greedy decoding, {len(found.flips):,} of {count(found.rows, 'answer')} differ.", ""]
    for bug in named:
        lines += [f"- {as_text(bugs.wrong(found, bug))}", f"  - {as_text(bugs.proof(found, bug))}"]
        for place in bug.tokens:
            ours, theirs = (as_code(" ".join(chain(*side))) for side in list(zip(*place, strict=True))[:2])
            lines.append(f"  - transformers has the tokens {ours} where the engine has {theirs}.")
        lines += [f"  - {legend}" for legend in [bugs.legend(bug)] if legend]
        lines.append(f"  - Suggested fix: {as_text(bug.fix)}")
    if flips := len({index for bug in named for index in bug.flips}):
        lines += [
            "",
            f"With the same bug, transformers gives {count(flips, 'changed answer')} of the engine's exactly.",
        ]
    lines += [
        "",
        f"To see it with transformers alone, run `python {SCRIPT_FILE}{'' if hub_id else ' CHECKPOINT'}` beside "
        f"`{SCRIPT_STEPS_FILE}` and `{SCRIPT_DATA_FILE}`. They hold none of the reporter's prompts or pictures.",
    ]
    if private:
        lines.append(
            f"Only the reporter's own requests showed {listed(private)}. The script needs `{PRIVATE_DATA_FILE}` for "
            "that, which holds the reporter's data and is not part of this report."
        )
    engine = _versions(found, "engine") or "its version is not known"
    lines += ["", f"- Engine: {as_text(found.engine)} ({engine})", f"- Reference: {_versions(found, 'reference')}"]
    return "\n".join([*lines, ""])


def _versions(found: Measurements, side: str) -> str:
    return as_text(", ".join(f"{name} {value}" for name, value in found.environment.get(side, {}).items()))
