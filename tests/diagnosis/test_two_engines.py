"""Another engine, or a recording of one, as the reference."""

import json
import math
import subprocess
import sys

import pytest
import torch

import llava_trt
from eval.diagnosis.own_bugs import BugBench
from eval.planted.cases import cases
from eval.planted.engine import Engine
from eval.planted.server import serving
from eval.planted.triggered import TRIGGERED, long_checkpoint, make_engine
from llava_trt.diagnosis.arguments import sort_arguments
from llava_trt.diagnosis.explore.rules import Reply, Step
from llava_trt.diagnosis.peer.replies import Pair
from llava_trt.errors import UserError
from tests.stand_ins.servers import stand_in_server

CASES = {case.name: case for case in cases()}
FEW = {"limit": 3, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def bugs(tmp_path_factory):
    return BugBench(tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def healthy(bugs):
    with serving(Engine(bugs.checkpoint("llava"))) as url:
        yield url


@pytest.fixture(scope="module")
def folders(bugs):
    flavours = {"float32": {}, "int4": {"weights": "int4"}}
    for name, options in flavours.items():
        llava_trt.build(bugs.checkpoint("llava"), bugs.folder / name, backend="onnx", **options)
    return {name: bugs.folder / name for name in flavours}


def triggered(words):
    [found] = [one for one in TRIGGERED if words in one.title]
    return found


def against(reference, engine, bugs, **options):
    with serving(engine) as url:
        return llava_trt.diagnose(url, bugs.questions("plain"), reference=reference, **FEW | options)


def test_an_engine_in_16_bits_passes_once_its_dtype_is_known(bugs, healthy):
    engine = Engine(bugs.checkpoint("llava"), "bfloat16")
    unknown, known = (against(healthy, engine, bugs, **dtype) for dtype in ({}, {"dtype": "bfloat16"}))
    assert (unknown["verdict"], "--dtype" in " ".join(unknown["not_checked"])) == ("inconclusive", True)
    assert known["verdict"] in ("match", "noise"), known["summary"]


@pytest.mark.parametrize(
    ("fault", "stage", "name"),
    [
        ("coarsely rounded weights", "language", None),
        ("two BOS tokens", "prompt", None),
        ("red's statistics for every channel", "preprocess", None),
        ("a penalty on the last 64 tokens", "sampling", "penalty"),
    ],
)
def test_a_difference_is_placed_and_neither_side_is_called_wrong(bugs, healthy, tmp_path, fault, stage, name):
    result = against(healthy, CASES[fault].engine(bugs.checkpoint("llava")), bugs, dtype="float32", output=tmp_path)
    assert result["verdict"] == "drift"
    assert all(stage in cause["stages"] for cause in result["causes"]), result["summary"]
    assert [cause["bug"]["name"] for cause in result["causes"] if cause["bug"]] == [name] * bool(name)
    said = " ".join(result["summary"])
    assert "What differs" in said
    assert not [word for word in ("wrong", "fault", "transformers") if word in said.replace("default", "")]
    assert "transformers'" not in (tmp_path / "report.html").read_text()


def test_a_stripped_space_is_named(bugs):
    checkpoint = bugs.checkpoint("quiz")
    with serving(Engine(checkpoint)) as url:
        result = against(url, CASES["the reply is stripped"].engine(checkpoint), bugs, dtype="float32")
    assert [(cause["stage"], cause["bug"]["name"]) for cause in result["causes"]] == [("detokenize", "stripped-space")]


def test_other_tokens_are_spelt_out_and_the_engine_is_given_the_reference_s(bugs, models):
    model = models("llava")

    def with_second_start(conversation, layouts):
        prompt = model.pipeline.prompt(conversation, layouts)
        spans = tuple((start + 1, stop + 1) for start, stop in prompt.image_spans)
        return type(prompt)(prompt.token_ids[:1] + prompt.token_ids, spans)

    with (
        stand_in_server("vllm", model) as right,
        stand_in_server("vllm", model.replace(prompt=with_second_start)) as url,
    ):
        result = llava_trt.diagnose(url, bugs.questions("plain"), reference=right, dtype="float32", **FEW)
    [cause] = result["causes"]
    assert (cause["stage"], cause["bug"]["description"].startswith("adds '<s>' at position")) == ("prompt", True)
    assert (cause["restores"], result["stages"]["language"]) == (result["flips"], "agrees")
    assert result["flips"]


def test_two_engine_folders_are_compared_without_torch(bugs, folders):
    program = (
        "import json, sys, llava_trt\n"
        "results = [llava_trt.diagnose(one, sys.argv[1], reference=sys.argv[2], limit=2, max_new_tokens=6, explore=30)"
        " for one in sys.argv[2:]]\n"
        "results = [[one['verdict'], [cause['stage'] for cause in one['causes']]] for one in results]\n"
        "print(json.dumps([results, 'torch' in sys.modules]))"
    )
    words = [sys.executable, "-c", program, bugs.questions("plain"), *folders.values()]
    printed = subprocess.run(words, capture_output=True, text=True, check=False)
    assert json.loads(printed.stdout or "null") == [[["match", []], ["drift", ["language"]]], False], printed.stderr


def test_embeddings_tell_a_picture_s_stages_from_the_language_model(bugs, folders, models):
    model = models("llava")
    spoilt = model.replace(projector=lambda *given: 1.5 * model.pipeline.projector(*given))
    [cause] = llava_trt.diagnose(spoilt, bugs.questions("plain"), reference=folders["float32"], **FEW)["causes"]
    assert ("projector" in cause["stages"], "language" in cause["stages"]) == (True, False)


@pytest.mark.usefixtures("exploring")
class TestExploring:
    def test_what_the_reference_does_too_is_no_difference(self, bugs):
        bug = triggered("top-p before")
        with serving(make_engine(bugs, bug)) as first, serving(make_engine(bugs, bug)) as second:
            assert llava_trt.diagnose(second, reference=first, dtype="float32")["verdict"] == "match"

    def test_an_engine_that_refuses_what_the_reference_answers_does_not_pass(self, bugs, healthy):
        engine = Engine(bugs.checkpoint("llava"))
        read = engine.read_images
        engine.read_images = lambda files: read(files[:1])
        with serving(engine) as url:
            result = llava_trt.diagnose(url, reference=healthy, dtype="float32")
        assert result["verdict"] == "inconclusive"
        assert "two pictures, which the reference answers" in " ".join(result["not_checked"])

    def test_a_recording_finds_a_bug_that_needs_a_trigger(self, bugs, cli, tmp_path):
        bug, flags = triggered("earlier pictures move"), ("--traces", tmp_path / "before", "--dtype", "float32")
        with serving(Engine(long_checkpoint(bugs, bug.model))) as url:
            assert cli("diagnose", url, "--record-only", *flags).status == 0
            assert cli("diagnose", url, "--record-only", *flags).status == 2
        with serving(Engine(long_checkpoint(bugs, bug.model))) as url:
            same = cli("diagnose", url, *flags, "-o", tmp_path / "report", "--json").json
        with serving(make_engine(bugs, bug)) as url:
            assert "no --sweep" in cli("diagnose", url, *flags, "--sweep", "-o", tmp_path / "report").err
            changed = cli("diagnose", url, *flags, "-o", tmp_path / "report", "--json").json
        name = "a picture in an earlier turn"
        assert (same["verdict"], same["conditions"][name], same["conditions"]["a system turn"]) == (
            "match",
            *["agrees"] * 2,
        )
        assert (changed["verdict"], changed["conditions"][name]) == ("drift", "differs")


def test_odds_with_no_token_in_common_are_far_apart():
    def reply(first):
        top = [(f"{first + at:04x}", math.log(0.9 / 2 ** (at + 1))) for at in range(20)]
        return Reply(str(first), "length", 1, 1, [Step(*top[0], top)])

    assert Pair(reply(0), reply(100)).least_kl()[0][0] > 5


def test_a_server_that_lists_one_token_makes_no_close_call():
    one, two = (Reply(text, "length", 1, 1, [Step(text, -0.1, [(text, -0.1)])]) for text in ("61", "62"))
    assert Pair(one, two).leads == (math.inf, math.inf)


def test_a_budget_holds_against_a_recording_and_states_its_bound(bugs, healthy, tmp_path):
    options = {"traces": tmp_path / "before", "dtype": "float32", **FEW}
    llava_trt.diagnose(healthy, data := bugs.questions("plain"), record_only=True, **options)
    with serving(CASES["coarsely rounded weights"].engine(bugs.checkpoint("llava"))) as url:
        loose, tight = (llava_trt.diagnose(url, data, allow_kl=most, **options) for most in (5, 1e-6))
        more = llava_trt.diagnose(url, data, allow_flips=100, allow_kl=5, **options | {"limit": 4})
    assert (loose["gate"]["passed"], tight["gate"]["passed"], more["gate"]["passed"]) == (True, False, None)
    assert "the mean KL is at least" in loose["summary"][1]
    assert "not in the recording" in " ".join(more["not_checked"])


@pytest.mark.parametrize("seed", range(5))
def test_the_kl_of_the_likeliest_tokens_is_a_lower_bound(seed):
    odds = (3 * torch.randn(2, 200, generator=torch.Generator().manual_seed(seed))).cumsum(0).log_softmax(-1).double()
    tops = (
        [(f"{token:04x}", value) for value, token in zip(*(one.tolist() for one in row.topk(20)), strict=True)]
        for row in odds
    )
    [(least, _)] = Pair(*(Reply("", "length", 1, 1, [Step(*top[0], top)]) for top in tops)).least_kl()
    whole = float(odds[0].exp() @ (odds[0] - odds[1]))
    assert whole / 4 < least <= whole + 1e-5


@pytest.mark.parametrize("option", [{"ignore": ["rope"]}, {"controls": 2}, {"tiling": False}, {"traces": "x"}])
def test_what_needs_transformers_is_refused(healthy, option):
    with pytest.raises(UserError, match="Leave"):
        llava_trt.diagnose(healthy, reference=healthy, **option)


def test_a_key_goes_only_to_the_server_that_it_was_given_for():
    arguments = sort_arguments("http://127.0.0.1:1", None, "http://127.0.0.1:2", None, {"api_key": "k", "timeout": 5})
    assert (arguments.own_options["api_key"], arguments.reference_server) == ("k", {"timeout": 5})
