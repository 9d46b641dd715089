from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from llava_trt.graphs.files import graph_path
from llava_trt.graphs.write import write_vision
from llava_trt.numerics.metrics import tensor_error
from tests.support import tiny
from tests.support.engines import read, unchecked_pipeline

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


@pytest.mark.parametrize("variant", [*VARIANTS, "heads of 24"])
def test_an_integer_tower_gives_the_graphs_features_and_taps(variant, tmp_path):
    odd = partial(tiny.llava, vision={"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 72})
    folder = VARIANTS.get(variant, odd)(tmp_path / "model")
    exact, *rounded = (
        unchecked_pipeline(folder, tmp_path / str(kind), vision_weights=kind).vision for kind in (None, "int16", "int8")
    )
    for tower, least, most in zip(rounded, (1e-5, 1e-3), (1e-3, 0.03), strict=True):
        assert least < tensor_error(exact(PIXELS), tower(PIXELS)).relative < most
        assert least < tensor_error(exact.taps(PIXELS), tower.taps(PIXELS)).relative < most
