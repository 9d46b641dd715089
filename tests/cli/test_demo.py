import re

import pytest

from llava_trt.cli.demo_pictures import PICTURES, QUESTIONS
from llava_trt.requests.benchmarks.data import load_questions


@pytest.mark.peers
def test_the_demo_answers_and_compares_and_can_run_again(cli, checkpoints, tmp_path):
    arguments = ("demo", "--model", checkpoints("idefics3"), "--backend", "onnx", "-o", tmp_path)
    first = cli(*arguments)

    assert first.status == 0
    assert "Self-check passed" in first.out
    assert all(picture.question in first.out for picture in PICTURES)
    rows = re.findall(r"(\w+) +(\w+) +4 of 4 +(\S+)", first.out)
    assert [row[:2] for row in rows] == [("transformers", "engine"), ("engine", "transformers"), ("engine", "engine")]
    assert all(1e-10 < float(row[2]) < 1e-4 for row in rows), "the float16 hand-over shows, and nothing larger"
    assert re.search(r"CircularEval on questions.tsv: \d of 7 questions", first.out)
    assert re.search(
        r"DRIFT: .*\nWhat is wrong: The engine's language model .*\nWhat it costs: .*\nWhat to do: ", first.out
    )
    assert "Fault: language" in (tmp_path / "int4" / "report.html").read_text()
    assert cli(*arguments).out == first.out

    questions = [question.rows[0] for question in load_questions(tmp_path / "questions.tsv")]
    assert [row.options[row.answer] for row in questions] == [question.answer for question in QUESTIONS]
    assert questions[0].images[0].read() == (tmp_path / "circle.png").read_bytes()


def test_the_demo_leaves_other_peoples_files_alone(cli, tmp_path):
    (tmp_path / "questions.tsv").write_text("mine")
    outcome = cli("demo", "-o", tmp_path)
    assert (outcome.status, (tmp_path / "questions.tsv").read_text()) == (2, "mine")
    assert "would overwrite" in outcome.err
