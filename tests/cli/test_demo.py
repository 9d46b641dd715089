import json
import re

import pytest

from llava_trt.cli.demo_pictures import PICTURES, QUESTIONS
from llava_trt.requests.benchmarks.data import load_questions


@pytest.mark.peers
@pytest.mark.usefixtures("searching")
def test_the_demo_finds_shrinks_and_names_its_bug_and_can_run_again(cli, checkpoints, tmp_path):
    arguments = ("demo", "--model", checkpoints("idefics3"), "--backend", "onnx", "-o", tmp_path)
    first = cli(*arguments)

    assert first.status == 0
    assert "Self-check passed" in first.out
    assert all(picture.question in first.out for picture in PICTURES)
    assert re.search(r"CircularEval on questions.tsv: \d of 5 questions", first.out)
    [cause] = json.loads((tmp_path / "report" / "diagnosis.json").read_text())["causes"]
    assert (cause["stage"], cause["bug"]["name"]) == ("prompt", "prompt-tokens")
    assert (tmp_path / "report" / cause["trigger"]["request"]).exists()
    assert [line.split(":")[0] for line in first.out.splitlines()[-4:]] == ["Planted", "Found", "Shrunk", "Named"]
    assert cli(*arguments).out == first.out

    questions = [question.rows[0] for question in load_questions(tmp_path / "questions.tsv")]
    assert [row.options[row.answer] for row in questions] == [question.answer for question in QUESTIONS]
    assert questions[0].images[0].read() == (tmp_path / "circle.png").read_bytes()


def test_the_demo_leaves_other_peoples_files_alone(cli, tmp_path):
    (tmp_path / "questions.tsv").write_text("mine")
    outcome = cli("demo", "-o", tmp_path)
    assert (outcome.status, (tmp_path / "questions.tsv").read_text()) == (2, "mine")
    assert "would overwrite" in outcome.err
