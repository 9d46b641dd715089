"""The families that have no description, against transformers with no code of ours in the way."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers

import llava_trt
from eval.accuracy.parity import Plain, compare
from llava_trt.errors import UserError
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.prompt.placeholders import image_spans
from llava_trt.stages import TappedTower
from tests.multiple_choice.files import question_rows, save
from tests.server.support import image, serving, text_of
from tests.support import tiny, tiny_others
from tests.support.plain import question
from tests.support.shared_data import shared

PICTURES = (tiny.picture(1, (150, 70)), tiny.picture(2, (60, 130)))
GREEDY = {"temperature": 0, "max_new_tokens": 4}


def assert_plain(plain, model, text, pictures):
    parity = compare(plain, model, text, pictures, tokens=8)
    assert parity.same_tokens
    assert parity.kl.max() < 1e-8


@pytest.mark.parametrize("name", tiny_others.RECIPES)
def test_greedy_tokens_are_plain_generate_s(models, plain, name):
    model = models(name, "hf")
    assert not model.pipeline.hidden
    assert model.pipeline.language.capabilities == set(Capability)
    assert isinstance(model.pipeline.vision, TappedTower)
    # Text comes last, as some models keep an offset from the positions of the prompt before.
    for pictures in (PICTURES[:1], PICTURES, ()):
        assert_plain(plain(name), model, "what is this", pictures)


@pytest.mark.parametrize("name", tiny_others.PUBLISHED)
def test_with_the_published_configs_and_templates(tmp_path, name):
    folder = tiny_others.RECIPES[name](tmp_path, shared(f"configs/{tiny_others.PUBLISHED[name]}"))
    with llava_trt.load(folder, backend="hf") as model:
        assert not model.pipeline.hidden
        assert_plain(Plain(folder), model, "这是什么?", PICTURES)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_embeddings_go_in_with_their_prompt_and_never_alone(models, name):
    model = models(name, "hf")
    own, other = (model.embed("what", [tiny.picture(seed)]) for seed in (1, 2))

    injected = model.generate("what", [tiny.picture(1)], inputs_embeds=other, logits=True, **GREEDY)

    expected = model.generate("what", [tiny.picture(2)], logits=True, **GREEDY)
    np.testing.assert_array_equal(injected.raw_logits, expected.raw_logits)
    for alone in (own, own["inputs_embeds"]):
        with pytest.raises(UserError, match="embeddings alone are not enough"):
            model.generate(inputs_embeds=alone)


@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
def test_positions_and_masks_follow_an_edit_of_the_tokens(models, name):
    pipeline = models(name, "hf").pipeline
    asked = question("what is this", PICTURES[0])
    longer = replace(asked, messages=(replace(asked.messages[0], parts=("the cat", *asked.messages[0].parts)),))
    prompt, embeds = pipeline.prepare(longer)
    edited = replace(prompt, extras=pipeline.prepare(asked)[0].extras)

    def logits(prompt, embeds):
        request = LanguageRequest(prompt, embeds, Sampling(max_new_tokens=2), raw_logits=True)
        return pipeline.submit(request).result().raw_logits

    assert edited.extras != prompt.extras
    np.testing.assert_array_equal(logits(edited, embeds), logits(prompt, embeds))
    cut = prompt.image_spans[0].stop - 1
    token_ids = prompt.token_ids[:cut]
    fewer = replace(prompt, token_ids=token_ids, image_spans=image_spans(token_ids, token_ids[-1]))
    with pytest.raises(UserError, match="do not fit the positions"):
        logits(fewer, embeds[:cut])


def test_a_model_that_the_stages_cannot_equal_runs_in_one_piece(checkpoints, plain, monkeypatch, caplog):
    call = transformers.InternVLProcessor.__call__

    def darker_together(self, *arguments, **options):
        inputs = call(self, *arguments, **options)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"] / len(inputs["pixel_values"])
        return inputs

    monkeypatch.setattr(transformers.InternVLProcessor, "__call__", darker_together)
    with llava_trt.load(checkpoints("internvl"), backend="hf") as model:
        assert "runs in one piece" in caplog.text
        assert {"preprocess", "vision"} <= model.pipeline.hidden
        for pictures in (PICTURES, ()):
            assert_plain(plain("internvl"), model, "what is this", pictures)
        with pytest.raises(UserError, match="cannot be read"):
            model.embed("what", PICTURES)
        with pytest.raises(UserError, match="cannot be replaced"):
            model.replace(vision=print)


def test_generate_eval_and_serve(models, checkpoints, cli, tmp_path):
    folder, model = checkpoints("qwen3-vl"), models("qwen3-vl", "hf")
    expected = model.generate("what", [tiny.picture(3)], **GREEDY)
    (picture := tmp_path / "picture.png").write_bytes(tiny.picture(3))
    asked = ("--backend", "hf", "--max-new-tokens", 4, "--json")

    generated = cli("generate", folder, "--prompt", "what", "--image", picture, *asked)
    scored = cli("eval", folder, "--data", save(tmp_path / "q.tsv", question_rows(1)), "-o", tmp_path / "run", *asked)
    with serving(model) as server:
        served = server.chat(image(3), "what", temperature=0, max_tokens=4, return_token_ids=True)
        ids = served.json()["prompt_token_ids"]
        from_ids = server.chat(image(3), "other words", temperature=0, max_tokens=4, prompt_token_ids=ids)

    assert generated.json["token_ids"] == expected.token_ids
    assert scored.status == 0, scored.err
    assert text_of(served) == text_of(from_ids) == expected.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("build", "--backend", "onnx", "-o", "engine"), "No engine can be built.*'gemma3'.*--backend hf.*--reference"),
        (("generate", "--prompt", "what", "--backend", "onnx"), "No engine can be built"),
        (("generate", "--prompt", "what", "--backend", "hf", "--no-tiling"), "Leave out --no-tiling"),
        (("generate", "--prompt", "what", "--backend", "hf", "--template", "plain"), "a Jinja file"),
        (("generate", "--prompt", "what", "--backend", "hf", "--vision-dtype", "float16"), "one dtype"),
    ],
)
def test_refusals(checkpoints, cli, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    outcome = cli(arguments[0], checkpoints("gemma3"), *arguments[1:])
    assert outcome.status == 2
    assert re.search(message, " ".join(outcome.err.split()))
    assert not list(tmp_path.iterdir())


OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class Config(transformers.InternVLConfig):
    model_type = "home_made"
class Model(transformers.InternVLForConditionalGeneration):
    config_class = Config
"""


