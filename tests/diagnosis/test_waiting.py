"""What a user sees before a diagnosis ends, and what is left if they stop it."""

import json
import logging
import threading

import pytest

import llava_trt
from eval.planted.bugs import BUGS
from eval.planted.engine import Engine
from eval.planted.server import serving
from llava_trt import progress as progress_module
from llava_trt.backends.hf.language import TransformersLanguage
from llava_trt.diagnosis.checks import examine
from llava_trt.language.scheduler import Scheduler
from llava_trt.progress import progress
from tests.support import tiny


@pytest.fixture
def doubling_bos(bench):
    BUGS["two BOS tokens"].plant(engine := Engine(bench.checkpoint()))
    with serving(engine) as url:
        yield url


def test_the_first_finding_comes_before_five_passes_of_the_reference(
    bench, questions, doubling_bos, tmp_path, monkeypatch, caplog
):
    submit, found_before = TransformersLanguage.submit, []

    def counted(language, request):
        found_before.append("Found so far, in" in caplog.text)
        return submit(language, request)

    monkeypatch.setattr(TransformersLanguage, "submit", counted)
    with caplog.at_level(logging.INFO, "llava_trt"):
        options = {"dtype": "float32", "max_new_tokens": 2, "traces": tmp_path}
        result = llava_trt.diagnose(doubling_bos, questions, reference=bench.checkpoint(), **options)
    assert "prompt" in result["causes"][0]["stages"]
    assert found_before.index(True) < 5


def test_ctrl_c_leaves_a_report_of_what_is_known(cli, bench, questions, doubling_bos, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    flags = ("--reference", bench.checkpoint(), "--data", questions, "--dtype", "float32", "--max-new-tokens", 2)
    cli("diagnose", doubling_bos, *flags, "-o", tmp_path)
    finished = (tmp_path / "diagnosis.json").read_text()
    monkeypatch.setattr(examine, "_survey", interrupt)
    outcome = cli("diagnose", doubling_bos, *flags, "-o", tmp_path)
    result = json.loads((tmp_path / "diagnosis.json").read_text())
    assert (outcome.status, result["verdict"]) == (130, "drift")
    assert "prompt" in result["causes"][0]["stages"]
    assert result["summary"][0].startswith("Interrupted")
    assert "Interrupted" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "earlier-report-1" / "diagnosis.json").read_text() == finished


def test_an_interrupted_run_never_passes(cli, bench, questions, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(examine, "list_gaps", interrupt)
    flags = ("--data", questions, "--limit", 2, "--max-new-tokens", 2, "--allow-flips", 50, "--threads", 1)
    assert cli("diagnose", bench.checkpoint(), "--backend", "onnx", *flags, "-o", tmp_path).status == 130
    result = json.loads((tmp_path / "diagnosis.json").read_text())
    assert (result["verdict"], result["gate"]["passed"]) == ("inconclusive", None)


def test_a_server_that_fails_on_every_picture_is_reported_before_the_reference_loads(
    cli, bench, questions, tmp_path, reference_loads
):
    def no_pictures(files):
        if files:
            raise ValueError("This model has no tower.")
        return []

    (engine := Engine(bench.checkpoint())).read_images = no_pictures
    with serving(engine) as url:
        flags = ("--reference", bench.checkpoint(), "--data", questions, "--traces", tmp_path / "traces")
        outcome = cli("diagnose", url, *flags, "-o", tmp_path / "report")
    assert (outcome.status, reference_loads) == (2, [])
    assert "fails on every picture" in outcome.err
    assert "This model has no tower" in outcome.err


def test_a_long_step_is_not_silent(monkeypatch):
    lines, heard = [], threading.Event()

    def listen(text, **_):
        lines.append(text)
        if "10%" in text:
            heard.set()

    monkeypatch.setattr(progress_module, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(progress_module, "print", listen, raising=False)
    with progress("Diagnosing", 10), progress("Asking", 4, counts=True) as advance:
        advance(1)
        assert heard.wait(30)
    assert any(line.startswith("Diagnosing: 10%, about") and "Asking: 25%, about" in line for line in lines)


def test_one_prompt_takes_at_most_ten_whole_prefills(bench, tmp_path, monkeypatch):
    engine, lengths = bench.engine(bench.checkpoint("llava")), []

    def count_submitted(language):
        submit = language.submit
        monkeypatch.setattr(
            language, "submit", lambda own, asked: lengths.append(len(asked.embeds)) or submit(own, asked)
        )

    count_submitted(TransformersLanguage)
    count_submitted(Scheduler)
    asked = {"prompt": "the cat is a dog " * 40, "images": [tiny.picture()], "max_new_tokens": 4}
    assert llava_trt.diagnose(engine, traces=tmp_path, **asked)["verdict"] == "match"
    by_plain_generate = 1
    assert 2 < sum(length > 200 for length in lengths) + by_plain_generate <= 10
