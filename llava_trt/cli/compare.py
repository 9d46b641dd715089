"""`llava-trt compare`."""

from pathlib import Path
from typing import Any

from llava_trt.cli.flags import JsonFlag
from llava_trt.cli.output import Status, note, say, say_json, say_table
from llava_trt.cli.score import FileFlags
from llava_trt.errors import UserError
from llava_trt.requests.options import FileOptions

_FLIPS_SHOWN = 20
_ROUNDING = 1e-9


def run(
    a: Path,
    b: Path,
    /,
    *,
    data: str | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    file: FileFlags = FileOptions(),  # noqa: B008
    json: JsonFlag = False,
) -> Status:
    """Pair two runs, and test whether they differ.

    Parameters
    ----------
    a
        The baseline: a folder written by eval, or a prediction file.
    b
        The candidate, on the same questions.
    data
        The question file or benchmark to take the answers from, for predictions that lack them.
    max_drop
        Exit with status 1 if B's accuracy is more than this many percentage points below A's. 0.5 is half a point.
    min_agreement
        Exit with status 1 if fewer than this percentage of prompts agree. A value up to 1 is a fraction,
        so 0.98 is 98% and 1 is 100%.
    """
    from llava_trt.multiple_choice.comparison import compare
    from llava_trt.multiple_choice.predictions import read_all_results

    for flag, value in (("--max-drop", max_drop), ("--min-agreement", min_agreement)):
        if value is not None and not 0 <= value <= 100:
            raise UserError(f"{flag} is {value:g}. Give a percentage from 0 to 100.")
    if min_agreement is not None and 0 < min_agreement <= 1:
        units = f" --max-drop {max_drop:g} is in percentage points, never a fraction." if max_drop else ""
        note(f"--min-agreement {min_agreement:g} is read as {100 * min_agreement:g}%.{units}")
        min_agreement *= 100
    result = compare(*read_all_results([a, b], data, file))
    if max_drop is not None and result["drop"] is None:
        raise UserError("--max-drop needs answers, and neither side has them. Give --data, or use --min-agreement.")
    status, reason = _gate(result, max_drop, min_agreement)
    if result["only_in_a"] or result["only_in_b"]:
        note(f"warning: left out {result['only_in_a']} questions that only A has, and {result['only_in_b']} of B's.")
    if result["without_reply"]:
        note(f"warning: {result['without_reply']} prompts lack a reply on one side or both, and count as wrong there.")
    gate = {Status.DONE: "passed", Status.FAILED: "failed", Status.INCONCLUSIVE: "inconclusive"}[status]
    if json:
        say_json({**result, "gate": gate if reason else None})
    else:
        _show(result)
    if reason:
        (note if json else say)(f"Gate {gate}: {reason}.")
    return status


def _gate(result: dict[str, Any], max_drop: float | None, min_agreement: float | None) -> tuple[Status, str]:
    checks = {}
    if max_drop is not None:
        checks[f"the drop is {result['drop']:.2f} points, against at most {max_drop:g}"] = max_drop - result["drop"]
    if min_agreement is not None:
        agreement = result["agreement"]
        checks[f"agreement is {agreement:.2f}%, against at least {min_agreement:g}%"] = agreement - min_agreement
    if missed := [check for check, room in checks.items() if room < -_ROUNDING]:
        return Status.FAILED, "; ".join(missed)
    if checks and result["only_in_a"]:
        return Status.INCONCLUSIVE, f"B lacks {result['only_in_a']} of A's questions"
    if checks and result["without_reply"]:
        return Status.INCONCLUSIVE, f"{result['without_reply']} prompts have no reply on one side"
    return Status.DONE, "; ".join(checks)


def _show(result: dict[str, Any]) -> None:
    flips = result["flips"]
    if flips:
        rows = (
            [flip["index"], flip["answer"] or "", _side(flip["a"]), _side(flip["b"])] for flip in flips[:_FLIPS_SHOWN]
        )
        say_table(["Index", "Answer", "A chose", "B chose"], rows)
        if len(flips) > _FLIPS_SHOWN:
            say(f"... and {len(flips) - _FLIPS_SHOWN} more; --json lists all.")
        say()
    say(f"Agreement: {result['rows'] - len(flips)} / {result['rows']} prompts = {result['agreement']:.2f}%")
    if result["unparsed_in_both"]:
        say(f"In {result['unparsed_in_both']} rows, neither side chose an option. Those agree only if their texts do.")
    if result["drop"] is None:
        return
    say(f"Accuracy on {result['questions']} questions: A {result['accuracy_a']:.2f}%, B {result['accuracy_b']:.2f}%")
    say(
        f"Right to wrong: {result['right_to_wrong']}. Wrong to right: {result['wrong_to_right']}. "
        f"Exact paired test: p = {result['p_value']:.3g}"
    )
    if result["detectable_drop"] is None:
        say("These questions are too few to detect any drop.")
    else:
        say(f"The smallest drop that these questions could detect is {result['detectable_drop']:.2f} points.")


def _side(side: dict[str, Any]) -> str:
    lead = "" if side["margin"] is None else f" (ahead by {side['margin']:.2f} nats)"
    text = f" {side['prediction'].strip()[:30]!r}" if side["outcome"] == "unparsed" else ""
    return f"{side['choice'] or side['outcome']}{text}{lead}"
