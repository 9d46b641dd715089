"""Small question and prediction files."""

import base64
import csv
import io
import json

import pyarrow
import xlsxwriter
from pyarrow import parquet

from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.questions import all_rows
from tests.support.tiny import picture

ANIMALS = ["cat", "dog", "red fox", "fox"]


def inline(seed):
    return base64.b64encode(picture(seed)).decode()


def question_rows(count=3):
    """As MMBench lays them out: all first passes, then the rotations, which refer to the first's image."""
    return [
        {
            "index": number + turn * 1_000_000,
            "question": f"What is in picture {number}?",
            **dict(zip("ABCD", ANIMALS[-turn:] + ANIMALS[:-turn], strict=True)),
            "answer": "ABCD"[(number + turn) % 4],
            "category": ("even", "odd")[number % 2],
            "l2-category": "animals",
            "image": number if turn else inline(number),
        }
        for turn in range(4)
        for number in range(1, count + 1)
    ]


def prediction_rows(count=3, wrong=()):
    """Right in every row but those whose index is in `wrong`."""
    rows = question_rows(count)
    for row in rows:
        del row["image"]
        row["prediction"] = "BCDA"["ABCD".index(row["answer"])] if row["index"] in wrong else row["answer"]
    return rows


def without(rows, *columns):
    return [{name: cell for name, cell in row.items() if name not in columns} for row in rows]


def delimited(rows, separator="\t", **settings):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=separator, **{"lineterminator": "\n", **settings})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(path, rows):
    if path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "strings_to_urls": False}) as book:
            sheet = book.add_worksheet()
            for number, cells in enumerate([rows[0], *(row.values() for row in rows)]):
                sheet.write_row(number, 0, list(cells))
    elif path.suffix == ".parquet":
        cells = [{name: str(cell) if isinstance(cell, int) else cell for name, cell in row.items()} for row in rows]
        parquet.write_table(pyarrow.Table.from_pylist(cells), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    else:
        separator = "," if path.suffix == ".csv" else "\t"
        path.write_text(delimited(rows, separator), encoding="utf-8", newline="")
    return path


def load_rows(path, rows):
    return all_rows(load_questions(save(path, rows)))


def read_lines(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text(encoding="utf-8").splitlines()]
