"""Damaged question files, prediction files and runs. Each must work or raise UserError.

The number of cases and their seed are set as for test_parsers.py.
"""

import io
import json
import zipfile

import pytest

from llava_trt.multiple_choice.comparison import compare
from llava_trt.multiple_choice.predictions import read_results
from llava_trt.multiple_choice.run import PREDICTIONS_FILE, open_run
from llava_trt.multiple_choice.scoring import Results, score
from llava_trt.multiple_choice.submission import write_submission
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.questions import Response, all_rows
from tests.fuzz.test_parsers import ODD_VALUES, damaged_bytes, damaged_json, fuzz
from tests.multiple_choice.files import delimited, prediction_rows, question_rows, save

ODD_CELLS = (
    *ODD_VALUES,
    *("İ", "Z", "nan", "1e+99", "25000001", '"', "\r", "~x", "{1: 2}", "{[]: 1}", "{1}", "['a', b]", "[None, '']"),
    *("('a', '\\N')", "Q\nA. x\nB. y", "Q (A) (B)", ["x"] * 27, {"A": 10**400}, {"A": [], "B": 1}, {"path": 1}),
)
COLUMNS = ("g_index", "options", "hint", "E", "choice_0", "image_1", "logprobs", "error", "doc", "data_type")


def with_odd_cells(chance, rows):
    rows = [dict(row) for row in rows]
    for _ in range(chance.randint(1, 3)):
        dropped = chance.choice([(), (), "ABCD", [chance.choice(list(rows[0]))]])
        rows = [{name: cell for name, cell in row.items() if name not in dropped} for row in rows]
        column, cell = chance.choice([*rows[0], *COLUMNS]), chance.choice(ODD_CELLS)
        for row in chance.choice([rows, [chance.choice(rows)]]):
            row[column] = cell
    return rows[: chance.choice([1, 3, None])]


def damaged_text(chance, rows):
    if chance.random() < 0.1:
        return damaged_json(chance, rows)
    rows = with_odd_cells(chance, rows)
    if chance.random() < 0.5:
        text = "\n".join(map(json.dumps, rows))
    else:
        text = delimited(
            [dict.fromkeys(name for row in rows for name in row) | row for row in rows], chance.choice("\t,;")
        )
    content = text.encode(chance.choice(["utf-8", "utf-16", "gb18030"]), "replace")
    return damaged_bytes(chance, content) if chance.random() < 0.2 else content


def overwritten(chance, content):
    """The length stays, so that the offsets in a binary file still lead somewhere."""
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        content[chance.randrange(len(content))] = chance.choice([*b"019AZ<", chance.randrange(256)])
    return bytes(content)


def damaged_workbook(chance, content):
    if chance.random() < 0.2:
        return overwritten(chance, content)
    target, result = chance.choice(["sheet1.xml", "sharedStrings.xml", "workbook.xml", "styles.xml"]), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as good, zipfile.ZipFile(result, "w") as bad:
        for name in good.namelist():
            bad.writestr(name, overwritten(chance, good.read(name)) if name.endswith(target) else good.read(name))
    return result.getvalue()


def fuzz_table(path, rows, use):
    if damage := {".xlsx": damaged_workbook, ".parquet": overwritten}.get(path.suffix):
        fuzz(path, damage, save(path, rows).read_bytes(), use)
    else:
        fuzz(path, damaged_text, rows, use)


def check_results(results):
    summary = score(results)
    assert (summary["correct"] or 0) <= summary["questions"] - summary["incomplete"]
    compared = compare(results, results)
    assert len(compared["flips"]) == compared["without_reply"]
    json.dumps([summary, compared], allow_nan=False)


@pytest.mark.parametrize("suffix", [".txt", ".xlsx", ".parquet"])
def test_question_files(tmp_path, suffix):
    path = tmp_path / f"questions{suffix}"

    def use():
        questions = load_questions(path)
        rows = all_rows(questions)
        assert all(len(row.options) > 1 and row.answer in (None, *row.options) for row in rows)
        write_submission(tmp_path / "out.xlsx", Results(questions, {row.index: Response("A") for row in rows}))
        if len(rows) == len(questions):
            load_questions(path, rotate=True, images=False)

    fuzz_table(path, question_rows(2), use)


@pytest.mark.parametrize("suffix", [".txt", ".xlsx"])
def test_prediction_files(tmp_path, suffix):
    path = tmp_path / f"predictions{suffix}"
    fuzz_table(path, prediction_rows(2), lambda: check_results(read_results(path)))


def test_a_runs_predictions(tmp_path):
    questions, folder = load_questions(save(tmp_path / "q.tsv", question_rows(1))), tmp_path / "run"
    with open_run(folder, questions) as run:
        run.start({}, {})
        run.add(questions[0].rows[0], Response("A", {"A": -1.0, "B": -2.0}))
    path = folder / PREDICTIONS_FILE

    def damage(chance, line):
        return damaged_json(chance, line) + b"\n"

    fuzz(path, damage, json.loads(path.read_bytes()), lambda: check_results(read_results(folder)))
