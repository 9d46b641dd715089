import json
import shutil

import numpy as np
import pytest

import llava_trt
from eval.accuracy.parity import Plain
from llava_trt.checkpoint import convert
from tests.families.support import NEW_TOKENS, PICTURES, QUESTION, by_the_recipe, edit_json
from tests.support import tiny, tiny_original
from tests.support.plain import read


@pytest.fixture(scope="module")
def converted(checkpoints, tmp_path_factory):
    return llava_trt.convert(checkpoints("original"), tmp_path_factory.mktemp("converted"))


@pytest.fixture(scope="module")
def naive(converted, tmp_path_factory):
    """The same weights, with transformers' usual centre crop and a template without the system sentence."""
    folder = shutil.copytree(converted, tmp_path_factory.mktemp("naive") / "copy")
    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    clip = settings | {"image_processor_type": "CLIPImageProcessor", "do_pad": False}
    edit_json(folder / "processor_config.json", image_processor=clip)
    (folder / "chat_template.jinja").write_text(tiny.PARTS_TEMPLATE)
    return folder


def test_diagnose_names_what_a_naive_conversion_lost(checkpoints, naive, benchmark):
    result = llava_trt.diagnose(naive, benchmark, reference=checkpoints("original"), max_new_tokens=3, threads=1)
    assert (result["verdict"], [cause["stage"] for cause in result["causes"]]) == ("drift", ["preprocess", "prompt"])


def test_diagnose_finds_that_our_conversion_matches(checkpoints, converted, benchmark):
    result = llava_trt.diagnose(converted, benchmark, reference=checkpoints("original"), max_new_tokens=3, threads=1)
    assert (result["verdict"], result["causes"]) == ("match", [])


def test_a_converted_open_clip_tower_and_linear_projector_match(checkpoints, tmp_path):
    name = "original-open-clip"
    converted = llava_trt.convert(checkpoints(name), tmp_path / "converted")
    question = {"prompt": QUESTION, "images": PICTURES[1:3], "max_new_tokens": 3, "threads": 1}
    result = llava_trt.diagnose(converted, reference=checkpoints(name), **question)
    assert (result["verdict"], result["causes"]) == ("match", [])


def test_plain_transformers_runs_a_sharded_conversion(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "SHARD_BYTES", 100_000)
    saved = tiny_original.whole(tmp_path / "original", tower="open-clip-gelu", mm_projector_type="linear")
    # Vicuna's own file sets a temperature without sampling, which transformers refuses to save.
    tiny_original.write_json(saved.folder / "generation_config.json", {"eos_token_id": 2, "temperature": 0.9})
    assert cli("convert", saved.folder, "-o", tmp_path / "out", "--json").json["checkpoint"] == str(tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2

    plain = Plain(tmp_path / "out")
    pixels, _, _, reply = by_the_recipe(saved, PICTURES[2])
    inputs = plain.inputs(QUESTION, PICTURES[2])
    np.testing.assert_allclose(inputs["pixel_values"], pixels, atol=1e-6)
    assert plain.generate(inputs, max_new_tokens=NEW_TOKENS)[0] == reply


def test_dtype_sets_how_the_weights_are_stored(checkpoints, tmp_path):
    weights = read(llava_trt.convert(checkpoints("original-lora"), tmp_path / "out", dtype="bfloat16")).weights
    assert {weights[name].dtype.name for name in weights} == {"bfloat16"}


def test_a_refusal_leaves_nothing_behind_and_loses_nothing(checkpoints, cli, tmp_path, monkeypatch):
    def refusal(folder, output, *flags):
        outcome = cli("convert", folder, "-o", output, *flags)
        assert outcome.status == 2
        return outcome.err

    deep = tiny_original.whole(tmp_path / "deep", mm_projector_type="mlp3x_gelu").folder
    assert "two layers" in refusal(deep, tmp_path / "out")
    assert "not empty" in refusal(checkpoints("original"), deep)
    assert "--aspect" in refusal(checkpoints("llava-next"), tmp_path / "out", "--aspect", "pad")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1}))
    assert "GiB" in refusal(checkpoints("original"), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [deep]
    assert read(deep).description.vision.projector.layers == 3
