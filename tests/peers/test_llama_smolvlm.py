"""The llama.cpp plug-in on SmolVLM-256M and MMBench."""

import shutil
from contextlib import ExitStack, closing

import pytest

import llava_trt
from llava_trt.diagnosis.arguments import sort_arguments
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.reference.baseline import Baseline
from llava_trt.diagnosis.task import read_task
from llava_trt_llama_cpp.subject import LlamaCpp
from tests.peers.conftest import MODEL, QUESTIONS, gguf
from tests.support.shared_data import shared

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("bindings")]
DATA = "questions/mmbench_dev_en_circular.tsv"
# Its JPEG decoder and its overview's extra resize are real differences from transformers.
OWN_FAULTS = {"image", "preprocess"}


@pytest.fixture
def diagnose(cli, traces, tmp_path):
    def run(model, *flags, questions=QUESTIONS):
        flags += ("--limit", questions)
        files = ("--mmproj", gguf("mmproj"), "--reference", MODEL, "--data", shared(DATA), "--traces", traces)
        outcome = cli("diagnose", model, *files, "--no-tiling", "--threads", 1, "-o", tmp_path, "--json", *flags)
        assert outcome.status == 1, outcome.err
        print(model.name, *outcome.json["summary"], *outcome.json["injection"], sep="\n")
        return outcome.json, {cause["stage"]: cause for cause in outcome.json["causes"]}

    return run


def test_it_keeps_the_contract():
    with closing(LlamaCpp(gguf("f16"), gguf("mmproj"), tiling=False, threads=1)) as subject:
        assert llava_trt.check_subject(subject, MODEL, tiling=False) == []


def test_f16_shows_all_four_pairings_and_is_blamed_for_no_right_stage(diagnose):
    result, causes = diagnose(gguf("f16"))
    pairings = {(pairing["embeds"], pairing["language"]): pairing for pairing in result["injection"]}
    assert (len(pairings), pairings["reference", "engine"]["flips"]) == (4, 0)
    assert causes.keys() <= OWN_FAULTS
    assert {stage for stage, status in result["stages"].items() if status not in ("agrees", "absent")} <= OWN_FAULTS
    assert result["unexplained"] == 0
    assert any("only its overview was encoded" in line for line in result["summary"])


def test_f16_agrees_on_every_row_given_transformers_tokens_and_embeddings(traces):
    options = {"mmproj": gguf("mmproj"), "tiling": False, "threads": 1, "traces": traces, "limit": QUESTIONS}
    arguments = sort_arguments(gguf("f16"), None, MODEL, None, options)
    with ExitStack() as stack:
        subject, cases, *_ = Opener(arguments, read_task(shared(DATA), None, (), None, arguments), stack).open()
        baseline = Baseline(subject.reference, cases, arguments.settings, subject.subject.max_seq_len)
        agreeing = 0
        for case, expected in baseline.answers.items():
            given = Flow(case, baseline.side).at(["input_ids", "image_embeds"])
            agreeing += subject.answer(case, baseline.budget(case), given).token_ids == expected.token_ids
    assert agreeing == len(cases) >= 2 * QUESTIONS


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_quantised_weights_are_blamed_on_language_with_their_cost(diagnose, kind):
    result, causes = diagnose(gguf(kind))
    assert causes["language"]["restores"] == result["causes"][0]["restores"], "no other cause costs more"
    assert causes.keys() <= {"language", *OWN_FAULTS}
    assert causes["language"]["restores"] >= 0.8 * result["flips"]
    assert result["flips"] or kind == "q8_0"
    assert kind.upper() in result["engine"]


def test_one_damaged_layer_is_named(diagnose, tmp_path_factory):
    from gguf import GGUFReader

    damaged = shutil.copyfile(gguf("f16"), tmp_path_factory.mktemp("damaged") / "damaged.gguf")
    file = GGUFReader(damaged, "r+")
    next(tensor for tensor in file.tensors if tensor.name == "blk.17.ffn_down.weight").data[::8] = 0
    file.data.flush()
    _, causes = diagnose(damaged, questions=2)
    assert causes.keys() - OWN_FAULTS == {"language"}
    assert "in layer 17," in causes["language"]["evidence"]
