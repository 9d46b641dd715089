"""Folders as training code really leaves them, and repositories as the hub really holds them."""

import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import llava_trt
from llava_trt.checkpoint.original.towers import load_tower
from llava_trt.checkpoint.reader import read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.checkpoint.tower_source import OpenClipTower
from llava_trt.errors import UserError
from llava_trt.options import CheckpointOptions
from tests.families.support import edit_json
from tests.support import tiny, tiny_original
from tests.support.plain import question, read

pytestmark = pytest.mark.usefixtures("no_hub")


@pytest.fixture
def copy(checkpoints, tmp_path):
    return lambda name: shutil.copytree(checkpoints(name), tmp_path / name)


def add_tensors(file, tensors):
    torch.save(torch.load(file) | tensors, file)


def test_transformers_keys_in_an_original_config_are_passed_over(checkpoints, copy):
    file = copy("original") / "config.json"
    config = json.loads(file.read_text()) | {"vision_config": {"model_type": "clip_vision_model"}, "text_config": {}}
    del config["vocab_size"]
    tiny_original.write_json(file, config)
    assert read(file.parent).description == read(checkpoints("original")).description


def test_qlora_is_merged_into_an_unquantised_base(copy):
    folder, quantised = copy("original-lora"), {"quantization_config": {"load_in_4bit": True}}
    edit_json(folder / "config.json", **quantised, vocab_size=385, pad_token_id=384)
    llava_trt.load(folder, backend="hf").close()
    edit_json(folder / "base" / "config.json", **quantised)
    with pytest.raises(UserError, match=r"quantization_config.*--base-model"):
        read(folder)


def test_an_original_lora_may_bring_its_tokenizer(copy):
    folder = copy("original-lora")
    tiny_original.save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=["<box>"])
    assert read(folder).tokenizer.token_to_id("<box>") == tiny_original.VOCAB_SIZE


def test_a_lora_may_hold_part_of_the_tower(copy):
    folder, name = copy("original-lora"), f"base_model.model.{tiny_original.HELD}vision_model.pre_layrnorm.bias"
    add_tensors(folder / "non_lora_trainables.bin", {name: torch.ones(32)})
    assert read(folder).weights["tower.pre_norm.bias"].all()
    add_tensors(folder / "non_lora_trainables.bin", {name: torch.ones(0)})
    with pytest.raises(UserError, match="ZeRO-3"):
        read(folder)


@pytest.mark.parametrize("name", ["model.mm_projector.1.weight", "model.vision_tower.trunk.norm.weight"])
def test_a_forks_own_image_weights_are_not_dropped(copy, name):
    folder = copy("original")
    add_tensors(folder / "pytorch_model-00001-of-00002.bin", {name: torch.ones(64)})
    with pytest.raises(UserError, match=name):
        read(folder)


def test_a_siglip_tower_without_its_last_block_ends_at_the_one_before(tmp_path):
    tiny_original.whole(tmp_path, tower="siglip", held=True, safetensors=True, mm_vision_select_layer=-1)
    file = tmp_path / "model.safetensors"
    save_file({name: values for name, values in load_file(file).items() if "encoder.layers.2." not in name}, file)
    assert read(tmp_path).description.vision.tower.feature_layers == (2,)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_copy_of_a_tied_table_leaves_the_head_alone(checkpoints, tmp_path):
    base = checkpoints("llava-siglip-qwen2")
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    model = tiny_original.save_adapter(model, tmp_path / "adapter", base, modules_to_save=["embed_tokens"])
    table, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    assert not torch.equal(table, head)
    for folder in (tmp_path / "adapter", llava_trt.convert(tmp_path / "adapter", tmp_path / "merged")):
        checkpoint = read(folder)
        assert not checkpoint.description.decoder.tied_head
        assert np.array_equal(checkpoint.weights["decoder.embed_tokens.weight"], table)
        assert np.array_equal(checkpoint.weights["decoder.lm_head.weight"], head)


