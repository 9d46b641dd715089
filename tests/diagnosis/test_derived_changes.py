"""Bugs that no list holds: the changes come from the model's settings, weights, modules and sequences."""

import json
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers

import llava_trt
from eval.diagnosis.own_bugs import BugBench, named_bugs
from eval.planted import reported
from eval.planted.cases import cases
from eval.planted.engine import Engine
from eval.planted.server import serving
from eval.planted.triggered import TRIGGERED, long_checkpoint, make_engine
from llava_trt.diagnosis.explain import catalogue, changes  # noqa: F401
from llava_trt.diagnosis.explain.derived import derived_entries
from llava_trt.diagnosis.explain.plain import Run
from llava_trt.diagnosis.explain.search import Search
from llava_trt.diagnosis.options import BUG_NAMES
from llava_trt.errors import UserError
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("searching")
CASES = {case.name: case for case in cases()}
ASKED = {"prompt": "what is this", "max_new_tokens": 8}


@pytest.fixture(scope="module")
def examiner(tmp_path_factory):
    return BugBench(tmp_path_factory.mktemp("derived"))


def loaded(checkpoint):
    return transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32).eval()


def test_every_name_can_be_ignored_and_is_in_the_manual(checkpoints):
    settings = {"template": None, "options": {}, "sampling": {}, "ends": []}
    names = {entry.name for entry in changes.ENTRIES}
    for folder in map(checkpoints, ("llava", "idefics3", "qwen2.5-vl")):
        with Run(loaded(folder), transformers.AutoProcessor.from_pretrained(folder), settings) as run:
            names |= {entry.name for entry in derived_entries(run)}
    table = re.findall(r"^\| [a-z, ]+ \| (`.*`) \|$", (Path(__file__).parents[2] / "docs/bugs.md").read_text(), re.M)
    assert names == set(BUG_NAMES) == set(re.findall("`(.*?)`", " ".join(table)))


@pytest.mark.parametrize(
    ("name", "stage", "words"),
    [
        ("each chunk starts at the first image row", "splice", "in each chunk of 16 tokens"),
        pytest.param(
            "red's statistics for every channel", "preprocess", "0.48145466, 0.48145466", marks=pytest.mark.peers
        ),
        pytest.param("the class token after the patches", "vision", "after the patches", marks=pytest.mark.peers),
        ("a penalty on the last 64 tokens", "sampling", "on the last 64 tokens"),
    ],
)
def test_a_reported_bug_is_named(examiner, name, stage, words):
    (cause,) = examiner.run(CASES[name]).result["causes"]
    assert (cause["stage"], words in cause["bug"]["description"]) == (stage, True)


def test_a_setting_is_named_with_both_values_and_its_script_reproduces_it(checkpoints, tmp_path):
    engine = Engine(checkpoint := checkpoints("llava"))
    engine.decoder.rotary_emb.inv_freq **= 1.5
    with serving(engine) as url:
        (cause,) = llava_trt.diagnose(url, output=tmp_path, reference=checkpoint, **ASKED)["causes"]
    assert cause["fix"].startswith(
        "Set text_config.rope_parameters.rope_theta to 10000 in the engine, in place of 1000000."
    )
    printed = subprocess.run([sys.executable, "reproduce.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    plain, changed, served = (line.partition(":")[2].strip() for line in printed.stdout.splitlines())
    assert plain != changed == served


def test_a_bug_is_named_whole_though_it_hides_that_the_engine_resizes_with_torchvision(examiner):
    engine = Engine(checkpoint := examiner.checkpoint("llava"))
    engine.image_processor = engine.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        checkpoint, backend="torchvision"
    )
    engine.decoder.rotary_emb.inv_freq **= 1.5
    with serving(engine) as url:
        result = llava_trt.diagnose(
            url, examiner.questions("plain"), reference=checkpoint, max_new_tokens=4, dtype="float32"
        )
    assert ([bug["name"] for bug in named_bugs(result)], result["search"]["whole"]) == (["rope"], True)
    assert "resized with torchvision" in " ".join(result["summary"])


@pytest.mark.parametrize("fault", ["setting", "weights"])
def test_a_family_with_no_code_of_its_own_is_searched(checkpoints, fault):
    model = loaded(checkpoint := checkpoints("gemma3"))
    for layer in model.get_decoder().layers:
        if fault == "setting":
            layer.self_attn.scaling = (2 * layer.self_attn.config.query_pre_attn_scalar) ** -0.5
        else:
            layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj
    [bug] = named_bugs(llava_trt.diagnose(model, reference=checkpoint, **ASKED))
    assert ("query_pre_attn_scalar" if fault == "setting" else "mlp.gate_proj with up_proj") in bug["description"]


def test_a_scaled_head_whose_logits_are_in_view_is_not_blamed_on_the_sampler(checkpoints):
    model = loaded(checkpoint := checkpoints("llava"))
    model.lm_head.weight.data *= 1.2
    (cause,) = llava_trt.diagnose(model, reference=checkpoint, **ASKED)["causes"]
    assert (cause["stage"], cause["bug"]["description"]) == ("language", "multiplies the logits by 1.2")


def test_a_near_miss_is_shown_and_no_stage_is_guessed(checkpoints, monkeypatch):
    rounds = Search._rounds
    monkeypatch.setattr(Search, "_rounds", lambda *arguments: islice(rounds(*arguments), 2))  # The rest take a minute.
    engine = Engine(checkpoint := checkpoints("llava"))
    engine.decoder.rotary_emb.inv_freq **= 1.5
    weight = engine.decoder.layers[0].mlp.up_proj.weight.data
    weight += 0.03 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    with serving(engine) as url:
        result = llava_trt.diagnose(url, reference=checkpoint, dtype="float32", **ASKED)
    summary = " ".join(result["summary"])
    assert (named_bugs(result), "probably" in summary) == ([], False)
    assert re.search(r"An engine that acts as if \S+rope_theta were .* explains \d+%", summary)


@pytest.mark.usefixtures("exploring")
def test_a_trigger_that_exploring_found_is_used_to_name_the_bug(examiner):
    [bug] = [one for one in TRIGGERED if "earlier pictures move" in one.title]
    with serving(make_engine(examiner, bug)) as url:
        result = llava_trt.diagnose(url, reference=long_checkpoint(examiner, bug.model), **ASKED)
    (cause,) = result["causes"]
    assert cause["bug"]["description"] == "moves every picture to the last user turn"
    assert cause["trigger"]
    assert "Your data never triggers it" in " ".join(result["summary"])


@pytest.mark.usefixtures("exploring")
@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("bilinear resize", "resize-filter"),
        ("repetition penalty on by default", "penalty"),
        pytest.param("image tokens all in the first row", "positions", marks=pytest.mark.peers),
        pytest.param("image rows never spliced in", "image-rows", marks=pytest.mark.peers),
    ],
)
def test_in_bfloat16_one_bug_is_named_and_is_the_only_cause(examiner, title, name):
    [bug] = [one for one in reported.practice.BUGS if one.title == title]
    options = {"reference": reported.checkpoint(examiner.folder / "reported", bug.model), "max_new_tokens": 12}
    with serving(reported.make_engine(examiner.folder / "reported", bug, "bfloat16")) as url:
        result = llava_trt.diagnose(url, examiner.questions("plain"), dtype="bfloat16", **options)
    assert [cause["bug"] and cause["bug"]["name"] for cause in result["causes"]] == [name]


