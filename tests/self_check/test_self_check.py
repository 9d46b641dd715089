import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import llava_trt
from llava_trt import memory
from llava_trt.engine.manifest import read_manifest
from llava_trt.engine.probe_file import PROBE_FILE
from llava_trt.engine.self_check import run_self_check
from llava_trt.errors import UserError
from llava_trt.language.request import Capability
from llava_trt.options import LoadOptions
from tests.support import tiny
from tests.support.plain import read

FLOAT16 = {"dtype": "float16", "vision_dtype": "float16"}
INT8 = {"weights": "int8", "vision_weights": "int8"}
INT4 = {"weights": "int4"}
PRECISIONS = pytest.mark.parametrize(
    "options",
    [{}, FLOAT16, INT8, {"weights": "int8-per-channel"}, INT4],
    ids=["float32", "float16", "int8", "per channel", "int4"],
)
TOKENS_ONLY = frozenset()


class Reduced:
    """A language stage with fewer capabilities, as TensorRT-LLM's is."""

    def __init__(self, language, capabilities):
        self.language, self.limits, self.capabilities = language, language.limits, capabilities

    def submit(self, request):
        request.check(self.limits, self.capabilities)
        return self.language.submit(request)


def check(model, **stages):
    return run_self_check(model.folder, dataclasses.replace(model.pipeline, **stages))


def failed(result):
    names = {
        measurement.name.removesuffix(" (worst row)") for measurement in result.measurements if not measurement.passed
    }
    assert result.status == ("failed" if names else "passed")
    return names


@pytest.fixture(scope="module")
def damaged(checkpoints, tmp_path_factory):
    """The tiny LLaVA with one matrix transposed in its decoder and one in its tower."""
    folder = shutil.copytree(checkpoints("llava"), tmp_path_factory.mktemp("damaged") / "llava")
    weights = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    for name in weights:
        if name.endswith(("layers.1.self_attn.o_proj.weight", "layers.1.self_attn.out_proj.weight")):
            weights[name] = np.ascontiguousarray(weights[name].T)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


@PRECISIONS
@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_healthy_engines_pass(models, name, options):
    result = models(name, **options).manifest.self_check
    assert result.status == "passed"
    assert "Not checked" not in result.summary
    unjudged = [measurement.value for measurement in result.measurements if measurement.limit is None]
    assert len(unjudged) == ("weights" in options) + ("vision_weights" in options)
    assert all(value > 0 for value in unjudged)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("text", {"max_batch_size": 20}),
        ("llava-siglip-qwen2", {"weights": "int4", "dtype": "float16"}),
        ("llava-mistral", {"max_seq_len": 12, "max_batch_size": 1}),
    ],
)
def test_other_families_and_limits_pass(models, name, options):
    assert models(name, **options).manifest.self_check.status == "passed"


def test_an_engine_loaded_without_tiling_passes(models):
    assert not failed(check(models("idefics3", tiling=False)))


@PRECISIONS
def test_a_wrong_weight_fails_its_own_stage_alone(models, damaged, options):
    model = models("llava", **options)
    with llava_trt.load(damaged, backend="onnx", threads=1, **options) as other:
        assert failed(check(model, vision=other.pipeline.vision)) == {"tower error"}
        assert failed(check(model, language=other.pipeline.language)) == {
            "logit error in the mixed batch",
            "logit error in the longest request",
        }


def test_rope_that_is_wrong_only_in_the_last_positions_fails(models, checkpoints):
    from llava_trt.backends.hf.load import wrap_model
    from llava_trt.backends.hf.pretrained import load_model, load_processor

    checkpoint = read(checkpoints("llava"))
    patched = load_model(checkpoint, device="cpu")
    rope = patched.model.language_model.rotary_emb
    forward = rope.forward
    rope.forward = lambda states, position_ids: forward(states, position_ids.clamp(max=509))
    candidate = wrap_model(patched, load_processor(checkpoint), checkpoint.description, LoadOptions())

    assert failed(check(models("llava"), language=candidate.language)) == {"logit error in the longest request"}


@pytest.mark.parametrize("size", [8, 20])
def test_an_error_only_in_a_full_batch_fails(models, monkeypatch, size):
    model = models("text", max_batch_size=size)
    runner = model.pipeline.language._runner
    decode = runner.decode
    monkeypatch.setattr(
        runner, "decode", lambda lengths, rows: decode(lengths, rows * (1.01 if len(rows) == size else 1))
    )
    assert failed(check(model)) == {"logit error in the mixed batch"}


def test_one_bad_row_fails_though_the_whole_is_within_noise(models):
    model = models("llava", **FLOAT16)

    def vision(pixels):
        features = model.pipeline.vision(pixels)
        features[0, 3] *= 1.015
        return features

    result = check(model, vision=vision)
    assert [item.name for item in result.measurements if not item.passed] == ["tower error (worst row)"]


