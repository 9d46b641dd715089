"""A user's plan, and NVIDIA's folder: on the stand-ins everywhere, and on real hardware under `make test-gpu`."""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import llava_trt
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.trtllm.interpreter import PYTHON_VARIABLE, configured_python, worker_environment
from llava_trt.backends.trtllm.worker import plan
from llava_trt.checkpoint.weights import NEWLINE
from llava_trt.errors import EngineError, UserError
from llava_trt.options import BuildOptions
from tests.stand_ins import tensorrt, trtllm
from tests.support.engines import read
from tests.support.exports import as_nvidias, build_plan
from tests.vision_engine.support import QUESTION, assert_same_answer

# On a GPU, the default would round the embeddings that are compared.
FLOAT32 = {"backend": "hf", "dtype": "float32"}
PLACES = ["stand-in", *[pytest.param("gpu", marks=pytest.mark.gpu)] * availability.has_driver()]


@pytest.fixture(params=PLACES)
def our_tensorrt(request):
    if request.param == "stand-in":
        request.getfixturevalue("tensorrt_stand_in")
    elif lack := availability.cannot_run():
        pytest.skip(lack)
    return availability.import_library(availability.library_name())


@pytest.fixture(params=PLACES)
def their_python(request, tmp_path_factory):
    if request.param == "stand-in":
        return str(trtllm.release(tmp_path_factory).python)
    return configured_python(BuildOptions()) or pytest.skip(f"{PYTHON_VARIABLE} is not set")


def build_in(python, onnx_file, path):
    """As NVIDIA's example does, with the TensorRT in TensorRT-LLM's Python."""
    script = (
        "import pathlib, sys, tensorrt, exports; exports.build_plan(tensorrt, sys.argv[1], pathlib.Path(sys.argv[2]))"
    )
    helpers = Path(__file__).parents[1] / "support"
    subprocess.run([python, "-c", script, onnx_file, path], cwd=helpers, env=worker_environment(python), check=True)


@pytest.mark.parametrize("batches", [(1, 2), (3, 3)])
def test_a_plan_is_split_and_padded_to_its_batch_sizes(our_tensorrt, checkpoints, exports, models, tmp_path, batches):
    file = build_plan(our_tensorrt, exports("idefics3", projector=False), tmp_path / "tower.plan", batches)
    plain = models("idefics3", **FLOAT32)
    assert (
        len(plain.pipeline.preprocess(plain.pipeline.image(plain.conversation(*QUESTION, None).images[0])).values) == 7
    )
    with llava_trt.load(checkpoints("idefics3"), **FLOAT32, vision_engine=file) as model:
        assert_same_answer(model, plain)


@pytest.mark.parametrize("name", ["visual_encoder.engine", "model.engine", "vision/model.engine"])
def test_each_layout_of_nvidias_folder_runs(our_tensorrt, checkpoints, exports, models, tmp_path, name):
    file = build_plan(our_tensorrt, exports("llava", dtype="float16"), tmp_path / "a.plan")
    with llava_trt.load(checkpoints("llava"), **FLOAT32, vision_engine=as_nvidias(file, tmp_path / "x", name)) as model:
        assert model.settings.vision_dtype == "float16"
        assert model.pipeline.vision.files.from_nvidia_example
        assert_same_answer(model, models("llava", **FLOAT32), tolerance=0.05)


def test_the_folders_own_newline_is_used_and_fingerprinted(our_tensorrt, checkpoints, exports, models, tmp_path):
    checkpoint = checkpoints("llava-next")
    folder = as_nvidias(build_plan(our_tensorrt, exports("llava-next"), tmp_path / "a"), tmp_path, "model.engine")
    newline, fingerprints = read(checkpoint).weights[NEWLINE], set()
    for row in (newline + 1, newline):
        save_file({"image_newline": row}, folder / "image_newlines.safetensors")
        with llava_trt.load(checkpoint, **FLOAT32, vision_engine=folder) as model:
            fingerprints.add(model.fingerprint)
            assert (model.embed(*QUESTION)["inputs_embeds"] == row).all(axis=1).any()
            if row is newline:
                assert_same_answer(model, models("llava-next", **FLOAT32))
    assert len(fingerprints) == 2


def test_tensorrt_llms_plan_runs_in_its_python_and_outlives_a_crash(
    their_python, checkpoints, exports, models, tmp_path
):
    build_in(their_python, exports("llava", dtype="float16"), tmp_path / "visual_encoder.engine")
    with llava_trt.load(checkpoints("llava"), **FLOAT32, vision_engine=tmp_path, trtllm_python=their_python) as model:
        graph, tiles = model.pipeline.vision._graph, np.ones((5, 3, 32, 32), np.float32)
        psutil.Process(graph._calls._worker.pid).kill()
        with pytest.raises(EngineError, match=r"worker in .* ended with signal 9"):
            model.pipeline.vision(tiles)
        assert model.pipeline.vision(tiles).shape == (5, 16, 64)
        assert_same_answer(model, models("llava", **FLOAT32), tolerance=0.05)
        pid = graph._calls._worker.pid
    assert not psutil.pid_exists(pid)


def test_a_plan_that_no_tensorrt_loads_gets_each_reason(
    trtllm_stand_in, tensorrt_stand_in, checkpoints, exports, tmp_path
):
    other = tensorrt.Module(tensorrt_stand_in.gpus)
    other.__version__ = "9.3.0.1"
    file = build_plan(other, exports("llava"), tmp_path / "old.plan")
    versions = f"10.14.1.48.*not compatible.*{trtllm.TENSORRT_VERSION}.*--trtllm-python"
    with pytest.raises(UserError, match=versions):
        llava_trt.load(checkpoints("llava"), **FLOAT32, vision_engine=file)
    with pytest.raises(UserError, match="needs a GPU"):
        llava_trt.load(checkpoints("llava"), backend="hf", device="cpu", vision_engine=file)


def test_our_own_tower_takes_no_gpu_memory(tensorrt_stand_in, checkpoints, exports, models):
    options = {"backend": "tensorrt", "dtype": "float32", "max_seq_len": 64}
    used = []
    for engine in (None, exports("llava")):
        with llava_trt.load(checkpoints("llava"), vision_engine=engine, **options) as model:
            assert_same_answer(model, models("llava", **FLOAT32))
            used.append(tensorrt_stand_in.gpus.used)
    assert used[1] < used[0]


def test_bfloat16_is_rounded_as_ml_dtypes_does():
    values = np.random.default_rng(0).standard_normal(100_000, np.float32)
    rounded = plan._widened(plan._narrowed(values, "bfloat16"), "bfloat16")
    np.testing.assert_array_equal(rounded, values.astype(ml_dtypes.bfloat16).astype(np.float32))