class TestIgnoring:
    @pytest.fixture
    def diagnose(self, examiner, cli, tmp_path):
        def run(*names, flags=()):
            checkpoint = examiner.checkpoint("quiz")
            engine = CASES["the reply is stripped"].engine(checkpoint)
            for name in names:
                CASES[name].bugs[0].plant(engine, **CASES[name].parameters[0])
            (log := tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"prompt": f"pick {n}"}) for n in range(6)))
            with serving(engine) as url:
                given = ("--reference", checkpoint, "--data", log, "--max-new-tokens", 4, "--search-seconds", 20)
                return cli("diagnose", url, *given, "--ignore", "stripped-space", "-o", tmp_path / "report", *flags)

        return run

    def test_an_accepted_bug_is_reported_and_passes_a_budget(self, diagnose):
        outcome = diagnose()
        assert (outcome.status, "strips whitespace" in outcome.out, "You accept it" in outcome.out) == (0, True, True)
        assert diagnose(flags=("--allow-flips", 0)).status == 0

    @pytest.mark.parametrize("other", ["two BOS tokens", "coarsely rounded weights"])
    def test_the_rest_is_still_judged(self, diagnose, other):
        assert diagnose(other).status == 1

    @pytest.mark.usefixtures("exploring")
    def test_another_fault_of_the_same_stage_is_not_accepted_with_it(self, examiner):
        engine = CASES["the reply is stripped"].engine(checkpoint := examiner.checkpoint("quiz"))
        engine.outgoing = lambda job: job.text + "!" * bool(job.streamed and job.finish_reason)
        with serving(engine) as url:
            result = llava_trt.diagnose(url, reference=checkpoint, ignore=["stripped-space"], explore=150)
        assert (result["verdict"], result["conditions"]["a stream"]) == ("drift", "differs")

    @pytest.mark.usefixtures("exploring")
    def test_a_stale_cache_is_not_accepted_with_it(self, examiner):
        engine = CASES["the reply is stripped"].engine(checkpoint := examiner.checkpoint("quiz"))
        read, cached = engine.read_images, {}
        engine.read_images = lambda files: read([cached.setdefault((len(one), one[:256]), one) for one in files])
        with serving(engine) as url:
            result = llava_trt.diagnose(url, reference=checkpoint, ignore=["stripped-space"])
        assert (result["verdict"], result["conditions"]["a file that starts like an earlier one"]) == (
            "drift",
            "differs",
        )

    @pytest.mark.parametrize(
        ("options", "words"),
        [({"ignore": ["spaces"]}, "no bug's name"), ({"ignore": ["rope"], "search_seconds": 0}, "needs the search")],
    )
    def test_what_cannot_be_honoured_is_refused(self, checkpoints, options, words):
        with pytest.raises(UserError, match=words):
            llava_trt.diagnose(checkpoints("llava"), images=[tiny.picture()], **ASKED, **options)