def test_the_other_stages_are_each_checked(models):
    model = models("llava")
    pipeline = model.pipeline

    def two_starts(*arguments):
        prompt = pipeline.prompt(*arguments)
        return dataclasses.replace(prompt, token_ids=(1, *prompt.token_ids))

    assert failed(check(model, preprocess=lambda image: pipeline.preprocess(image.rotate(180)))) == {"pixel error"}
    assert failed(check(model, prompt=two_starts)) == {"count of differing token ids"}
    assert failed(check(model, projector=lambda *inputs: pipeline.projector(*inputs) * 1.01)) == {"projector error"}
    assert "embedding table error" in failed(check(model, embed=lambda ids: pipeline.embed(ids).astype(np.float16)))


def test_an_exception_or_a_nan_is_a_failure(models):
    result = check(models("llava"), vision=lambda pixels: 1 / 0, projector=lambda *_: np.full((16, 64), np.nan))
    assert failed(result) == {"tower", "projector error"}
    assert "the tower raised ZeroDivisionError" in result.summary
    assert "the projector error is not finite" in result.summary


@pytest.mark.parametrize("capabilities", [TOKENS_ONLY, frozenset({Capability.RAW_LOGITS})])
def test_a_reduced_engine_is_judged_on_what_it_shows(models, damaged, capabilities):
    model = models("llava", **FLOAT16)
    healthy = check(model, language=Reduced(model.pipeline.language, capabilities))
    assert not failed(healthy)
    assert "cannot be forced" in healthy.summary
    assert ("only its greedy tokens" in healthy.summary) == (capabilities == TOKENS_ONLY)
    with llava_trt.load(damaged, backend="onnx", threads=1, **FLOAT16) as other:
        broken = check(model, language=Reduced(other.pipeline.language, capabilities))
    assert "shortfall of a greedy token in the mixed batch" in failed(broken)


def test_foreign_rounding_is_shown_and_fails_only_when_gross(models, checkpoints, tmp_path):
    from llava_trt.engine.probe import record_probe

    model = models("llava", **INT4)
    record_probe(read(checkpoints("llava")), model.settings.model_copy(update={"backend": "trtllm"}), tmp_path)
    result = run_self_check(tmp_path, model.pipeline)
    assert not failed(result)
    assert "mean KL" in result.summary
    assert "beyond gross failure" in result.summary

    unrelated = models("llava-siglip-qwen2").pipeline.language
    for language in (unrelated, Reduced(unrelated, TOKENS_ONLY)):
        assert run_self_check(tmp_path, dataclasses.replace(model.pipeline, language=language)).status == "failed"


def test_a_reference_that_does_not_fit_is_recorded_as_not_run(models, checkpoints, tmp_path, monkeypatch):
    from llava_trt.engine.probe import record_probe

    settings = models("llava").settings
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    result = record_probe(read(checkpoints("llava")), settings, tmp_path)
    assert (result.status, list(tmp_path.iterdir())) == ("not_run", [])
    assert "GiB of memory" in result.summary


def test_the_generation_config_has_no_part_in_the_probe(checkpoints, tmp_path, caplog):
    folder = shutil.copytree(checkpoints("text"), tmp_path / "text")
    (folder / "generation_config.json").write_text('{"top_k": -1, "num_beams": 2}')
    assert read_manifest(llava_trt.build(folder, tmp_path / "engine", backend="onnx")).self_check.status == "passed"
    assert "hf back end" not in caplog.text


def test_a_limit_with_no_room_for_a_reply_is_refused(checkpoints, tmp_path):
    with pytest.raises(UserError, match="--max-seq-len"):
        llava_trt.build(checkpoints("text"), tmp_path / "engine", backend="onnx", max_seq_len=1)


def test_checking_an_engine_imports_neither_torch_nor_transformers():
    script = (
        "import sys, llava_trt.engine.self_check; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_newer_or_damaged_probe_is_refused(models, tmp_path):
    pipeline = models("llava").pipeline
    safetensors.numpy.save_file({"x": np.zeros(1)}, tmp_path / PROBE_FILE, {"header": '{"format_version": 2}'})
    with pytest.raises(UserError, match="probe format 2"):
        run_self_check(tmp_path, pipeline)
    (tmp_path / PROBE_FILE).write_bytes(b"torn")
    with pytest.raises(UserError, match="Cannot read"):
        run_self_check(tmp_path, pipeline)


def test_odd_widths_are_quantised_unrotated(tmp_path):
    odd = {"intermediate_size": 77}
    folder = tiny.llava(tmp_path, decoder=odd, vision=odd)
    with llava_trt.load(folder, backend="onnx", threads=1, weights="int8-per-channel", vision_weights="int8") as model:
        assert model.manifest.self_check.status == "passed"
