"""Each test shows that one of transformers' private names still does what we use it for."""

import ast
from pathlib import Path

import pytest
import torch
import transformers

import llava_trt
from llava_trt.backends.hf import internals

LLAVA = transformers.LlavaForConditionalGeneration
IDS = torch.tensor([[1, 40, 41]])


@pytest.fixture(scope="module")
def model(checkpoints):
    return LLAVA.from_pretrained(checkpoints("llava"))


def test_generation_defaults():
    defaults = internals.generation_defaults(transformers.GenerationConfig())
    assert (defaults["top_k"], defaults["do_sample"], defaults["repetition_penalty"]) == (50, False, 1)


def test_decoding_loop(model):
    ours = model.generate(IDS, max_new_tokens=4, custom_generate=internals.decoding_loop)
    assert ours.tolist() == model.generate(IDS, max_new_tokens=4).tolist()


def test_one_token_longer(model):
    arguments = {"attention_mask": torch.ones_like(IDS), "position_ids": torch.arange(3)[None]}
    longer = internals.one_token_longer(model, arguments)
    assert (longer["attention_mask"].tolist(), longer["position_ids"].tolist()) == ([[1, 1, 1, 1]], [[0, 1, 2, 3]])


def test_takes_encoded_images(model, checkpoints):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(checkpoints("text"))
    assert (internals.takes_encoded_images(model), internals.takes_encoded_images(text_only)) == (True, False)


def test_loading_as(checkpoints):
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    with internals.loading_as(LLAVA, {name: torch.bfloat16}):
        loaded = LLAVA.from_pretrained(checkpoints("llava"), dtype=torch.float32)
    assert [key for key, weight in loaded.named_parameters() if weight.dtype == torch.bfloat16] == [name]


def test_kept_in_float32(checkpoints):
    def dtypes():
        loaded = LLAVA.from_pretrained(checkpoints("llava"), dtype=torch.bfloat16).model
        return loaded.vision_tower.dtype, loaded.language_model.dtype

    with internals.kept_in_float32(LLAVA, ("vision_tower",)):
        assert dtypes() == (torch.float32, torch.bfloat16)
    assert dtypes() == (torch.bfloat16, torch.bfloat16)


def test_eager_attention(model, monkeypatch):
    def fused(*_, **__):
        raise RuntimeError("the fused kernel ran")

    expected = model(IDS).logits
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused)
    with internals.eager_attention(model):
        assert torch.allclose(model(IDS).logits, expected, atol=1e-3)
    with pytest.raises(RuntimeError, match="fused"):
        model(IDS)


def test_no_other_module_uses_a_private_name(model):
    theirs = {name for owner in (model, model.config, model.generation_config) for name in dir(owner)}
    private = {name for name in theirs if name.startswith("_") and not name.endswith("__")}
    users = {
        path.name
        for path in Path(llava_trt.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    }
    assert users == {"internals.py"}
