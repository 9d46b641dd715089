"""Two sets of results on the same questions, pair by pair."""

import unicodedata
from typing import Any

from llava_trt.errors import UserError
from llava_trt.multiple_choice.letters import margin
from llava_trt.multiple_choice.scoring import Results, is_right, outcome_of
from llava_trt.requests.questions import Question, Row, all_rows

SIGNIFICANCE = 0.05
_NO_REPLY = ("failed", "missing")


def paired_p_value(right_to_wrong: int, wrong_to_right: int) -> float:
    """McNemar's exact test, two-sided."""
    from scipy.stats import binom

    changed = right_to_wrong + wrong_to_right
    return min(1.0, 2 * float(binom.cdf(min(right_to_wrong, wrong_to_right), changed, 0.5))) if changed else 1.0


def detectable_drop(questions: int, changed_each_way: int) -> float | None:
    """The smallest net loss, in points, that the test would call significant on top of the changes that cancel."""
    for lost in range(1, questions - 2 * changed_each_way + 1):
        if paired_p_value(changed_each_way + lost, changed_each_way) < SIGNIFICANCE:
            return 100 * lost / questions
    return None


def difference(first: Row, second: Row) -> str | None:
    """What shows that two rows with one index are different questions. Text that either lacks shows nothing."""
    pairs = {f"option {letter}": (text, second.options.get(letter, "")) for letter, text in first.options.items()}
    pairs = {
        "answer": (first.answer or "", second.answer or ""),
        "question": (first.question, second.question),
        **pairs,
    }
    for name, texts in pairs.items():
        one, other = ("".join(unicodedata.normalize("NFKC", text).split()) for text in texts)
        if one and other and one != other and not _same_number(one, other):
            return name
    return None


def _same_number(one: str, other: str) -> bool:
    """Other toolkits save the option 1.50 as 1.5."""
    try:
        return float(one) == float(other)
    except ValueError:
        return False


def compare(a: Results, b: Results) -> dict[str, Any]:
    """The fields of `compare --json`. Agreement counts rows; right and wrong count questions."""
    questions = _shared_questions(a, b)
    rows = all_rows(questions)
    sides = {"a": Results(questions, a.responses), "b": Results(questions, b.responses)}
    choices = {name: side.choices() for name, side in sides.items()}

    def view(name: str, row: Row) -> dict[str, Any]:
        response, choice = sides[name].responses.get(row.index), choices[name][row.index]
        return {
            "choice": choice,
            "outcome": outcome_of(row, response, choice),
            "prediction": response and response.text,
            "margin": margin(response.logprobs) if response else None,
        }

    pairs: list[dict[str, Any]] = [
        {"index": row.index, "answer": row.answer, "a": view("a", row), "b": view("b", row)} for row in rows
    ]
    flips = [pair for pair in pairs if not _agrees(pair)]
    right = {name: [is_right(question, choices[name]) for question in questions] for name in sides}
    lost = sum(was and not now for was, now in zip(right["a"], right["b"], strict=True))
    gained = sum(now and not was for was, now in zip(right["a"], right["b"], strict=True))
    accuracy = {
        "accuracy_a": 100 * sum(right["a"]) / len(questions),
        "accuracy_b": 100 * sum(right["b"]) / len(questions),
        "drop": 100 * (lost - gained) / len(questions),
        "right_to_wrong": lost,
        "wrong_to_right": gained,
        "p_value": paired_p_value(lost, gained),
        "detectable_drop": detectable_drop(len(questions), min(lost, gained)),
    }
    return {
        "questions": len(questions),
        "rows": len(rows),
        "agreement": 100 * (len(rows) - len(flips)) / len(rows),
        **(accuracy if sides["a"].has_answers else dict.fromkeys(accuracy)),
        "only_in_a": len(a.questions) - len(questions),
        "only_in_b": len(b.questions) - len(questions),
        "without_reply": sum(map(_lacks_reply, pairs)),
        "unparsed_in_both": sum(pair["a"]["outcome"] == pair["b"]["outcome"] == "unparsed" for pair in pairs),
        "flips": flips,
    }


def _agrees(pair: dict[str, Any]) -> bool:
    """Two replies that choose no option are the same answer only if they are the same text."""
    a, b = pair["a"], pair["b"]
    if _lacks_reply(pair) or a["choice"] != b["choice"]:
        return False
    return a["choice"] is not None or a["prediction"].strip() == b["prediction"].strip()


def _lacks_reply(pair: dict[str, Any]) -> bool:
    return pair["a"]["outcome"] in _NO_REPLY or pair["b"]["outcome"] in _NO_REPLY


def _shared_questions(a: Results, b: Results) -> list[Question]:
    """Each question that both have, from the side that knows more about it."""
    rows_of_b = {row.index: row for row in all_rows(b.questions)}
    for row in all_rows(a.questions):
        if row.index in rows_of_b and (what := difference(row, rows_of_b[row.index])):
            raise UserError(
                f"The two sides differ in the {what} of row {row.index!r}, so they are not the same benchmark. "
                "Compare runs on one version and language of the data."
            )
    others = {question.index: question for question in b.questions}
    shared = [
        max(question, others[question.index], key=_detail) for question in a.questions if question.index in others
    ]
    if not shared:
        raise UserError("The two sides have no question in common. Compare runs on the same data.")
    return shared


def _detail(question: Question) -> tuple[bool, int, int]:
    first = question.rows[0]
    return first.answer is not None, len(question.rows), sum(map(bool, first.options.values()))
