"""A reference that does not fit as it is: in 16 bits, or over several GPUs. Numbered CPUs stand in for those."""

import json
from types import SimpleNamespace

import pytest
import torch

import llava_trt
from eval.planted.engine import Engine
from eval.planted.server import serving
from llava_trt import memory
from llava_trt.backends.hf import fit, pretrained
from llava_trt.backends.hf.anatomy import Anatomy
from llava_trt.backends.hf.layerwise import round_afresh
from llava_trt.diagnosis.recording.sides import torch_model

PASSES = ("match", "noise")
BRIEFLY = {"limit": 2, "max_new_tokens": 4, "explore": 0}


@pytest.fixture
def diagnose(bench, questions, tmp_path):
    def run(engine, output=None, **options):
        options = {"reference": engine.checkpoint, "traces": tmp_path / "traces", **BRIEFLY, **options}
        with serving(engine) as url:
            return llava_trt.diagnose(url, questions, output, **options)

    return run


@pytest.fixture
def checkpoint(bench):
    return bench.checkpoint("llava")


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def with_room_for_16_bits(monkeypatch, engine):
    monkeypatch.setattr(memory, "available_memory", lambda: int(0.8 * size_of(engine.model)))


def with_scaled_head(engine, factor):
    engine.head.weight.data *= factor
    return engine


def test_16_bits_miss_a_small_fault_and_say_so_and_their_traces_are_kept_apart(diagnose, checkpoint, tmp_path):
    healthy, slightly_off = Engine(checkpoint), with_scaled_head(Engine(checkpoint), 1.002)
    narrow = diagnose(slightly_off, tmp_path / "report", dtype="float32", reference_dtype="bfloat16")
    exact = diagnose(healthy, dtype="float32")

    assert narrow["verdict"] in PASSES
    assert exact["verdict"] in PASSES
    assert narrow["evidence"]["sensitivity"] > 1000 * exact["evidence"]["sensitivity"]
    assert "transformers in bfloat16, as --reference-dtype asks. Its own rounding" in narrow["summary"][-1]
    found = json.loads((tmp_path / "report" / "measurements.json").read_text())
    assert found["reference_kind"] == "transformers in bfloat16"
    assert diagnose(slightly_off, dtype="float32", search_seconds=0)["verdict"] == "drift"


def test_an_engine_with_other_kernels_passes_in_the_references_own_dtype(diagnose, checkpoint):
    result = diagnose(Engine(checkpoint, "bfloat16", attention="eager"), dtype="bfloat16", reference_dtype="bfloat16")
    assert result["verdict"] in PASSES, result["summary"]


def test_an_engine_that_rounds_as_the_reference_does_is_not_taken_for_float32(diagnose, checkpoint):
    result = diagnose(Engine(checkpoint, "float16"), reference_dtype="float16")
    assert result["verdict"] in PASSES, result["summary"]
    assert "computes in float32" not in " ".join(result["summary"])


def test_a_float32_engines_tensors_are_not_blamed_for_the_references_rounded_weights(bench, checkpoint, questions):
    result = llava_trt.diagnose(bench.transformers(checkpoint), questions, reference_dtype="bfloat16", **BRIEFLY)
    assert result["verdict"] in PASSES, result["summary"]


def test_16_bits_are_taken_when_float32_does_not_fit_and_find_a_clear_fault(
    diagnose, checkpoint, monkeypatch, tmp_path
):
    engine = with_scaled_head(Engine(checkpoint), 2)
    with_room_for_16_bits(monkeypatch, engine)
    result = diagnose(engine, tmp_path / "report", dtype="float32")

    assert result["verdict"] == "drift"
    assert "language" in result["causes"][0]["stages"]
    assert "in bfloat16, as float32 does not fit" in result["summary"][-1]
    assert any("needs the reference in float32" in gap for gap in result["not_checked"])
    # Such a recheck could clear a fault that only float32 saw.
    assert diagnose(Engine(checkpoint), recheck=tmp_path / "report")["verdict"] == "inconclusive"


@pytest.mark.parametrize("options", [{"reference_dtype": "float32"}, {"allow_flips": 1}, {"ignore": ["rope"]}])
def test_16_bits_are_not_taken_against_the_users_wishes(diagnose, checkpoint, monkeypatch, options):
    with_room_for_16_bits(monkeypatch, engine := Engine(checkpoint))
    with pytest.raises(llava_trt.UserError, match="transformers in float32 needs about"):
        diagnose(engine, **options)


