"""Accuracy over questions: circular, first pass, and by the letters' log-probabilities."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llava_trt.multiple_choice.letters import likeliest
from llava_trt.requests.benchmarks.extraction import extract_choice
from llava_trt.requests.questions import Index, Question, Response, Row, all_rows

Choices = Mapping[Index, str | None]


@dataclass(frozen=True)
class Results:
    """Questions with the responses so far, by row index."""

    questions: list[Question]
    responses: Mapping[Index, Response]
    open_questions: int = 0
    """How many of a prediction file's questions have no options. They are not among `questions`."""

    @property
    def has_answers(self) -> bool:
        return all(row.answer for row in all_rows(self.questions))

    def choices(self) -> dict[Index, str | None]:
        return {row.index: choice_of(row, self.responses.get(row.index)) for row in all_rows(self.questions)}


def choice_of(row: Row, response: Response | None) -> str | None:
    return None if response is None or response.error else extract_choice(response.text, row.options)


def outcome_of(row: Row, response: Response | None, choice: str | None) -> str:
    """right, wrong, unparsed, failed or missing; or answered, where the data withholds its answers."""
    if response is None or response.error:
        return "failed" if response else "missing"
    if choice is None:
        return "unparsed"
    return "answered" if row.answer is None else "right" if choice == row.answer else "wrong"


def is_right(question: Question, choices: Choices) -> bool:
    return question.complete and all(row.answer and choices.get(row.index) == row.answer for row in question.rows)


def score(results: Results) -> dict[str, Any]:
    """The fields of `score --json`. Accuracies are percentages, and None where the answers are withheld."""
    questions, responses, choices = results.questions, results.responses, results.choices()
    rows, known = all_rows(questions), results.has_answers
    outcomes = Counter(outcome_of(row, responses.get(row.index), choices[row.index]) for row in rows)
    replied = [response for response in responses.values() if not response.error]
    by_logprobs = None
    # An empty reply has no first word at which a server could give them.
    if known and {reply.logprobs is not None for reply in replied if reply.text or reply.logprobs} == {True}:
        by_logprobs = _figures(questions, {index: likeliest(reply.logprobs) for index, reply in responses.items()})

    def by_label(label: Callable[[Row], str]) -> dict[str, Any]:
        groups: dict[str, list[Question]] = {}
        for question in questions:
            groups.setdefault(label(question.rows[0]), []).append(question)
        return {name: _figures(groups[name], choices) for name in sorted(groups) if name and known}

    incomplete = [
        question.index
        for question in questions
        if not question.complete or any(row.index not in responses for row in question.rows)
    ]
    figures = _figures(questions, choices)
    return {
        **(figures if known else {**dict.fromkeys(figures), "questions": len(questions)}),
        "rows": len(rows),
        "circular": any(question.passes > 1 for question in questions),
        "unparsed": outcomes["unparsed"],
        "failed": outcomes["failed"],
        "missing": outcomes["missing"],
        "truncated": sum(response.finish_reason == "length" for response in replied),
        "open_questions": results.open_questions,
        "incomplete": len(incomplete),
        "incomplete_questions": incomplete,
        "by_logprobs": by_logprobs,
        "categories": by_label(lambda row: row.category),
        "l2_categories": by_label(lambda row: row.l2_category),
    }


def _figures(questions: Sequence[Question], choices: Choices) -> dict[str, Any]:
    def row_is_right(row: Row) -> bool:
        return row.answer is not None and choices.get(row.index) == row.answer

    # Where a file lacks a question's first pass, a later one does not stand in for it.
    first_passes = [
        question.rows[0] for question in questions if question.complete or question.rows[0].index == question.index
    ]
    return {
        "questions": len(questions),
        **_proportion(sum(is_right(question, choices) for question in questions), len(questions)),
        "first_pass": _proportion(sum(map(row_is_right, first_passes)), len(questions)),
        "correct_rows": sum(row_is_right(row) for question in questions for row in question.rows),
    }


def _proportion(correct: int, total: int) -> dict[str, Any]:
    """With Wilson's 95% interval. It counts questions, because a question's passes are not independent."""
    from scipy.stats import binomtest

    interval = binomtest(correct, total).proportion_ci(method="wilson")
    return {"correct": correct, "accuracy": 100 * correct / total, "interval": [100 * float(end) for end in interval]}
