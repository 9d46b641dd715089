"""A file's right answers, as letters."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from llava_trt.requests.files.records import Record, as_index, as_text, excerpt

logger = logging.getLogger(__name__)

_LETTER = re.compile(r"(?:option |选项)?[(\[]?([a-z])[)\]]?[.。]?", re.IGNORECASE | re.ASCII)
_SAY_WHICH = "If the numbers are positions, give --answers-from 0 or --answers-from 1"


def read_answers(
    records: Sequence[Record], options: Sequence[dict[str, str]], first: int | None = None
) -> list[str | None]:
    """A file gives letters, positions, or the options' texts, or no answers. `first` is option A's position."""
    values = [record.value("answer") for record in records]
    if all(value is None for value in values):
        return [None] * len(values)
    by_text = [_letter_of_text(value, choices) for value, choices in zip(values, options, strict=True)]
    if all(value is None or isinstance(as_index(value), int) for value in values):
        if by_position := _by_position(records, options, by_text, first):
            return [_required(*answer) for answer in zip(records, by_position, options, strict=True)]
    elif first is not None:
        logger.warning("The answers in %s are not all numbers, so --answers-from does not apply.", records[0].file)
    letters = [_named_letter(value, choices) for value, choices in zip(values, options, strict=True)]
    # In a file that answers with texts, the "C" of a question on vitamins is a text too.
    if all(by_text) and not all(letters):
        return by_text
    return [_required(record, a or b, c) for record, a, b, c in zip(records, letters, by_text, options, strict=True)]


def _by_position(
    records: Sequence[Record], options: Sequence[dict[str, str]], by_text: list[str | None], first: int | None
) -> list[str | None] | None:
    """None where the numbers are not known to be positions."""
    numbers = [as_index(record.value("answer")) for record in records]
    letters = [
        next((letter for letter in choices if LETTERS.index(letter) + (first or 0) == number), None)
        for number, choices in zip(numbers, options, strict=True)
    ]
    if first is not None:
        return letters
    # Positions from 0 are the custom for a list. Beside lettered columns, only a 0 shows that they do not count from 1.
    if (records[0].column("options") is None and 0 not in numbers) or (all(by_text) and not all(letters)):
        return None
    if all(by_text) and letters != by_text:
        problem = "the numbers could be positions or the options' texts"
        raise records[0].error("answer", f"{problem}. Give letters. {_SAY_WHICH}")
    if all(letters) and not all(by_text) and 0 not in numbers:
        logger.warning(
            "No answer in %s is 0. They are read as counting from 0, so 1 is the second option. "
            "If 1 is the first, give --answers-from 1; to confirm 0, give --answers-from 0.",
            records[0].file,
        )
    return letters


def answer_letter(value: Any) -> str | None:
    match = _LETTER.fullmatch(unicodedata.normalize("NFKC", as_text(value)).strip())
    return match[1].upper() if match else None


def _named_letter(value: Any, options: dict[str, str]) -> str | None:
    if (letter := answer_letter(value)) in options:
        return letter
    label, _, rest = as_text(value).strip().partition(" ")
    letter = answer_letter(label)
    return letter if letter and letter == _letter_of_text(rest, options) and len(label) > 1 else None


def _letter_of_text(value: Any, options: dict[str, str]) -> str | None:
    wanted = as_text(value).casefold().split()
    letters = [letter for letter, text in options.items() if wanted and text.casefold().split() == wanted]
    return letters[0] if len(letters) == 1 else None


def _required(record: Record, letter: str | None, options: dict[str, str]) -> str:
    if letter:
        return letter
    value = record.value("answer")
    problem = "the answer is missing" if value is None else f"{excerpt(value)} is not one of the row's options"
    numbers = f". {_SAY_WHICH}" if isinstance(as_index(value), int) else ""
    raise record.error("answer", f"{problem}. Give one of the letters {', '.join(options)}{numbers}")
