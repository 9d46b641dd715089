import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import llava_trt
from eval.accuracy.parity import Plain
from llava_trt.checkpoint.source import locate
from llava_trt.errors import UserError
from llava_trt.options import CheckpointOptions
from tests.families.support import NEW_TOKENS, PICTURES, QUESTION, edit_json
from tests.support.plain import read
from tests.support.tiny_original import save_adapter

pytestmark = pytest.mark.usefixtures("no_hub")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llava", {"modules_to_save": ["multi_modal_projector"], "alpha_pattern": {"v_proj": 3}, "use_rslora": True}),
        ("llava-next", {"target_modules": ["embed_tokens", "lm_head", "linear_1", "fc1", "patch_embedding"]}),
        ("text", {"rank_pattern": {"q_proj": 2}}),
    ],
)
def test_a_peft_adapter_is_merged_as_peft_merges_it(checkpoints, tmp_path, name, settings):
    plain, pictures = Plain(checkpoints(name), vision=name != "text"), PICTURES[1:2] * (name != "text")
    inputs = plain.inputs(QUESTION, *pictures)
    unadapted = plain.generate(inputs, max_new_tokens=NEW_TOKENS)[0]
    plain.model = save_adapter(plain.model, tmp_path / "adapter", checkpoints(name), **settings)
    token_ids, logits, _ = plain.generate(inputs, max_new_tokens=NEW_TOKENS)
    assert token_ids != unadapted

    for backend in ("onnx", "hf"):
        with llava_trt.load(tmp_path / "adapter", backend=backend, threads=1) as model:
            reply = model.generate(QUESTION, pictures, max_new_tokens=NEW_TOKENS, logits=True)
        assert reply.token_ids == token_ids
        np.testing.assert_allclose(reply.raw_logits, logits, atol=1e-3)
    converted = Plain(llava_trt.convert(tmp_path / "adapter", tmp_path / "merged"), vision=name != "text")
    np.testing.assert_allclose(converted.generate(inputs, max_new_tokens=NEW_TOKENS)[1], logits, atol=1e-3)


def test_an_adapter_may_bring_new_tokens(checkpoints, tmp_path):
    plain = Plain(checkpoints("llava"))
    tokenizer = plain.processor.tokenizer
    tokenizer.add_tokens(["<box>"])
    plain.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    merged = save_adapter(plain.model, tmp_path, checkpoints("llava"), modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(tmp_path)
    with llava_trt.load(tmp_path, backend="hf") as model:
        assert model.tokenizer.token_to_id("<box>") == len(tokenizer) - 1
        assert np.array_equal(
            model.pipeline.embed([len(tokenizer) - 1]), merged.get_input_embeddings().weight.data[-1:]
        )


@pytest.fixture
def lora(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("original-lora"), tmp_path / "lora")


def test_a_base_that_has_moved_is_given_by_flag(checkpoints, lora, tmp_path):
    (lora / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="--base-model"):
        locate(lora)
    found = locate(lora, options=CheckpointOptions(base_model=tmp_path / "elsewhere"))
    assert found.identity == locate(checkpoints("original-lora")).identity


@pytest.mark.parametrize("part", ["base", "tower"])
def test_the_base_and_the_tower_count_in_the_identity(lora, part):
    before, tensors = locate(lora).identity, load_file(lora / part / "model.safetensors")
    save_file({name: values[None] for name, values in tensors.items()}, lora / part / "model.safetensors")
    assert locate(lora).identity != before


@pytest.mark.parametrize(
    "changes", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"fan_in_fan_out": True}]
)
def test_an_adapter_that_is_not_plain_lora_is_refused_by_key(lora, changes):
    edit_json(lora / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=next(iter(changes))):
        read(lora)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers.2.", "layers.9.", "fits no weight"),
        ("layers.2.mlp.up_proj.lora_B", "layers.2.mlp.up_proj.lora_C", "plain LoRA factor"),
        ("layers.2.mlp.up_proj.lora_B", "layers.2.mlp.other.lora_B", "incomplete"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(lora, old, new, message):
    tensors = torch.load(lora / "adapter_model.bin")
    torch.save({name.replace(old, new): values for name, values in tensors.items()}, lora / "adapter_model.bin")
    with pytest.raises(UserError, match=message):
        read(lora)


@pytest.mark.parametrize(
    ("lost", "message"), [("non_lora_trainables.bin", "projector"), ("adapter_model.bin", "adapter")]
)
def test_a_missing_file_is_refused(lora, lost, message):
    (lora / lost).unlink()
    with pytest.raises(UserError, match=message):
        read(lora)


def test_an_adapter_beside_a_whole_model_is_ambiguous(lora):
    shutil.copy(lora / "base" / "model.safetensors", lora)
    with pytest.raises(UserError, match="may or may not be merged"):
        locate(lora)


def test_an_adapter_on_a_tied_head_is_refused(checkpoints, tmp_path):
    base = checkpoints("llava-siglip-qwen2")
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    save_adapter(model, tmp_path, base, target_modules=["lm_head"])
    with pytest.raises(UserError, match="ties together"):
        read(tmp_path)
