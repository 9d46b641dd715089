"""A run's replies as a workbook in MMBench's submission layout, which other toolkits read."""

import io
from pathlib import Path
from typing import Any

import xlsxwriter

from llava_trt.multiple_choice.scoring import Results
from llava_trt.requests.benchmarks.circular import first_pass_index
from llava_trt.requests.questions import Question, Row, all_rows
from llava_trt.storage import atomic_file

# VLMEvalKit's words, which its scorer knows.
FAILED_REPLY = "Failed to obtain answer via API."
_LARGEST_EXACT_NUMBER = 10**15
_LONGEST_CELL = 32767


def write_submission(path: Path, results: Results) -> None:
    rows = all_rows(results.questions)
    letters = sorted({*"ABCD", *(letter for row in rows for letter in row.options)})
    grouped_by_index = all(
        row.index == question.index or first_pass_index(row.index) == question.index
        for question in results.questions
        for row in question.rows
    )

    def cells(question: Question, row: Row) -> dict[str, Any]:
        response = results.responses[row.index]
        return {
            "index": row.index,
            "question": row.question,
            **{letter: row.options.get(letter) for letter in letters},
            "prediction": FAILED_REPLY if response.error else response.text,
            "answer": row.answer,
            "hint": row.hint,
            "category": row.category,
            "l2-category": row.l2_category,
            "split": row.split,
            "g_index": None if grouped_by_index else question.index,
        }

    table = [cells(question, row) for question in results.questions for row in question.rows]
    required = ("index", "question", *letters, "prediction")
    columns = [name for name in table[0] if name in required or any(line[name] not in (None, "") for line in table)]
    # The library would hide a full disk behind an error of its own.
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, columns)
        for number, line in enumerate(table, 1):
            for column, name in enumerate(columns):
                _write_cell(sheet, number, column, line[name])
    with atomic_file(path) as scratch:
        scratch.write_bytes(content.getvalue())


def _write_cell(sheet: Any, row: int, column: int, value: int | str | None) -> None:
    if isinstance(value, int) and abs(value) < _LARGEST_EXACT_NUMBER:
        sheet.write_number(row, column, value)
    elif text := "" if value is None else str(value)[:_LONGEST_CELL]:
        if text.startswith("<r>") and text.endswith("</r>"):
            # The library would take such a text for markup of its own, and copy it into the file unescaped.
            sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
        else:
            sheet.write_string(row, column, text)
