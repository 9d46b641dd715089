"""`llava-trt score`, and how a score is shown."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from llava_trt.cli.flags import JsonFlag
from llava_trt.cli.output import Status, note, say, say_json, say_table
from llava_trt.errors import UserError
from llava_trt.requests.options import FileOptions

FileFlags = Annotated[FileOptions, Parameter(name="*", show_default=False)]

_INDICES_SHOWN = 10
_WHERE_ANSWERS_ARE = "Of MMBench's test files, only MMBench_TEST_EN_V11 and MMBench_TEST_CN_V11 have answers."
_TROUBLES = {
    "unparsed": "Replies that choose no option",
    "failed": "Requests that failed",
    "missing": "Prompts with no reply yet",
    "truncated": "Replies cut short by the token limit",
}


def run(
    results: Path,
    /,
    *,
    data: str | None = None,
    file: FileFlags = FileOptions(),  # noqa: B008
    json: JsonFlag = False,
) -> Status:
    """Score a run or a prediction file.

    Parameters
    ----------
    results
        A folder written by eval, or a prediction file from LLaVA, VLMEvalKit or lmms-eval.
    data
        The question file or benchmark to take the answers from, for predictions that lack them.
    """
    from llava_trt.multiple_choice.predictions import read_results
    from llava_trt.multiple_choice.scoring import score

    found = read_results(results, data, file)
    if not found.has_answers:
        raise UserError(
            f"{data or results} has no answers to score against. Give --data a question file that has them. "
            + _WHERE_ANSWERS_ARE
        )
    show_score(score(found), json)
    return Status.DONE


def show_score(summary: dict[str, Any], json: bool) -> None:
    if indices := summary["incomplete_questions"]:
        listed = ", ".join(map(str, indices[:_INDICES_SHOWN])) + (", ..." if len(indices) > _INDICES_SHOWN else "")
        note(f"warning: {len(indices)} incomplete questions lack a rotation or a reply, and count as wrong: {listed}")
    if json:
        say_json(summary)
        return
    if summary["accuracy"] is None:
        say(f"No accuracy: the data has no answers. {_WHERE_ANSWERS_ARE}")
    else:
        _show_accuracy(summary)
    rotated = f" ({summary['questions']} questions, each with its options rotated)" if summary["circular"] else ""
    say(f"{'Prompts:':26}{summary['rows']}{rotated}")
    for name, label in _TROUBLES.items():
        if summary[name]:
            say(f"{label}: {summary[name]}")
    if summary["open_questions"]:
        say(f"Open questions, which have no options and are not scored: {summary['open_questions']}")


def _show_accuracy(summary: dict[str, Any]) -> None:
    circular, total = summary["circular"], summary["questions"]
    for title, groups in (("Category", summary["categories"]), ("Level-2 category", summary["l2_categories"])):
        if groups:
            header = [title, "Right", "Accuracy (95% interval)", "Without rotation"]
            rows = [
                [name, f"{part['correct']} / {part['questions']}", _percent(part), _percent(part["first_pass"])]
                for name, part in groups.items()
            ]
            shown = slice(None if circular else -1)
            say_table(header[shown], [row[shown] for row in rows])
            say()

    def line(label: str, figures: dict[str, Any]) -> None:
        say(f"{label + ':':26}{figures['correct']} / {total} = {_percent(figures)}")

    line("Circular accuracy" if circular else "Single-pass accuracy", summary)
    if circular:
        line("Without rotation", summary["first_pass"])
    if summary["by_logprobs"]:
        line("By letter probabilities", summary["by_logprobs"])
    else:
        say("No score by letter probabilities: the replies came without log-probabilities.")


def _percent(figures: dict[str, Any]) -> str:
    low, high = figures["interval"]
    return f"{figures['accuracy']:.2f}% ({low:.1f} to {high:.1f})"
