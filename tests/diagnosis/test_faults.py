"""The matrix of eval/diagnosis/stages.py, held to every single case."""

import pytest

from eval.diagnosis.stages import HEALTHY, PASSES, named, run_fault, run_healthy, run_served
from eval.planted.faults import FAULTS
from llava_trt.diagnosis.checks import examine
from llava_trt.diagnosis.stages import STAGES
from tests.support.tiers import quick_only

EVIDENCE = {
    "double BOS": "adds '<s>' at position 0",
    "tiling lost": "makes 1 tile of 32 x 32 and the reference 10",
    "wrong tap layer": "feature_layers [3] and the reference [2]",
    "one bad tower layer": "tower's error starts in layer 1",
    "one bad decoder layer": "decoder.layers.1.mlp.down_proj.weight",
    "GELU for quick GELU in a patched tower": "the kernel is not the whole cause",
    "an attention kernel that drops old keys": "With plain attention the decoder agrees",
    "projector scale": "norm is 1.020 times",
    "tied head": "a copy of its embedding table",
    "RoPE base": "decoder.rope.theta 1000000.0",
    "an error only past 300 tokens": "At 259 they agree",
    "a hidden repetition penalty": "repetition penalty 1.3, though its settings say 1",
    "a forced token dropped from the config": "forced_bos_token_id None and the reference 7",
    "a garbled first token when logits are gathered": "Asking for prompt logits changes token 1",
}
# These are large enough to change answers, so the swaps have something to restore.
FLIPPING = {
    "tiling lost",
    "pixel-shuffle order",
    "overflow in the cast to float16",
    "int4 decoder",
    "a prefix-cache key without the image",
    "a repetition penalty in the config",
    "a hidden repetition penalty",
    "a scorer that trips on a leading space",
}
QUICK = {
    "EXIF and alpha ignored",
    "crop for pad",
    "double BOS",
    "wrong tap layer",
    "pixel-shuffle order",
    "splice off by one",
    "RoPE base",
    "an error only past 300 tokens",
    "prefill logits from the row before",
    "decode position off by one",
    "a prefix-cache key without the image",
    "a hidden repetition penalty",
    "a garbled first token when logits are gathered",
    "broken streaming",
    "a scorer that trips on a leading space",
    "two at once: a tower layer and a decoder layer",
}


def test_the_matrix_covers_every_stage():
    assert {stage for name in QUICK for stage in FAULTS[name].stages} == set(STAGES) - {"encoder"}  # LLaVA has none.
    assert FAULTS.keys() >= EVIDENCE.keys() | FLIPPING
    assert min(len(FAULTS), len(HEALTHY)) >= 20


@pytest.mark.parametrize("name", quick_only(FAULTS, QUICK))
def test_a_planted_fault_is_named(bench, name):
    result = run_fault(bench, FAULTS[name])

    assert (result["verdict"], named(result)) == ("drift", FAULTS[name].stages)
    assert EVIDENCE.get(name, "") in result["causes"][0]["evidence"]
    assert result["flips"] > 0 or name not in FLIPPING
    if len(result["causes"]) == 1:
        assert result["causes"][0]["restores"] == result["flips"]


# Every third pair has each model and each kind.
@pytest.mark.parametrize(("recipe", "kind"), quick_only(HEALTHY, HEALTHY[::3]))
def test_a_healthy_candidate_raises_no_alarm(bench, recipe, kind):
    result = run_healthy(bench, recipe, kind)

    assert result["verdict"] in (("match",) if kind == "onnx float32" else PASSES), result["summary"]
    assert result["causes"] == []
    assert ("storage only" in result["engine"]) == ("storage only" in kind)


IN_ANY_ORDER = ["int4 decoder", "one bad tower layer", "double BOS", *(name for name in FAULTS if "penalty" in name)]


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("name", quick_only(IN_ANY_ORDER, IN_ANY_ORDER[:1]))
def test_no_check_depends_on_anothers_having_run(bench, monkeypatch, name, served):
    def findings():
        planted = FAULTS[name].plant(bench)
        result = run_served(bench, planted) if served else bench.diagnose(planted)
        sentences = [
            (cause["stages"], sorted(cause["evidence"].removesuffix(".").split(". "))) for cause in result["causes"]
        ]
        return sentences, result["stages"], result["unexplained"]

    usual = findings()
    backwards = {label: checks[::-1] for label, checks in reversed(examine.all_checks().items())}
    monkeypatch.setattr(examine, "all_checks", lambda _briefly=False: backwards)
    assert findings() == usual
    assert usual[0]
