"""A checkpoint that would give another model than was trained is refused, and each way to go on works."""

import argparse
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families.support import edit_json
from tests.support import tiny_original
from tests.support.plain import read

pytestmark = pytest.mark.usefixtures("no_hub")
NON_LORA = "non_lora_trainables.bin"


@pytest.fixture
def copy(checkpoints, tmp_path):
    return lambda name: shutil.copytree(checkpoints(name), tmp_path / name)


@pytest.fixture
def build(cli, tmp_path):
    return lambda folder, *flags: cli("build", folder, "-o", tmp_path / "engine", "--max-seq-len", 128, *flags)


@pytest.fixture
def refusal(build, tmp_path):
    def run(folder):
        refused = build(folder)
        assert (refused.status, (tmp_path / "engine").exists()) == (2, False)
        return refused.err

    return run


@pytest.fixture
def step(copy, checkpoints):
    """A checkpoint-N folder over a whole LLaVA, and the projector that it lacks."""
    folder = copy("original-lora")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(checkpoints("original")))
    trained = {name: values + 1 for name, values in torch.load(folder / NON_LORA).items()}
    for name in (NON_LORA, "config.json"):
        (folder / name).unlink()
    return folder, trained


def has_projector(folder, tensors):
    return np.array_equal(read(folder).weights["projector.0.weight"], next(iter(tensors.values())))


def test_a_step_is_refused_until_its_projector_is_saved(step, refusal, build):
    folder, trained = step
    assert "lacks its trained projector" in refusal(folder)
    torch.save(trained, folder / NON_LORA)
    assert build(folder).status == 0
    assert has_projector(folder, trained)


def test_the_command_for_a_projector_that_was_not_trained_works(step, refusal, build, checkpoints):
    folder, _ = step
    subprocess.run([sys.executable, *shlex.split(refusal(folder).partition(": python ")[2])], check=True)
    assert build(folder).status == 0
    assert has_projector(folder, {"": read(checkpoints("original")).weights["projector.0.weight"]})


def test_only_a_saved_module_that_is_the_projector_stands_for_it(step, refusal):
    folder, trained = step
    adapter = torch.load(file := folder / "adapter_model.bin")
    edit_json(folder / "adapter_config.json", modules_to_save=["lm_head"])
    torch.save(adapter | {"base_model.model.lm_head.weight": torch.ones(tiny_original.VOCAB_SIZE, 64)}, file)
    assert "lacks its trained projector" in refusal(folder)
    edit_json(folder / "adapter_config.json", modules_to_save=["mm_projector"])
    torch.save(adapter | trained, file)
    assert has_projector(folder, trained)


def test_a_frozen_projector_comes_from_pre_training(step, refusal, checkpoints):
    folder, pretrained = step
    shutil.copy(checkpoints("original-lora") / "config.json", folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./base")
    torch.save({}, folder / NON_LORA)
    assert "put the mm_projector.bin" in refusal(folder)
    torch.save(pretrained, folder / "mm_projector.bin")
    assert has_projector(folder, pretrained)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(checkpoints("original")))
    assert has_projector(folder, pretrained)


def test_a_step_over_a_language_model_is_not_taken_for_one(step, refusal, checkpoints):
    folder, trained = step
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./base")
    assert read(folder).description.vision is None
    torch.save(argparse.Namespace(freeze_mm_mlp_adapter=False), folder / "training_args.bin")
    assert "reads text only" in refusal(folder)
    shutil.copy(checkpoints("original-lora") / "config.json", folder)
    torch.save(trained, folder / NON_LORA)
    assert has_projector(folder, trained)


def test_a_module_that_was_trained_and_not_saved_is_refused(checkpoints, tmp_path, refusal):
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoints("llava"))
    tiny_original.save_adapter(model, folder := tmp_path / "adapter", checkpoints("llava"))
    edit_json(folder / "adapter_config.json", modules_to_save=["multi_modal_projector", "score"])
    assert "lacks the weights of multi_modal_projector" in refusal(folder)
    edit_json(folder / "adapter_config.json", modules_to_save=["score"])
    read(folder)


@pytest.mark.parametrize(
    ("recipe", "file"), [(tiny_original.lora, "adapter_model.bin"), (tiny_original.projector_only, "mm_projector.bin")]
)
def test_an_empty_file_does_not_give_the_base_model(checkpoints, tmp_path, build, recipe, file):
    torch.save({}, recipe(tmp_path / "model").folder / file)
    refused = build(tmp_path / "model", "--base-model", checkpoints("original"))
    assert (refused.status, f"{file} holds no trained weights" in refused.err) == (2, True)


@pytest.mark.parametrize(
    "said", [{"unfreeze_mm_vision_tower": True}, {"mm_tunable_parts": "mm_vision_tower,mm_mlp_adapter"}]
)
def test_a_trained_tower_must_be_held_or_named(copy, refusal, cli, tmp_path, said):
    edit_json((folder := copy("original")) / "config.json", **said)
    assert "Give --vision-tower the trained tower" in refusal(folder)
    assert cli("convert", folder, "-o", tmp_path / "out", "--vision-tower", folder / "tower").status == 0
    read(tiny_original.whole(tmp_path / "held", held=True, **said).folder)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("original", {"num_hidden_layers": 2}, "model.layers.2."),
        ("llava", {"multimodal_projector_bias": False}, "multi_modal_projector.linear_1.bias and 1 more"),
    ],
)
def test_weights_that_the_config_leaves_out_are_refused(copy, refusal, name, changes, named):
    edit_json((folder := copy(name)) / "config.json", **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize("name", ["multi_modal_projector.norm.weight", "vision_tower.encoder.layers.0.scale"])
def test_a_weight_that_a_fork_added_is_refused_but_a_buffer_is_not(copy, refusal, name):
    file = copy("llava") / "model.safetensors"
    tensors = {key: values.clone() for key, values in load_file(file).items()}
    save_file(tensors | {name: torch.ones(4)}, file)
    assert name in refusal(file.parent)
    idle = ("vision_tower.embeddings.position_ids", "v_head.summary.weight")
    save_file(tensors | {key: torch.ones(4) for key in idle}, file)
    read(file.parent)
