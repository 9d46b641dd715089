"""Exploring, on the plain server of `eval/` with bugs from public reports, and on engines in this process."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch

import llava_trt
from eval.diagnosis import triggers as benchmark
from eval.diagnosis.own_bugs import BugBench
from eval.planted.engine import Engine
from eval.planted.server import serving
from eval.planted.triggered import TRIGGERED, long_checkpoint, make_engine
from eval.planted.triggered.client import ask
from llava_trt.errors import UserError
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("exploring")


@pytest.fixture(scope="module")
def bugs(tmp_path_factory):
    return BugBench(tmp_path_factory.mktemp("exploring"))


@pytest.fixture(scope="module")
def checkpoint(bugs):
    return long_checkpoint(bugs, "llava")


def bug(words):
    [found] = [one for one in TRIGGERED if words in one.title]
    return found


def counting(engine):
    asked, prepare = [], engine.prepare
    engine.prepare = lambda *request: asked.append(request) or prepare(*request)
    return asked


def write_log(path, **settings):
    rows = [{"messages": [{"role": "user", "content": text}], **settings} for text in ("Hello there", "Name a colour")]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_a_healthy_server_agrees_in_every_family_and_is_told_the_number_of_requests(checkpoint, caplog, tmp_path):
    with serving(Engine(checkpoint)) as url, caplog.at_level(logging.INFO, "llava_trt"):
        result = llava_trt.diagnose(url, output=tmp_path, reference=checkpoint)
    found = json.loads((tmp_path / "measurements.json").read_text())
    agreeing = [one for one in found["conditions"] if one["status"] == "agrees"]
    assert (result["verdict"], "differs" in result["conditions"].values()) == ("match", False)
    assert {one["family"] for one in agreeing} == {"picture", "conversation", "length", "state", "reply"}
    assert len(agreeing) >= len(found["conditions"]) - 4
    announced = int(re.search(r"about (\d+) small requests", caplog.text)[1])
    assert 0.7 * announced < found["explored"] < 1.3 * announced
    assert "<td>a stream</td>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "reference", "description"),
    [
        ("first 4 and last", True, "It fails from 2,049 tokens on."),
        ("earlier pictures move", True, "It fails only with a picture in an earlier turn."),
        ("prefill chunk", True, "It fails with a picture across token 512, at a prompt of"),
        ("last token runs twice", True, "It fails only with a repeated request."),
        ("top-p before", False, "It fails only with both top_p and a temperature."),
        ("start of a stop string", False, "It fails only with a stop string in a stream."),
        ("transparent colour", False, "It fails only with a PNG file's transparent colour."),
    ],
)
def test_a_reported_bug_is_found_and_shrunk_and_its_script_tells(bugs, tmp_path, words, reference, description):
    outcome = benchmark.run(bugs, bug(words), tmp_path, reference=reference)
    [cause] = outcome.result["causes"]
    assert (outcome.mark, outcome.statuses) == (benchmark.FOUND, (1, 0))
    assert cause["trigger"]["description"].startswith(description)
    assert all(
        "messages" in json.loads((tmp_path / cause["trigger"][name]).read_text()) for name in ("request", "neighbour")
    )
    assert benchmark.script_status(tmp_path / cause["trigger"]["script"], "http://127.0.0.1:1/v1") == 125


def test_a_fault_that_the_data_never_triggers_says_so_and_breaks_no_budget(bugs, checkpoint, cli, tmp_path):
    flags = ("--reference", checkpoint, "--data", write_log(tmp_path / "log.jsonl"), "--max-new-tokens", 4)
    with serving(make_engine(bugs, bug("later system turns"))) as url:
        outcome = cli("diagnose", url, *flags, "-o", tmp_path / "report")
        assert (outcome.status, "Your data never triggers it" in outcome.out) == (1, True)
        assert cli("diagnose", url, *flags, "-o", tmp_path / "gate", "--allow-flips", 0, "--explore", 60).status == 0
        assert cli("diagnose", url, *flags, "-o", tmp_path / "none", "--explore", 0).status == 0
        again = llava_trt.diagnose(url, recheck=tmp_path / "report")
        unasked = llava_trt.diagnose(url, recheck=tmp_path / "report", explore=0)
    assert (again["recheck"][0]["now"], unasked["recheck"][0]["now"]) == ("still there", "unclear")
    assert len(again["conditions"]) < 8
    with serving(Engine(checkpoint)) as url:
        assert llava_trt.diagnose(url, recheck=tmp_path / "report")["recheck"][0]["now"] == "gone"
        assert cli("diagnose", url, *flags, "-o", tmp_path / "report", "--explore", 0).status == 0
    assert not list((tmp_path / "report").rglob("trigger-*")), "an earlier report's files do not stay"


def test_the_bound_on_requests_holds_and_each_family_gets_a_turn(checkpoint, tmp_path):
    asked = counting(engine := Engine(checkpoint))
    with serving(engine) as url:
        llava_trt.diagnose(url, output=tmp_path, explore=30)
    tried = json.loads((tmp_path / "measurements.json").read_text())["conditions"]
    assert len(asked) <= 30 + 1, "one more finds out what the server offers"
    assert {one["family"] for one in tried if one["status"] == "agrees"} >= {
        "picture",
        "conversation",
        "length",
        "state",
    }
    assert any("limit on requests" in one["detail"] for one in tried)


def test_no_request_is_longer_than_the_stated_limit(checkpoint):
    lengths, engine = [], Engine(checkpoint)
    engine.context, engine.recall = 700, lambda prepared: lengths.append(len(prepared.input_ids)) or prepared
    with serving(engine) as url:
        result = llava_trt.diagnose(url)
    assert 600 < max(lengths) < 700
    assert "refused" not in result["conditions"].values()


def test_with_no_reference_garbage_is_no_pass_and_the_served_checkpoint_is_suggested(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr("eval.planted.server.MODEL_NAME", "someone/their-model")
    with serving(Engine(checkpoint)) as url:  # Random weights write broken characters.
        result = llava_trt.diagnose(url, output=tmp_path)
    assert (result["verdict"], result["causes"], result["reference"]) == ("inconclusive", [], None)
    assert result["degenerate"]
    assert set(result["stages"].values()) == {"not checked"}
    assert any("--reference someone/their-model" in line for line in result["summary"])
    assert "against itself" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("setting", ["temperature", "top_k", "top_p", "min_p", "presence_penalty", "seed"])
def test_a_setting_that_is_ignored_is_a_finding(checkpoint, monkeypatch, setting):
    from eval.planted import server as bug_server

    def without(request):
        idle = (
            {"temperature": min(request.get("temperature", 0) * 9, 1)} if setting == "temperature" else {setting: None}
        )
        return jobs(request | idle)

    jobs = bug_server._jobs
    monkeypatch.setattr(bug_server, "_jobs", without)
    with serving(Engine(checkpoint)) as url:
        result = llava_trt.diagnose(url, dtype="float32")
    name = {"temperature": "temperature 0.5", "seed": "the same seed"}.get(setting, setting)
    assert [one for one, status in result["conditions"].items() if status == "differs"] == [name]
    assert [cause["stages"] for cause in result["causes"]] == [["sampling"]]


def test_a_setting_that_is_refused_is_no_finding(checkpoint, monkeypatch):
    from eval.planted import server as bug_server

    monkeypatch.setattr(bug_server, "_FIELDS", bug_server._FIELDS - {"top_k", "min_p", "repetition_penalty"})
    with serving(Engine(checkpoint)) as url:
        result = llava_trt.diagnose(url, dtype="float32")
    assert [result["conditions"][name] for name in ("top_k", "min_p", "top_p")] == ["refused", "refused", "agrees"]
    assert not result["causes"]


@pytest.mark.parametrize(
    ("fault", "gap"), [("empty", "empty replies"), ("crashes", "one picture, on which"), ("few", "any condition of")]
)
def test_with_no_reference_a_run_that_showed_little_is_no_pass(checkpoint, fault, gap):
    engine = Engine(checkpoint)
    engine.text = lambda reply: "" if fault == "empty" else " ".join(f"w{token}" for token in reply)
    if fault == "crashes":
        engine.features = lambda _: 1 / 0
    with serving(engine) as url:
        result = llava_trt.diagnose(url, retries=0, explore=12 if fault == "few" else None)
    assert result["verdict"] == "inconclusive"
    assert any(gap in line for line in result["not_checked"])


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_logged_stop_string_is_honoured_and_an_engine_that_ignores_it_changes_answers(checkpoint, tmp_path, logprobs):
    with serving(Engine(checkpoint)) as url:
        text = ask(url, messages=[{"role": "user", "content": "Hello there"}], max_tokens=24)[0]
        stop = next(letter for letter in text[2:] if letter != "\ufffd" and letter.strip() and text.index(letter) > 1)
        log = write_log(tmp_path / "log.jsonl", stop=stop, stream=True, max_tokens=24)
        healthy = llava_trt.diagnose(url, log, reference=checkpoint, explore=0)
    assert (healthy["verdict"], list(healthy["conditions"].values())) == ("match", ["agrees"])
    assert not any("set aside" in line for line in healthy["summary"])
    engine = Engine(checkpoint)
    engine.outgoing = lambda job: engine.text(job.reply) if job.finish_reason else ""
    with serving(engine, logprobs) as url:
        faulty = llava_trt.diagnose(url, log, reference=checkpoint, explore=0, allow_flips=0)
    assert (faulty["verdict"], faulty["gate"]["passed"], faulty["unexplained"]) == ("drift", False, 0)
    assert "detokenize" in faulty["causes"][0]["stages"]


def test_a_request_of_the_users_is_shrunk_where_none_of_ours_fails(checkpoint, tmp_path):
    engine, words = Engine(checkpoint), "It is a fine day for a walk. " * 4 + "Zebra" + " And so it goes on." * 12
    render = engine.render
    engine.render = lambda *request: render(*request).replace("Zebra", "Z")
    turns = [("system", "Be kind."), ("user", "Hello"), ("assistant", "Hi"), ("user", words)]
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    with serving(engine) as url:
        result = llava_trt.diagnose(url, log, tmp_path / "report", reference=checkpoint, max_new_tokens=8)
    [cause] = result["causes"]
    [turn] = json.loads((tmp_path / "report" / cause["trigger"]["request"]).read_text())["messages"]
    assert turn["content"].endswith("Zebra")


@pytest.mark.parametrize("backend", ["hf", "onnx"])
def test_our_own_engines_agree_under_every_condition_that_they_can_be_asked(models, backend):
    result = llava_trt.diagnose(models("llava", backend))
    assert (result["verdict"], result["causes"]) == ("match", [])
    assert {result["conditions"][name] for name in ("top_p", "a stop string", "two pictures")} == {"agrees"}
    assert result["conditions"]["a stream"] == "not tried"


def test_a_stage_of_the_callers_that_fails_on_tall_pictures_is_found(models):
    model = models("llava", "hf")
    preprocess = model.pipeline.preprocess

    def lays_flat(image, *more, **options):
        return preprocess(image.rotate(90, expand=True) if image.height > 3 * image.width else image, *more, **options)

    result = llava_trt.diagnose(model.replace(preprocess=lays_flat), prompt="What is this?", images=[tiny.picture()])
    assert result["conditions"]["a tall picture"] == "differs"
    assert [cause["stage"] for cause in result["causes"]] == ["preprocess"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"explore": 0}, "leaves nothing to do"),
        ({"tiling": False}, "needs a reference"),
        ({"prompt": "Hello"}, "need a reference"),
        ({"allow_flips": 1, "reference": "x"}, "needs requests of yours"),
        ({"limit": 1, "reference": "x"}, "needs requests of yours"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, words):
    with pytest.raises(UserError, match=words):
        llava_trt.diagnose("http://127.0.0.1:1/v1", **options)


def test_a_pass_with_no_exploring_lists_what_that_leaves_out(checkpoint):
    with serving(Engine(checkpoint)) as url:
        gaps = llava_trt.diagnose(url, reference=checkpoint, dtype="float32", explore=0)["not_checked"]
    assert "streaming, stop strings and sampling at a temperature above 0, which were not explored" in gaps
    assert "prompts and replies longer than these, which were not explored" in gaps


def test_with_no_folder_a_trigger_names_no_file(bugs):
    with serving(make_engine(bugs, bug("top-p before"))) as url:
        result = llava_trt.diagnose(url, dtype="float32")
    assert [cause["trigger"]["request"] for cause in result["causes"]] == [None]
    assert ".json" not in " ".join(result["summary"])


def test_ctrl_c_with_no_reference_writes_what_is_known(checkpoint, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("llava_trt.diagnosis.explore.explorer.Explorer._settle", interrupt)
    with serving(Engine(checkpoint)) as url, pytest.raises(KeyboardInterrupt):
        llava_trt.diagnose(url, output=tmp_path)
    assert json.loads((tmp_path / "diagnosis.json").read_text())["verdict"] == "inconclusive"


def test_an_engine_that_samples_at_temperature_0_is_not_blamed_for_its_streams_or_stop_strings(checkpoint):
    engine = Engine(checkpoint)
    engine.sampling = lambda job: replace(job.sampling, temperature=job.sampling.temperature or 1)
    with serving(engine) as url:
        result = llava_trt.diagnose(url, reference=checkpoint, dtype="float32")
    assert [cause["stages"] for cause in result["causes"]] == [["sampling"]]
    assert "differs" not in (result["conditions"][name] for name in ("a stream", "a stop string", "a token limit"))


@pytest.mark.peers
@pytest.mark.usefixtures("searching")
def test_a_bug_in_the_replys_positions_is_one_cause(checkpoint):
    engine = Engine(checkpoint)
    engine.positions = lambda is_image, prompt: (at := torch.arange(len(is_image))) - prompt * (at >= prompt)
    with serving(engine) as url:
        result = llava_trt.diagnose(url, reference=checkpoint, dtype="float32", search_seconds=60)
    assert result["conditions"]["a reply and its continuation"] == "differs"
    assert [cause["bug"] and cause["bug"]["name"] for cause in result["causes"]] == ["positions"]
