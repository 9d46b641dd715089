import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from llava_trt.graphs.files import graph_path
from llava_trt.graphs.quantize import quantize, round_trip, tower_scheme
from llava_trt.graphs.write import write_vision
from tests.support import tiny
from tests.support.engines import read

PIXELS = np.random.default_rng(0).normal(size=(3, 3, 32, 32)).astype(np.float32)
VARIANTS = {
    "clip": tiny.llava,
    "clip, class token kept": lambda folder: tiny.llava(folder, vision_feature_select_strategy="full"),
    "clip, joined layers": lambda folder: tiny.llava(folder, vision_feature_layer=[0, -1, 1]),
    "clip, gelu, plain projector": lambda folder: tiny.llava(
        folder, vision={"hidden_act": "gelu"}, projector_hidden_act="relu", multimodal_projector_bias=False
    ),
    "siglip, last layer": lambda folder: tiny.llava(folder, tower="siglip", vision_feature_layer=-1),
    "siglip, spare pixels": lambda folder: tiny.llava(folder, tower="siglip", vision={"patch_size": 7}),
    "idefics3": tiny.idefics3,
}


def image_embeds(folder, dialect):
    values = PIXELS
    for part, name in (("vision", "pixel_values"), ("projector", "features")):
        [values] = onnxruntime.InferenceSession(graph_path(folder, part, dialect)).run(None, {name: values})
    return values.reshape(-1, values.shape[-1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_dialects_give_transformers_image_embeddings(variant, tmp_path):
    folder = VARIANTS[variant](tmp_path / "model")
    pixels = torch.from_numpy(PIXELS[None] if variant == "idefics3" else PIXELS)
    with torch.no_grad():
        features = transformers.AutoModelForImageTextToText.from_pretrained(folder).get_image_features(pixels)
    write_vision(read(folder), tmp_path, ["fused", "portable"], "float32")
    for dialect in ("fused", "portable"):
        np.testing.assert_allclose(image_embeds(tmp_path, dialect), torch.cat(features.pooler_output), atol=5e-5)


@pytest.mark.parametrize("inputs", [33, 48, 768])
def test_neighbouring_codes_of_a_tower_cannot_saturate_16_bits(inputs):
    weight = np.abs(np.random.default_rng(0).normal(size=(64, inputs))).astype(np.float32)
    scheme = tower_scheme(*weight.shape)
    codes = quantize(weight, scheme).codes.reshape(weight.shape).astype(int) - 128
    assert 120 * 255 < np.abs(255 * (codes[:, :-1:2] + codes[:, 1::2])).max() < 2**15
    assert np.linalg.norm(round_trip(weight, scheme) - weight) < 0.02 * np.linalg.norm(weight)


def test_an_int8_tower_is_rounded_but_close(checkpoints, tmp_path):
    folders = {kind: tmp_path / str(kind) for kind in (None, "int8")}
    for kind, folder in folders.items():
        folder.mkdir()
        write_vision(read(checkpoints("idefics3")), folder, ["fused"], "float32", kind)
    exact, rounded = (image_embeds(folder, "fused") for folder in folders.values())
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03