def test_a_checkpoint_s_own_code_runs_only_on_the_flag(checkpoints, models, tmp_path, monkeypatch):
    folder, marker = shutil.copytree(checkpoints("internvl"), tmp_path / "model"), tmp_path / "ran"
    code = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "home_made", "auto_map": code}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    Plain(checkpoints("internvl")).model.save_pretrained(tmp_path / "weights", save_original_format=False)
    shutil.copy(tmp_path / "weights" / "model.safetensors", folder)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    with pytest.raises(UserError, match="--trust-remote-code"):
        llava_trt.load(folder, backend="hf")
    with pytest.raises(UserError, match="No engine can be built"):
        llava_trt.load(folder, backend="onnx", trust_remote_code=True)
    assert not marker.exists()
    with llava_trt.load(folder, backend="hf", trust_remote_code=True) as model:
        reply = model.generate("what", PICTURES, **GREEDY)

    assert marker.exists()
    assert reply.token_ids == models("internvl", "hf").generate("what", PICTURES, **GREEDY).token_ids


@pytest.mark.parametrize("name", tiny_others.TEXT_RECIPES)
def test_text_only_and_encoder_decoder_models_answer_as_plain_generate_and_are_not_built(tmp_path, name):
    folder = tiny_others.TEXT_RECIPES[name](tmp_path)
    kind = transformers.AutoModelForSeq2SeqLM if name in ("bart", "t5") else transformers.AutoModelForCausalLM
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("what is this", return_tensors="pt")
    wanted = {"max_new_tokens": 8, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    plain = kind.from_pretrained(folder).generate(**inputs, **wanted)
    with llava_trt.load(folder, backend="hf") as model:
        reply = model.generate("what is this", max_new_tokens=8, logits=True)
        if name == "bart":  # The prompt may fill its positions, since the reply has its own.
            assert model.generate("~" * 127, max_new_tokens=8).prompt_tokens == 128
            with pytest.raises(UserError, match="needs 129 positions"):
                model.generate("~" * 128)

    assert reply.token_ids == plain.sequences[0, -len(plain.logits) :].tolist()
    np.testing.assert_allclose(reply.raw_logits, np.concatenate(plain.logits), atol=1e-5)
    with pytest.raises(UserError, match=r"No engine can be built.*--backend hf"):
        llava_trt.load(folder, backend="onnx")
