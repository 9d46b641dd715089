"""Records to questions: the checks and the choices that need the whole file."""

import datetime
import logging
import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase

from llava_trt.requests.benchmarks.answers import answer_letter, read_answers
from llava_trt.requests.benchmarks.cells import dots_are_labels, read_options
from llava_trt.requests.benchmarks.circular import group_rows
from llava_trt.requests.files.records import Record, as_index, excerpt
from llava_trt.requests.questions import Index, Question, Row, StoredImage

logger = logging.getLogger(__name__)

CHINESE = re.compile("[\u4e00-\u9fff]")
# Files made for LLaVA's trainer mark the image's place, which the prompt does anyway.
_PLACEHOLDER = re.compile(r"^\s*<image>\s*|\s*<image>\s*$")
# What pandas, R and databases can write for an empty cell.
_FILLERS = ("nan", "NaN", "NA", "<NA>", "NULL", "\\N")


def read_indices(records: Sequence[Record]) -> list[Index]:
    """Each row's index. A file without any is numbered from 0."""
    if all(record.value("index") is None for record in records):
        return list(range(len(records)))
    places: dict[Index, str] = {}
    for record in records:
        index = as_index(record.text("index"))
        if index == "":
            raise record.error("index", "the index is missing. Give each row its own")
        if index in places:
            raise record.error("index", f"{index!r} is also the index of {places[index]}. Give each row its own")
        places[index] = record.place.rpartition(", ")[2]
    return list(places)


def to_questions(
    records: Sequence[Record],
    images: Sequence[tuple[StoredImage, ...]] | None = None,
    askable: bool = True,
    answers_from: int | None = None,
) -> list[Question]:
    """Rows that are only to be scored need not be `askable`: they may lack the question and the options' texts."""
    dots_label = dots_are_labels(records)
    texts, options = map(list, zip(*(read_options(record, dots_label) for record in records), strict=True))
    hints = [record.text("hint") for record in records]
    if found := _find_filler(records, hints, options):
        place, filler = found
        logger.warning("%s shows that %r stands for an empty cell. It is left out of hints and options.", place, filler)
        hints = ["" if hint == filler else hint for hint in hints]
        options = [_without_filler(choices, filler) for choices in options]
    if askable:
        _warn_of_lost_format(records)
        for record, text, choices in zip(records, texts, options, strict=True):
            _check_askable(record, text, choices)
    else:
        options = _with_answer_letters(records, options)
    columns = zip(
        records,
        read_indices(records),
        texts,
        hints,
        options,
        read_answers(records, options, answers_from),
        _labels(records, "category"),
        _labels(records, "l2_category"),
        _in_chinese(texts, options),
        images or [()] * len(records),
        strict=True,
    )
    rows = [
        Row(
            index,
            _PLACEHOLDER.sub("", text) if "<image>" in text else text,
            choices,
            answer,
            hint,
            category,
            l2_category,
            record.label("split"),
            chinese,
            pictures,
        )
        for record, index, text, hint, choices, answer, category, l2_category, chinese, pictures in columns
    ]
    if images is not None:
        for record, row in zip(records, rows, strict=True):
            _check_placeholders(record, row)
    groups = [record.text("group") for record in records]
    if not any(groups):
        return group_rows(rows)
    return group_rows(rows, [as_index(group) if group else row.index for group, row in zip(groups, rows, strict=True)])


def _find_filler(
    records: Sequence[Record], hints: Sequence[str], options: Sequence[dict[str, str]]
) -> tuple[str, str] | None:
    """These are real options, unless one is both of a row's last two, or a hint that no person would type."""
    for record, hint, choices in zip(records, hints, options, strict=True):
        last = list(choices.values())[-2:]
        if filler := next((word for word in _FILLERS if hint == word != "NA" or last == [word, word]), None):
            return record.place, filler
    return None


def _without_filler(options: dict[str, str], filler: str) -> dict[str, str]:
    kept = list(options.items())
    while kept and kept[-1][1] == filler:
        kept.pop()
    return dict(kept)


def _warn_of_lost_format(records: Sequence[Record]) -> None:
    """A spreadsheet stores the options 50% and 1/2 as a number and a date."""
    for record in records:
        for column in filter(record.cells.__contains__, ascii_uppercase.lower()):
            value = record.value(column)
            if isinstance(value, datetime.date | datetime.time | datetime.timedelta) or (
                isinstance(value, float) and not value.is_integer()
            ):
                logger.warning(
                    "%s is stored as a number or a date, and is read as %s. Store options as text to keep their look.",
                    record.at(column),
                    excerpt(value),
                )
                return


def _check_askable(record: Record, question: str, options: dict[str, str]) -> None:
    if not question.strip():
        raise record.error("question", "the question is missing. Fill it in, or remove the row")
    if len(options) < 2:
        column = ("b" if "A" in options else "a") if "a" in record.cells else "options"
        raise record.error(column, "a question needs two options or more. Give columns A, B, ... or a list")


def _check_placeholders(record: Record, row: Row) -> None:
    """A model reads `<image>` as a picture's place. Options may be pictures, but one alone is surely meant as text."""
    marked = [letter for letter, text in row.options.items() if "<image>" in text]
    places = "".join([row.hint, row.question, *row.options.values()]).count("<image>")
    if marked and (len(marked) == 1 or places != len(row.images)):
        raise record.error(
            marked[0].lower() if "a" in record.cells else "options",
            "the model would read <image> as a picture's place, and not as text. Reword the option, as in < image >",
        )


def _with_answer_letters(records: Sequence[Record], options: list[dict[str, str]]) -> list[dict[str, str]]:
    """Supply the letters that a prediction file lacks: all of them, or one whose text, "None", pandas erased."""
    answers = [answer_letter(record.value("answer")) for record in records]
    usual = ascii_uppercase[: ascii_uppercase.index(max("D", *filter(None, answers), "D")) + 1]
    filled = []
    for answer, choices in zip(answers, options, strict=True):
        last = ascii_uppercase.index(max(choices, default="A"))
        erased = [answer] if answer and answer in ascii_uppercase[: last + 2] else []
        filled.append({letter: choices.get(letter, "") for letter in sorted({*(choices or usual), *erased})})
    return filled


def _labels(records: Sequence[Record], column: str) -> list[str]:
    """Spellings that differ in letter case or a full stop are one label, under the commonest."""
    labels = [record.label(column) for record in records]
    spelling: dict[str, str] = {}
    for label in sorted((counts := Counter(labels)), key=lambda label: -counts[label]):
        spelling.setdefault(label.casefold().rstrip("."), label)
    return [spelling[label.casefold().rstrip(".")] for label in labels]


def _in_chinese(texts: Sequence[str], options: Sequence[dict[str, str]]) -> list[bool]:
    """A benchmark has one language, even for a row that quotes another. A mixed file is judged row by row."""
    found = [
        bool(CHINESE.search(text + "".join(choices.values()))) for text, choices in zip(texts, options, strict=True)
    ]
    share = sum(found) / len(found)
    return [share > 0.9 or (share > 0.1 and chinese) for chinese in found]
