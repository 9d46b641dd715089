"""The tower on OpenVINO. A CPU without bfloat16 instructions runs the same path in float32."""

import subprocess
import sys

import pytest

import llava_trt
from llava_trt.backends.onnx import bfloat16_tower
from llava_trt.numerics.metrics import tensor_error
from tests.support import tiny


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_it_passes_its_self_check_and_gives_the_float32_tower_s_layers(models, name):
    fast, exact = models(name, vision_dtype="bfloat16"), models(name)
    assert fast.manifest.self_check.status == "passed"
    pipeline = exact.pipeline
    pixels = pipeline.preprocess(pipeline.image(exact.conversation("?", [tiny.picture()], None).images[0])).values
    assert tensor_error(pipeline.vision(pixels), fast.pipeline.vision(pixels)).relative < 0.05
    assert tensor_error(pipeline.vision.taps(pixels), fast.pipeline.vision.taps(pixels)).relative < 0.05


def test_it_rounds_to_bfloat16_where_the_cpu_can_and_alike_each_time(models):
    fast, exact = models("llava", vision_dtype="bfloat16").pipeline, models("llava")
    pixels = fast.preprocess(fast.image(exact.conversation("?", [tiny.picture()], None).images[0])).values
    assert len({fast.vision(pixels).tobytes() for _ in range(5)}) == 1
    if bfloat16_tower.has_bfloat16():
        assert tensor_error(exact.pipeline.vision(pixels), fast.vision(pixels)).relative > 1e-3


def test_the_diagnosis_allows_for_bfloat16(models):
    result = llava_trt.diagnose(
        models("llava", vision_dtype="bfloat16"), prompt="?", images=[tiny.picture()], max_new_tokens=2
    )
    assert (result["causes"], result["stages"]["vision"]) == ([], "agrees")


def test_a_cpu_without_the_instructions_is_told(models, monkeypatch, caplog):
    folder = models("llava", vision_dtype="bfloat16").folder
    monkeypatch.setattr(bfloat16_tower, "has_bfloat16", lambda: False)
    llava_trt.load(folder).close()
    assert "will be slow" in caplog.text


def test_the_telemetry_package_is_never_loaded():
    program = (
        "import sys; from llava_trt.backends.onnx.bfloat16_tower import import_openvino; import_openvino();"
        "print([name for name in sys.modules if name.startswith('openvino_telemetry')], 'openvino' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[] True"


def test_it_cannot_also_be_int8(checkpoints):
    with pytest.raises(llava_trt.UserError, match="either bfloat16 or quantised"):
        llava_trt.load(checkpoints("llava"), backend="onnx", vision_dtype="bfloat16", vision_weights="int8")
