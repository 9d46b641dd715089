"""Naming the bug: a sample of eval/diagnosis/own_bugs.py's examination, and what a report then holds."""

import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from eval.diagnosis.own_bugs import BugBench, named_bugs
from eval.planted.cases import cases
from eval.planted.engine import Engine
from eval.planted.server import serving
from llava_trt import diagnose
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.report.fields import result as result_of
from llava_trt.diagnosis.verdict import judge

pytestmark = pytest.mark.usefixtures("searching")
CASES = {case.name: case for case in cases()}


@pytest.fixture(scope="module")
def examiner(tmp_path_factory):
    return BugBench(tmp_path_factory.mktemp("bugs"))


@pytest.mark.parametrize(
    "name",
    [
        "EXIF ignored + the reply is stripped",
        pytest.param("the template's system turn lost + a minimum length", marks=pytest.mark.peers),
        "BGR from OpenCV + the final norm applied at the tap",
        pytest.param("an image takes one position", marks=pytest.mark.peers),
    ],
)
def test_bugs_behind_a_plain_server_are_named(examiner, name):
    outcome = examiner.run(CASES[name])
    assert (outcome.mark, outcome.result["unexplained"]) == ("named and reproduced", 0)
    assert outcome.result["search"]["requests"] <= 32


def test_a_value_that_no_guess_has_is_fitted(examiner):
    outcome = examiner.run(replace(CASES["another RoPE base"], parameters=({"base": 73_000},)))
    assert [bug["description"] for bug in named_bugs(outcome.result)] == [
        "acts as if text_config.rope_parameters.rope_theta were 73000, where config.json has 10000"
    ]


@pytest.mark.peers
def test_a_penalty_that_the_first_probe_only_bounds_is_narrowed(examiner):
    outcome = examiner.run(replace(CASES["a hidden repetition penalty"], parameters=({"penalty": 1.9},)))
    assert outcome.mark == "named and reproduced"
    assert outcome.result["search"]["requests"] <= 32


def test_two_bugs_with_the_same_output_are_both_named_and_neither_claimed(examiner):
    (cause,) = examiner.run(CASES["logits scaled"]).result["causes"]
    assert (cause["bug"], set(cause["candidates"])) == (None, {"logit-scale", "logprob-temperature"})


def test_a_bug_outside_the_catalogue_gets_no_name(examiner, tmp_path):
    outcome = examiner.run(CASES["the reply in lower case"], tmp_path)
    assert (outcome.mark, named_bugs(outcome.result)) == ("unnamed", [])
    assert "stripped-space" in outcome.result["search"]["ruled_out"]
    assert not (tmp_path / "reproduce.py").exists()


def test_the_search_keeps_to_its_time(examiner):
    result = examiner.run(CASES["coarsely rounded weights"], search_seconds=0.5).result
    assert (result["search"]["out_of_time"], named_bugs(result)) == (True, [])
    assert "--search-seconds" in " ".join(result["summary"])


@pytest.mark.parametrize(("name", "seconds"), [("healthy quiz in float32", 300), ("two BOS tokens", 0)])
def test_no_search_runs_for_a_healthy_server_or_with_no_time(examiner, name, seconds):
    assert examiner.run(CASES[name], search_seconds=seconds).result["search"] is None


@pytest.mark.peers
def test_a_shown_tensor_is_fitted_directly(bench):
    def shifted(right):
        class Shifted:
            def __getattr__(self, name):
                return getattr(right, name)

            def __call__(self, image):
                pixels = right(image)
                return replace(pixels, values=pixels.values * 1.25 + 0.1)

        return Shifted()

    result = bench.diagnose(bench.replaced(preprocess=shifted), search_seconds=60)
    assert [bug["name"] for bug in named_bugs(result)] == ["normalisation"]


@pytest.mark.peers
def test_one_prompt_is_enough(examiner):
    checkpoint = examiner.checkpoint("quiz")
    with serving(CASES["two BOS tokens"].engine(checkpoint)) as url:
        result = diagnose(url, prompt="what is this", reference=checkpoint, dtype="float32", max_new_tokens=4)
    assert [(bug["name"], bug["reproduces"]["of"]) for bug in named_bugs(result)] == [("prompt-tokens", 3)]


def test_the_report_shows_the_bugs_and_its_script_reproduces_them(examiner, tmp_path, page):
    result = examiner.run(CASES["a bilinear resize + two BOS tokens"], tmp_path).result
    assert "acts as if resample were 2 (bilinear)" in " ".join(result["summary"][:7])
    assert "bilinear" in (tmp_path / "bug-report.md").read_text()

    page.goto((tmp_path / "report.html").as_uri())
    assert [cell.strip() for cell in page.locator(".tokens .differs").all_text_contents()] == ["", "<s>"]
    assert page.locator("figure.crop img").count() == 2

    blocked = "import runpy, sys; sys.modules['llava_trt'] = None; runpy.run_path('reproduce.py')"
    printed = subprocess.run([sys.executable, "-c", blocked], cwd=tmp_path, capture_output=True, text=True, check=True)
    plain, changed, engine = (line.partition(":")[2].strip() for line in printed.stdout.splitlines())
    assert plain != changed == engine

    saved = Measurements.model_validate_json((tmp_path / "measurements.json").read_text())
    assert result_of(saved, judge(saved))["causes"] == json.loads(json.dumps(result["causes"]))


def test_an_ignored_rotation_is_named_in_an_engine_that_drops_alpha(examiner):
    engine = Engine(checkpoint := examiner.checkpoint(CASES["EXIF ignored"].model))
    engine.read_images = lambda files: [
        Image.fromarray(np.array(Image.open(io.BytesIO(x)).convert("RGB"))) for x in files
    ]
    with serving(engine) as url:
        data = examiner.questions(CASES["EXIF ignored"].pictures)
        result = diagnose(url, data, reference=checkpoint, dtype="float32", max_new_tokens=4)
    assert "drops alpha" in result["summary"][-1]
    assert [bug["name"] for bug in named_bugs(result)] == ["exif-ignored"]
