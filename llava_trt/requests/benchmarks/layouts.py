"""What a question file holds beside our own columns: LLaVA's layouts, open questions, and columns of no use to us."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from string import ascii_lowercase

from llava_trt.requests.benchmarks.cells import read_options
from llava_trt.requests.benchmarks.extraction import extract_choice
from llava_trt.requests.files.images import used_image_columns
from llava_trt.requests.files.records import Record, as_text

logger = logging.getLogger(__name__)

_OPEN_TYPE = re.compile(r"open(?:[-_ ]ended)?|short[-_ ]answer|free[-_ ]form", re.IGNORECASE)
_TURNS = {"human": "question", "user": "question", "gpt": "answer", "assistant": "answer"}
_USED = ("index", "group", "question", "answer", "hint", "category", "l2_category", "split")
_READ_FOR_THEIR_KIND = {"question_type", "data_type"}
_MMBENCH_NOTES = {"source", "comment"}
_NAMES_SHOWN = 20


def is_open(record: Record) -> bool:
    """MMMU and MathVista mix in questions that have no options, and mark them."""
    return bool(_OPEN_TYPE.fullmatch(as_text(record.value("question_type")).strip()))


def as_question(record: Record) -> Record:
    """A question file's record, with its question and its hint under those names."""
    if isinstance(record.value("context"), str) and record.value("hint") is None:
        record = _renamed(record, "context", "hint")
    if record.column("question"):
        return record
    if "conversations" in record.cells:
        return _from_conversation(record)
    # LLaVA's question files call it `text`, which in a prediction file is the reply.
    column = record.column("prompt") or record.column("text")
    return _renamed(record, column, "question") if column else record


def _renamed(record: Record, column: str, name: str) -> Record:
    cells = dict(record.cells)
    cells[name] = cells.pop(column)
    return replace(record, cells=cells)


def _from_conversation(record: Record) -> Record:
    cells = dict(record.cells)
    turns = cells.pop("conversations")
    turns = turns if isinstance(turns, list) and all(isinstance(turn, Mapping) for turn in turns) else []
    roles = [_TURNS.get(as_text(turn.get("from", turn.get("role")))) for turn in turns]
    if roles not in (["question"], ["question", "answer"]):
        raise record.error("conversations", "expected one human turn and at most one reply. Give each question a row")
    question, *reply = (turn.get("value", turn.get("content")) for turn in turns)
    asked = replace(record, cells={**cells, "question": question})
    if not reply or record.value("answer") is not None:
        return asked
    answer = extract_choice(as_text(reply[0]), read_options(asked)[1]) or reply[0]
    return replace(asked, cells={**asked.cells, "answer": answer})


def unused_columns(record: Record) -> Iterable[str]:
    """The filled cells that play no part in asking or scoring."""
    letters = ascii_lowercase[: next((at for at, key in enumerate(ascii_lowercase) if key not in record.cells), None)]
    lettered = any(record.value(letter) is not None for letter in letters)
    used = {*map(record.column, _USED), *(letters if lettered else [record.column("options")])}
    used |= {*used_image_columns(record), *_READ_FOR_THEIR_KIND}
    return (key for key, cell in record.cells.items() if key and key not in used and not record.is_absent(cell))


def name_unused(data: object, columns: Iterable[str]) -> None:
    if names := list(columns):
        shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        level = logging.INFO if _MMBENCH_NOTES.issuperset(names) else logging.WARNING
        logger.log(level, "Columns of %s that the model is not shown: %s.", data, shown)
