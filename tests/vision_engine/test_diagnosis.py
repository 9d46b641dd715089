"""A tower that torch.onnx.export wrote is blamed only if it is wrong."""

import pytest

import llava_trt
from tests.support import tiny
from tests.support.exports import export_vision

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def diagnose(checkpoint, engine, **options):
    return llava_trt.diagnose(
        checkpoint,
        prompt="describe this image",
        images=[tiny.picture(1, size=(90, 40))],
        backend="hf",
        vision_engine=engine,
        max_new_tokens=3,
        **options,
    )


@pytest.mark.parametrize("projector", [True, False])
def test_a_right_export_passes(checkpoints, exports, projector):
    assert diagnose(checkpoints("llava"), exports("llava", projector=projector))["verdict"] in ("match", "noise")


@pytest.mark.parametrize("projector", [True, False])
@pytest.mark.parametrize("fault", [{"layers_off": 1}, {"keep_class_token": True}, {"bad_layer": 1}], ids=str)
def test_a_wrong_export_is_blamed_on_the_tower(checkpoints, exports, fault, projector):
    (cause,) = diagnose(checkpoints("llava"), exports("llava", projector=projector, **fault))["causes"]
    assert cause["stages"] == ["vision", "projector"][: 1 + projector]


@pytest.mark.usefixtures("searching")
def test_an_export_at_the_wrong_layer_is_named(checkpoints, exports):
    (cause,) = diagnose(checkpoints("llava"), exports("llava", layers_off=1))["causes"]
    assert (cause["stages"], cause["bug"]["name"]) == (["vision"], "feature-layer")


@pytest.mark.peers
@pytest.mark.parametrize(("projector", "bad_layer"), [(True, None), (False, None), (False, 5)])
def test_smolvlms_tower(tmp_path, projector, bad_layer):
    found = diagnose(SMOLVLM, export_vision(SMOLVLM, tmp_path / "v.onnx", projector, bad_layer=bad_layer), tiling=False)
    assert [cause["stages"] for cause in found["causes"]] == ([["vision"]] if bad_layer else [])
    assert found["verdict"] != "inconclusive"
