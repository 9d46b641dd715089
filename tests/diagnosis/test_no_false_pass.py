"""Runs that measured too little, or measured against an assumption, do not exit with 0."""

import pytest

import llava_trt
from eval.planted import quiz
from eval.planted.engine import Engine
from eval.planted.server import serving
from tests.diagnosis.test_requests import CAT, image, jsonl, url, user
from tests.stand_ins.json_server import json_server
from tests.stand_ins.servers import KINDS
from tests.support import dumps, tiny
from tests.support.exports import export_vision

VIDEO = {"messages": [user({"type": "video_url", "video_url": {"url": "a.mp4"}}, "what is this")]}


def asking(*parts):
    return {"messages": [user(*parts)]}


@pytest.fixture
def diagnose(cli, bench, tmp_path):
    def run(subject, rows, *flags):
        if rows:
            jsonl(tmp_path / "log.jsonl", rows)
            flags += ("--data", tmp_path / "log.jsonl", "--max-new-tokens", 3)
        flags += ("--reference", bench.checkpoint("llava"), "--search-seconds", 0, "--threads", 1)
        return cli("diagnose", subject, *flags, "-o", tmp_path / "report", "--json")

    return run


def changed(bench, file, key, value):
    quiz.edit_json((folder := bench.copy(bench.checkpoint("llava"))) / file, key, value)
    return folder


def test_a_kl_budget_does_not_pass_when_the_engine_refuses_most_prompts(diagnose, bench):
    rows = [asking("a cat"), *(asking("the cat and a dog " * (20 + at)) for at in range(9))]
    outcome = diagnose(bench.checkpoint("llava"), rows, "--backend", "onnx", "--max-seq-len", 48, "--allow-kl", 1)
    assert (outcome.status, outcome.json["flips"], outcome.json["gate"]["passed"]) == (3, 0, None)
    assert "from 1 of 10 prompts" in outcome.json["summary"][1]


@pytest.mark.parametrize(("with_logits", "status"), [(1, 3), (6, 0)])
def test_a_kl_budget_needs_the_logits_of_a_dumps_requests(diagnose, bench, tmp_path, with_logits, status):
    engine = Engine(bench.checkpoint("llava"))
    for at in range(6):
        request = {f"r{at}": ("what is" + " this" * at, [CAT])}
        dumps.write_dump(tmp_path / "dump", engine, request, without=["logits"] * (at >= with_logits))
    outcome = diagnose(tmp_path / "dump", None, "--allow-kl", 0.01)
    assert outcome.status == status
    assert f"from {with_logits} of 6 prompts" in outcome.json["summary"][1]


@pytest.mark.parametrize("pictures", [1, 70])
def test_a_kl_budget_meets_a_rare_fault(bench, tmp_path, pictures):
    """It is in the only picture, or in one of many, and an even sample misses it."""
    engine, odd = bench.engine(bench.checkpoint("llava")), tiny.picture(3, (41, 40))
    rows = [asking(*[image(url(CAT))] * (pictures > 1), f"describe {at} " + "a " * 30) for at in range(70)]
    rows[2] = asking(image(url(odd)), "what")
    jsonl(tmp_path / "log.jsonl", rows)

    def decode(file):
        return engine.pipeline.image(file).point(lambda value: 255 - value if file.data == odd else value)

    flags = {"max_new_tokens": 2, "max_flips": 0, "search_seconds": 0, "allow_kl": 1e-5}
    found = llava_trt.diagnose(engine.replace(image=decode), tmp_path / "log.jsonl", **flags)
    assert found["gate"]["passed"] is False
    assert pictures > 1 or "1 of them with a picture" in found["summary"][1]


@pytest.mark.parametrize(
    ("budget", "other"),
    [(("--allow-flips", 5), {"url": "/v1/chat/completions", "body": None}), (("--allow-kl", 1), VIDEO), ((), VIDEO)],
)
def test_one_row_of_a_hundred_is_no_pass(diagnose, bench, budget, other):
    outcome = diagnose(bench.checkpoint("llava"), [asking("a cat"), *[other] * 99], "--backend", "onnx", *budget)
    assert (outcome.status, outcome.json["rows"]) == (3, 1)
    assert "99 " in outcome.json["summary"][1]
    assert "nothing to fix" not in outcome.out


@pytest.mark.parametrize(
    ("tower", "budget", "status"), [("healthy", (), 0), ("faulty", (), 1), ("faulty", ("--allow-kl", 1), 3)]
)
def test_a_vision_engine_is_tested_though_the_logs_pictures_are_left_out(
    diagnose, bench, tmp_path, tower, budget, status
):
    source = bench.checkpoint("llava")
    if tower == "faulty":
        source = changed(bench, "config.json", "vision_config.hidden_act", "relu")
    flags = ("--backend", "onnx", "--vision-engine", export_vision(source, tmp_path / "vision.onnx"), *budget)
    rows = [*(asking(f"a cat {at}") for at in range(10)), asking(image("https://pictures.example/a.png"), "what")]
    outcome = diagnose(bench.checkpoint("llava"), rows, *flags)
    assert (outcome.status, bool(outcome.json["causes"])) == (status, tower == "faulty")


ROWS = [asking(image(url(CAT)), "what is this"), asking("describe a cat")]


def test_with_no_dtype_a_float32_server_is_held_to_float32(diagnose, bench):
    bilinear = changed(bench, "processor_config.json", "image_processor.resample", 2)
    with serving(Engine(bilinear)) as address:
        outcome = diagnose(address, ROWS)
    assert (outcome.status, [cause["stage"] for cause in outcome.json["causes"]]) == (1, ["preprocess"])
    assert "it computes in float32" in " ".join(outcome.json["summary"])


def test_with_no_dtype_a_small_fault_is_not_taken_for_rounding(diagnose, bench):
    epsilon = changed(bench, "config.json", "text_config.rms_norm_eps", 1e-3)
    with serving(Engine(epsilon)) as address:
        unknown, known = diagnose(address, ROWS), diagnose(address, ROWS, "--dtype", "float32")
    assert (unknown.status, known.status) == (3, 1)
    assert "give it with --dtype" in " ".join(unknown.json["summary"])
    assert "nothing to fix" not in unknown.out


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_healthy_servers_dtype_is_established_from_its_odds(diagnose, bench, dtype):
    options = {"backend": "hf", "dtype": dtype, "vision_dtype": dtype, "threads": 1}
    with (
        llava_trt.load(bench.checkpoint("llava"), **options) as model,
        json_server(KINDS["openai"](model).handle) as at,
    ):
        outcome = diagnose(at, ROWS)
    assert outcome.status == 0, outcome.json["summary"]
    assert f"it computes in {dtype}." in " ".join(outcome.json["summary"])
