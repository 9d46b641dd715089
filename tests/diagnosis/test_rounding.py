"""Servers in 16 bits, and servers that give no log-probabilities. They share no code with the diagnosis."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import llava_trt
from eval.diagnosis.own_bugs import BugBench, named_bugs
from eval.diagnosis.rounding import healthy_cases, span_mark
from eval.planted.bench import Subject
from eval.planted.cases import cases
from eval.planted.engine import Engine
from eval.planted.server import serving
from llava_trt.numerics.floor import NoiseFloor, least_seen
from tests.support.tiers import quick_only

FLOOR = NoiseFloor(1, 0)
HEALTHY = {case.name: case for case in healthy_cases()}
FAULTY = {case.name: case for case in cases()}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    return BugBench(tmp_path_factory.mktemp("servers"))


@pytest.mark.parametrize(
    ("multiples", "judgement"),
    [
        ([2.9], "noise"),
        ([5], "unclear"),
        ([11], "fault"),
        ([4] * 4, "fault"),
        ([1] * 200 + [4], "noise"),
        ([1] * 200 + [100], "fault"),
        ([1, float("nan")], "fault"),
    ],
)
def test_evidence_adds_up(multiples, judgement):
    assert FLOOR.judge_multiples(multiples) == judgement


@pytest.mark.parametrize("requests", [3, 30, 1000])
def test_more_requests_do_not_make_rounding_a_fault(requests):
    runs = np.random.default_rng(0).lognormal(0, 0.4, (300, requests))
    judgements = [FLOOR.judge_multiples(run.tolist()) for run in runs]
    assert "fault" not in judgements
    assert judgements.count("unclear") <= 3


def test_more_requests_would_show_a_smaller_fault():
    assert least_seen([1] * 24) < least_seen([1] * 3) < least_seen([1])


NAMES = [
    "llava bfloat16 eager",
    "llava float32 sdpa no-logprobs no-dtype",
    "idefics3 float16 eager no-dtype",
    "experts bfloat16 eager",
    "idefics3 bfloat16 eager no-logprobs",
]


@pytest.mark.parametrize("name", quick_only(NAMES, NAMES[:2]))
def test_a_healthy_server_passes_and_says_what_that_is_worth(servers, name):
    result = servers.run(HEALTHY[name], limit=6).result
    assert result["verdict"] in ("match", "noise"), result["summary"]
    evidence, said = result["evidence"], " ".join(result["summary"])
    assert evidence["tokens"] >= evidence["requests"] >= 6
    assert 0 < evidence["sensitivity"] < 1
    assert f"This rests on {evidence['tokens']:,} tokens" in said
    assert ("on their text alone" in said) == (not HEALTHY[name].logprobs)


def test_replies_alone_are_worth_less_than_odds(servers):
    with_odds, without = (servers.run(HEALTHY[f"llava float32 sdpa{end}"], limit=2) for end in ("", " no-logprobs"))
    assert 100 * with_odds.result["evidence"]["sensitivity"] < without.result["evidence"]["sensitivity"]


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("linear RoPE scaling", {"dtype": "bfloat16", "attention": "eager"}),
        ("a decoder layer skipped", {"dtype": "bfloat16", "logprobs": False}),
        ("coarsely rounded weights", {"logprobs": False}),
    ],
)
def test_a_fault_gets_a_span_that_holds_its_stage(servers, name, served):
    outcome = servers.run(replace(FAULTY[name], **served), limit=4)
    assert span_mark(outcome) == "found", outcome.result["summary"]
    assert "This rests on" not in " ".join(outcome.result["summary"])


def cut_short(engine):
    ended = engine.ended
    engine.ended = lambda reply: len(reply) >= 4 or ended(reply)


def garble_some(engine):
    """After the right letter, on prompts that are not the first to be looked into."""
    text = engine.text
    engine.text = lambda reply: text(reply) + ". lorem dolor" * ("is this a cat" in str(engine.job.messages))


@pytest.mark.parametrize(("model", "spoil"), [("llava", cut_short), ("quiz", garble_some)])
def test_with_no_odds_a_reply_s_whole_text_and_its_end_are_evidence(servers, model, spoil):
    spoil(engine := Engine(servers.checkpoint(model)))
    with serving(engine, logprobs=False) as url:
        options = {"reference": engine.checkpoint, "dtype": "float32", "max_new_tokens": 4}
        result = llava_trt.diagnose(url, servers.questions("plain"), **options)
    assert (result["verdict"], result["flips"]) == ("drift", 0), result["summary"]


def test_sound_requests_do_not_dilute_one_that_is_far_off():
    assert FLOOR.judge_multiples([1] * 500 + [12], worst=(12, FLOOR)) == "fault"


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize(("scale", "names"), [(1, []), (1.03, ["attention-scale"])])
def test_a_sweep_finds_a_bug_that_is_smaller_than_rounding(bench, scale, names):
    model = bench.transformers(source := bench.checkpoint("text"), dtype=torch.bfloat16, attn_implementation="eager")
    for layer in model.model.layers:
        layer.self_attn.scaling *= scale
    result = bench.diagnose(Subject(model, source), sweep=True, limit=2)
    assert [bug["name"] for bug in named_bugs(result)] == names, result["summary"]
    assert result["verdict"] in (["drift"] if names else ["match", "noise"])
