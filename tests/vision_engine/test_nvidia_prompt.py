"""The prompt as NVIDIA's multimodal runner assembles it."""

import dataclasses

import pytest

from llava_trt.engine.nvidia_example import nvidia_prompter, runs_nvidia_example
from llava_trt.errors import UserError
from tests.support import tiny

IMAGE = [tiny.picture()]


def text_of(model, prompter, question="what is {this}"):
    ids = model.replace(prompt=prompter).embed(question, IMAGE)["input_ids"]
    return model.tokenizer.decode(ids, skip_special_tokens=False)


def test_llavas_prompt_has_a_second_bos_after_the_image(models):
    model, rest = models("llava", "hf"), "<image>" * 16 + "<s>what is {this} ASSISTANT:"
    assert not runs_nvidia_example(model)
    assert text_of(model, nvidia_prompter(model)) == f"<s>USER:\n{rest}"
    assert text_of(model, nvidia_prompter(model), "<image>\nwhat is {this}") == f"<s>USER:\n{rest}"
    assert text_of(model, nvidia_prompter(model, early=False)).endswith(f"the user's questions. USER: {rest}")
    with pytest.raises(UserError, match="one image and one question"):
        model.replace(prompt=nvidia_prompter(model)).embed("compare", IMAGE * 2)


def test_llava_next_on_mistral_has_none(models):
    model = models("llava-next", "hf")
    decoder = model.description.decoder.model_copy(update={"architecture": "mistral"})
    model = dataclasses.replace(model, description=model.description.model_copy(update={"decoder": decoder}))
    assert text_of(model, nvidia_prompter(model)).replace("<image>", "") == "<s>[INST] \nwhat is {this} [/INST]"


@pytest.mark.parametrize("name", ["idefics3", "llava-next", "text"])
def test_other_models_have_no_such_prompt(models, name):
    assert nvidia_prompter(models(name, "hf")) is None
