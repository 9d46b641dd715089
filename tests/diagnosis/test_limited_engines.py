"""Engines that show less than ours do: what they hide is listed, and never passes."""

import json

import pytest
from safetensors.numpy import load_file, save_file

import llava_trt
from eval.diagnosis.stages import named
from eval.planted import faults as planted
from eval.planted.bench import Intercepted
from llava_trt.language.request import Capability
from tests.trtllm.support import build


def limited(engine, *capabilities, spoil=lambda language: language):
    language = Intercepted(spoil(engine.pipeline.language))
    language.capabilities = frozenset(capabilities)
    return engine.replace(language=language)


def test_an_engine_that_cannot_be_forced_is_followed_by_the_reference(bench, questions):
    healthy = llava_trt.diagnose(limited(bench.engine(), Capability.RAW_LOGITS), questions, limit=2)
    broken = planted.FAULTS["decode position off by one"].plant(bench).model

    assert healthy["verdict"] == "match"
    for gap in ("injected text rows", "logits inside the prompt", "processed logits"):
        assert gap in " ".join(healthy["not_checked"])
    assert named(llava_trt.diagnose(limited(broken, Capability.RAW_LOGITS), questions, limit=2)) == {"decode"}


def test_a_hidden_penalty_is_found_from_raw_logits_alone(bench, questions):
    engine = limited(bench.engine(bench.checkpoint("llava")), Capability.RAW_LOGITS, spoil=planted.with_penalty)
    found = llava_trt.diagnose(engine, questions, limit=4, max_new_tokens=8)
    assert [(cause["stage"], cause["restores"]) for cause in found["causes"]] == [("sampling", found["flips"])]
    assert "repetition penalty" in found["causes"][0]["evidence"]


def test_without_logits_nothing_passes_and_a_gross_fault_still_shows(bench, questions):
    healthy = llava_trt.diagnose(limited(bench.engine()), questions, limit=2)
    assert (healthy["verdict"], healthy["flips"], healthy["stages"]["language"]) == ("inconclusive", 0, "not checked")
    assert named(llava_trt.diagnose(limited(bench.engine(weights="int4")), questions, limit=3)) == {"language"}


@pytest.mark.parametrize(("scale", "causes"), [pytest.param(1, set(), marks=pytest.mark.peers), (1.5, {"language"})])
def test_a_users_own_tensorrt_llm_engine_on_the_stand_in(trtllm_stand_in, bench, questions, tmp_path, scale, causes):
    own = tmp_path / "language"
    build(bench.checkpoint(), trtllm_stand_in, tmp_path, dtype="float16")
    weights = load_file(own / "rank0.engine")
    weights["model.layers.1.mlp.down_proj.weight"] *= scale
    save_file(weights, own / "rank0.engine")
    config = json.loads((own / "config.json").read_text())
    config["build_config"] |= {"gather_context_logits": False, "max_prompt_embedding_table_size": 4 * 16}
    (own / "config.json").write_text(json.dumps(config))

    with llava_trt.load(bench.checkpoint(), language_engine=own, allow_failed_check=True) as engine:
        found = llava_trt.diagnose(engine, questions, limit=2)

    assert named(found) == causes
    assert found["verdict"] != "inconclusive", found["summary"]
    assert "weight fingerprints of the --language-engine" in found["not_checked"]
