"""CircularEval: which rows are passes of one question, and how to make such passes."""

import re
from collections.abc import Sequence
from dataclasses import replace

from llava_trt.errors import UserError
from llava_trt.requests.questions import Index, Question, Row

# Pass k of a question has the index `index + k * PASS_STRIDE`.
PASS_STRIDE = 1_000_000
_MOST_PASSES = 26
_NAMES_LETTERS = re.compile(r"^\W*[A-Z]\W*$|\b[A-H]\b\W*(?:,|&|\band\b|\bor\b)\W*\b[A-H]\b|[A-H][和与或、][A-H]")
_NAMES_THE_OTHERS = re.compile(
    r"\b(?:all|none|both|neither)\b.{0,20}\b(?:above|these|options)\b|以上[都均皆全]|上述", re.IGNORECASE
)


def first_pass_index(index: Index) -> Index:
    return index % PASS_STRIDE if isinstance(index, int) and 0 <= index < _MOST_PASSES * PASS_STRIDE else index


def group_rows(rows: Sequence[Row], group_indices: Sequence[Index] | None = None) -> list[Question]:
    """Questions in the order of their first rows. A file without rotations has one row for each."""
    groups: dict[Index, list[Row]] = {}
    for row, key in zip(rows, group_indices or [first_pass_index(row.index) for row in rows], strict=True):
        groups.setdefault(key, []).append(row)
    shared = [group for group in groups.values() if len(group) > 1]
    if not shared or not (group_indices or _numbered_as_passes(rows, shared)):
        return [Question(row.index, (row,)) for row in rows]
    questions = []
    for key, group in groups.items():
        group.sort(key=lambda row: row.index if isinstance(row.index, int) else -(row.index == key))
        passes = _passes(group, generated=bool(group_indices))
        questions.append(Question(key, tuple(group), passes))
    return questions


def _numbered_as_passes(rows: Sequence[Row], shared: list[list[Row]]) -> bool:
    """Large ids in a user's own set can be a million apart by chance, and then only a few of them are."""
    if 2 * sum(map(_are_rotations, shared)) < len(shared):
        return False
    later = [row for row in rows if first_pass_index(row.index) != row.index]
    indices = {row.index for row in rows}
    if 2 * sum(first_pass_index(row.index) in indices for row in later) >= len(later):
        return True
    # A sample of a circular file lacks most first passes, but has texts that rotate and no more passes than options.
    fitting = sum(int(row.index) // PASS_STRIDE < len(row.options) for row in later)
    return any(shared[0][0].options.values()) and fitting >= 0.9 * len(later)


def _are_rotations(rows: list[Row]) -> bool:
    """One question, with its options in other orders. A file may give neither text."""
    orders = {tuple(row.options.values()) for row in rows}
    alike = len({(row.question, *sorted(row.options.values())) for row in rows}) == 1
    return alike and (len(orders) > 1 or not any(rows[0].options.values()))


def _passes(rows: list[Row], generated: bool) -> int:
    """The fewest passes that the question can have had. Some hold their last option still, and have one fewer."""
    first = rows[0]
    if len(rows) == 1:
        return 1 if generated and _moving_letters(first) == [] else max(len(first.options), 2)
    moving = sum(len({row.options.get(letter) for row in rows}) > 1 for letter in first.options)
    highest_answer = max(ord(row.answer or "A") - ord("A") for row in rows)
    numbered = 0 if generated else max(int(row.index) for row in rows) // PASS_STRIDE
    return max(len(rows), moving or highest_answer + 1, numbered + 1)


def _moving_letters(row: Row) -> list[str]:
    """Options that name letters pin the whole question. A last "none of the above" pins only itself."""
    if any(_NAMES_LETTERS.search(text) or len(row.options.keys() & text.split()) > 1 for text in row.options.values()):
        return []
    letters = list(row.options)
    if _NAMES_THE_OTHERS.search(row.options[letters[-1]]):
        letters.pop()
    return letters if len(letters) > 1 else []


def with_rotations(questions: list[Question]) -> list[Question]:
    """Add the passes that MMBench would: in each, the options move one place to the right."""
    if any(question.passes > 1 for question in questions):
        raise UserError("The data already holds its own rotations. Leave out --rotate.")
    numeric = all(isinstance(question.index, int) and 0 <= question.index < PASS_STRIDE for question in questions)
    taken = {question.index for question in questions}
    rotated = []
    for question in questions:
        first = question.rows[0]
        letters, rows = _moving_letters(first), [first]
        for turn in range(1, len(letters)):
            moved = dict(zip(letters, letters[turn:] + letters[:turn], strict=True))
            options = dict(sorted((moved.get(letter, letter), text) for letter, text in first.options.items()))
            index = int(first.index) + turn * PASS_STRIDE if numeric else f"{first.index}#{turn}"
            if index in taken:
                raise UserError(f"--rotate needs the index {index!r} for a new pass. Rename that row.")
            answer = first.answer and moved.get(first.answer, first.answer)
            rows.append(replace(first, index=index, options=options, answer=answer))
        rotated.append(Question(question.index, tuple(rows), len(rows)))
    return rotated