def test_a_dtype_that_cannot_be_honoured_is_refused(diagnose, checkpoint):
    for options in ({"ignore": ["rope"]}, {"reference": llava_trt.load(checkpoint, backend="hf", dtype="float32")}):
        with pytest.raises(llava_trt.UserError, match="--reference-dtype cannot apply"):
            diagnose(Engine(checkpoint), reference_dtype="float16", **options)


def test_16_bit_traces_serve_where_the_checkpoint_is_not(bench, diagnose, checkpoint, questions, tmp_path):
    copy = bench.copy(checkpoint)
    options = {"limit": 2, "max_new_tokens": 4, "dtype": "float32", "reference_dtype": "float16"}
    llava_trt.diagnose(copy, questions, record_only=True, traces=tmp_path / "traces", **options)
    copy.rename(tmp_path / "gone")
    result = diagnose(Engine(checkpoint), reference=copy, dtype="float32")
    assert result["verdict"] != "drift"
    assert "in float16, as its traces were recorded so" in result["summary"][-1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_afresh_errs_as_much_as_rounding_did(dtype):
    exact = torch.randn(600, 500, generator=torch.Generator().manual_seed(0))
    stored = exact.to(dtype)
    again = round_afresh(stored, torch.empty_like(exact))
    assert float((again - stored).norm() / (exact - stored).norm()) == pytest.approx(1, abs=0.15)


@pytest.fixture
def on_gpus(bench, checkpoint, monkeypatch):
    """How the model would fit, in float32, on GPUs with room for this many layers. The first also has the rest."""
    model = bench.transformers(checkpoint)
    layers = Anatomy(model).layers
    layer = size_of(layers[0])
    rest = size_of(model) - layer * len(layers)

    def plan(*counts, device="cuda", stored="float32"):
        free = [fit.HEADROOM * (layer * count + rest * (gpu == 0)) for gpu, count in enumerate(counts)]
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: len(free))
            patch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[getattr(gpu, "index", gpu) or 0], 0))
            tensors = [SimpleNamespace(dtype=stored, shape=(1, 1))]
            return fit.narrow_weights(model, "float32", "float32", torch.device(device), tensors)

    return plan


def gpus_of_layers(plan):
    return [gpu for name, gpu in plan.device_map.items() if ".layers." in name]


def test_layers_are_spread_only_if_one_gpu_is_too_small_and_none_was_named(on_gpus):
    """Each GPU keeps room for two layers more, for one in float64."""
    assert on_gpus(3.1, 9) == ({}, None)
    assert on_gpus(2.1, 9, stored="float16").device_map is None
    plan = on_gpus(2.1, 3.1, 0, 4.1)
    assert gpus_of_layers(plan) == [1, 3, 3]
    assert {gpu for name, gpu in plan.device_map.items() if ".layers." not in name} == {0}
    for counts, device in (((2.1, 4.1), "cuda"), ((2.1, 9), "cuda:0")):
        with pytest.raises(memory.NotEnoughMemoryError):
            on_gpus(*counts, device=device)


def test_transformers_takes_the_map_and_a_spread_reference_passes_and_rounds(
    on_gpus, bench, checkpoint, questions, monkeypatch
):
    plan = on_gpus(2.1, 3.1, 4.1)
    devices = {name: f"cpu:{gpu}" for name, gpu in plan.device_map.items()}
    monkeypatch.setattr(pretrained, "narrow_weights", lambda *_, **__: plan._replace(device_map=devices))
    # A weight never reports a CPU's number, and accelerate fails to move one to where it is.
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", lambda *_, **__: None)
    spread = llava_trt.load(checkpoint, backend="hf")
    hooks = [layer._hf_hook.execution_device for layer in Anatomy(torch_model(spread)).layers]
    assert list(map(str, hooks)) == ["cpu:1", "cpu:2", "cpu:2"]
    result = llava_trt.diagnose(
        bench.transformers(checkpoint, dtype="bfloat16"), questions, reference=spread, **BRIEFLY
    )
    assert result["verdict"] in PASSES, result["summary"]
