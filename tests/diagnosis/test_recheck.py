"""`--recheck` tells whether a fix worked."""

import json

import pytest

import llava_trt
from eval.planted import quiz
from eval.planted.faults import FAULTS
from tests.diagnosis.test_no_false_pass import VIDEO, asking
from tests.diagnosis.test_requests import jsonl
from tests.stand_ins.servers import stand_in_server


@pytest.fixture(scope="module")
def faulty(bench):
    return FAULTS["crop for pad"].plant(bench).model


@pytest.fixture(scope="module")
def report(bench, faulty, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recheck")
    data, options = quiz.write_questions(folder / "questions.tsv", 16), {"dtype": "float32", "max_new_tokens": 4}
    with stand_in_server("openai", faulty) as url:
        result = llava_trt.diagnose(url, data, folder / "report", reference=bench.checkpoint(), **options)
    assert 0 < result["flips"] < result["rows"]
    return folder / "report"


def test_a_mended_server_passes_and_is_asked_only_what_failed(cli, bench, report):
    before = (report / "diagnosis.json").read_text()
    with stand_in_server("openai", bench.engine()) as url:
        outcome = cli("diagnose", url, "--recheck", report, "--json")
    assert (outcome.status, [cause["now"] for cause in outcome.json["recheck"]]) == (0, ["gone"])
    assert outcome.json["rows"] < json.loads(before)["rows"]
    assert "diagnose again without --recheck" in " ".join(outcome.json["summary"])
    assert (report / "diagnosis.json").read_text() == before


def test_a_fault_that_is_still_there_is_said_to_be(cli, faulty, report):
    with stand_in_server("openai", faulty) as url:
        outcome = cli("diagnose", url, "--recheck", report)
    assert outcome.status == 1
    assert "is still there" in outcome.out


def test_changed_data_is_refused(cli, bench, questions, report, tmp_path):
    (other := tmp_path / "other.tsv").write_text(questions.read_text().replace("what is in", "what is not in"))
    with stand_in_server("openai", bench.engine()) as url:
        outcome = cli("diagnose", url, "--recheck", report, "--data", other)
    assert outcome.status == 2
    assert "is missing from the data, or has changed" in outcome.err


def test_what_cannot_be_rechecked_is_refused_and_the_report_is_kept(cli, bench, report, tmp_path):
    for flags, message in [
        (("--recheck", tmp_path), "holds no finished report"),
        (("--recheck", report, "-o", report), "would replace the report"),
        (("--recheck", report, "--allow-flips", 5), "--allow-flips cannot apply"),
    ]:
        outcome = cli("diagnose", bench.checkpoint(), *flags)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert json.loads((report / "diagnosis.json").read_text())["verdict"] == "drift"


def test_a_server_that_now_shows_less_is_not_cleared(cli, bench, report):
    with stand_in_server("lmdeploy", bench.engine(), logprobs_mode=False) as url:
        outcome = cli("diagnose", url, "--recheck", report, "--json")
    assert (outcome.status, [cause["now"] for cause in outcome.json["recheck"]]) == (3, ["unclear"])


def test_the_flags_that_made_the_engine_must_be_given_again(cli, bench, tmp_path):
    engine = (bench.checkpoint(), "--backend", "onnx", "--threads", 1)
    asked = ("--prompt", "a cat", "--max-new-tokens", 2)
    assert cli("diagnose", *engine, "--weights", "int4", *asked, "-o", tmp_path).status == 1
    outcome = cli("diagnose", *engine, "--recheck", tmp_path)
    assert (outcome.status, "had --weights" in outcome.err) == (2, True)


def test_data_that_was_mostly_left_out_stays_inconclusive(bench, tmp_path):
    jsonl(data := tmp_path / "log.jsonl", [asking("a cat"), *[VIDEO] * 3])
    engine = bench.engine()
    assert llava_trt.diagnose(engine, data, tmp_path / "report", max_new_tokens=2)["verdict"] == "inconclusive"
    assert llava_trt.diagnose(engine, recheck=tmp_path / "report")["verdict"] == "inconclusive"