def test_an_adapter_takes_from_its_base_what_it_lacks_of_a_processor(checkpoints, tmp_path):
    base = checkpoints("llava")
    tiny_original.save_adapter(transformers.AutoModelForImageTextToText.from_pretrained(base), tmp_path, base)
    tiny.tokenizer().save_pretrained(tmp_path)
    transformers.CLIPImageProcessorPil(size=32, crop_size=32, image_std=0.5).save_pretrained(tmp_path)
    own = "Look. " + tiny.PARTS_TEMPLATE
    for saved, used in ((tiny.STRING_TEMPLATE, tiny.PARTS_TEMPLATE), (own, own)):
        (tmp_path / "chat_template.jinja").write_text(saved)
        description = read(tmp_path).description
        assert (description.chat.template, description.vision.preprocessing.std[0]) == (used, 0.5)


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("llava", "processor_config.json", r"processor\.save_pretrained"),
        ("text", "tokenizer.json", "no tokenizer.json"),
    ],
)
def test_a_model_saved_without_its_processor_is_refused(copy, name, lost, message):
    (folder := copy(name)).joinpath(lost).unlink()
    with pytest.raises(UserError, match=message):
        read(folder)


def test_an_older_processor_is_completed_in_a_conversion(copy, tmp_path):
    edit_json((folder := copy("llava")) / "processor_config.json", patch_size=None, num_additional_image_tokens=0)
    settings = json.loads((llava_trt.convert(folder, tmp_path / "out") / "processor_config.json").read_text())
    assert (settings["patch_size"], settings["num_additional_image_tokens"]) == (8, 1)


def test_an_original_lora_refuses_a_converted_base(checkpoints):
    with pytest.raises(UserError, match="transformers' format"):
        locate(checkpoints("original-lora"), options=CheckpointOptions(base_model=checkpoints("llava")))


def test_a_named_template_starts_and_ends_a_text_models_turn(copy):
    folder = copy("text")
    edit_json(folder / "generation_config.json", eos_token_id=3)
    checkpoint = read_checkpoint(locate(folder, options=CheckpointOptions(template="vicuna_v1")))
    assert checkpoint.description.generation["eos_token_id"] == [3, 2]
    with llava_trt.load(folder, backend="hf", template="vicuna_v1") as model:
        assert model.pipeline.sampling.eos_token_ids == (3, 2)
        assert model.pipeline.prompt(question("what"), []).token_ids[0] == 1


@pytest.mark.parametrize(
    ("prefix", "stored", "wanted"),
    [
        ("", ["open_clip_model.safetensors", "pytorch_model.bin"], "pytorch_model.bin"),
        ("", ["open_clip_model.safetensors", "model.safetensors"], "model.safetensors"),
        ("hf-hub:", ["model.safetensors", "open_clip_pytorch_model.bin"], "open_clip_pytorch_model.bin"),
    ],
)
def test_a_tower_in_two_formats_is_fetched_in_the_one_that_is_read(
    checkpoints, tmp_path, monkeypatch, prefix, stored, wanted
):
    def download(_, allow_patterns, ignore_patterns, **__):
        for name in stored:
            if any(fnmatch(name, p) for p in allow_patterns) and not any(fnmatch(name, p) for p in ignore_patterns):
                (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    locate(checkpoints("original"), options=CheckpointOptions(vision_tower=f"{prefix}some/tower"))
    assert [file.name for file in tmp_path.iterdir()] == [wanted]


def test_an_open_clip_folder_is_found_again_from_anywhere(checkpoints, monkeypatch):
    monkeypatch.chdir(folder := checkpoints("original-open-clip"))
    source = locate(folder, options=CheckpointOptions(vision_tower="local-dir:tower"))
    assert source.options.vision_tower == f"local-dir:{folder / 'tower'}"


@pytest.mark.parametrize("architecture", ["ViT-B-32", "ViT-B-32-quickgelu"])
def test_quick_gelu_weights_in_a_gelu_architecture_get_a_warning(architecture, caplog):
    tower = load_tower(OpenClipTower("", architecture, None, "openai"), {})
    assert ("QuickGELU" in caplog.text) == (tower.config.hidden_act == "gelu") == (architecture == "ViT-B-32")
