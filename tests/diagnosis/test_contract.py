"""`check_subject`, on a runtime made of plain transformers and on one-line breaches of it."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import llava_trt
from tests.docs.test_docs import ROOT, blocks
from tests.support.tiny import picture


@pytest.fixture(scope="module")
def runtime(checkpoints):
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoints("llava"))
    processor = transformers.AutoProcessor.from_pretrained(checkpoints("llava"))

    def opened(files):
        return [Image.open(io.BytesIO(file)).convert("RGB") for file in files]

    def pixels(files):
        return [processor.image_processor(image, return_tensors="np").pixel_values for image in opened(files)]

    def tokenize(messages, files):
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        ids = processor(text=text, images=opened(files) or None).input_ids[0]
        return [-1 if token == model.config.image_token_id else token for token in ids]

    @torch.inference_mode()
    def forward(ids, pixel_values):
        ids = torch.tensor(ids)
        embeds = model.get_input_embeddings()(ids.clamp(min=0))
        if pixel_values:
            features = model.get_image_features(torch.tensor(np.concatenate(pixel_values))).pooler_output
            embeds[ids < 0] = torch.cat(list(features))
        return model(inputs_embeds=embeds[None]).logits[0].numpy()

    def generate(ids, files, count, pixel_values=None, forced=()):
        made, logits = [], []
        while len(made) < (len(forced) or count) and (forced or processor.tokenizer.eos_token_id not in made):
            logits.append(forward([*ids, *made], pixel_values or pixels(files))[-1])
            made.append(forced[len(made)] if forced else int(logits[-1].argmax()))
        return made, logits

    return SimpleNamespace(pixels=pixels, tokenize=tokenize, forward=forward, generate=generate)


class Runtime(llava_trt.Subject):
    shows = frozenset({"pixel_values", "input_ids", "prompt_logits", "output_ids", "logits", "prompt_tokens"})
    takes = frozenset({"requests", "pixel_values", "input_ids", "forced_ids"})

    def __init__(self, runtime, breach=None):
        self._runtime, self._breach = runtime, breach

    def show(self, point, query):
        runtime, breach = self._runtime, self._breach
        given = {name: value for name, value in query.given.items() if breach != f"ignores {name}"}
        if point in given or breach == f"no {point}":
            return given.get(point)
        if point == "input_ids":
            return runtime.tokenize(query.messages, query.images)
        if point == "pixel_values":
            return [
                np.moveaxis(tiles, 1, 3 if breach == "channels last" else 1) for tiles in runtime.pixels(query.images)
            ]
        logits = runtime.forward([*self.show("input_ids", query), *query.forced_ids], self.show("pixel_values", query))
        return logits[np.array(query.positions) - (breach == "off by one")]

    def reply(self, query):
        breach, ids = self._breach, self.show("input_ids", query)
        count, forced = query.max_new_tokens + (breach == "long"), () if breach == "free" else query.forced_ids
        made, logits = self._runtime.generate(ids, [], count, self.show("pixel_values", query), forced)
        logits = {"no logits": None, "last logits": logits[-1]}.get(breach, logits)
        return {"output_ids": made, "logits": logits, "prompt_tokens": len(ids) - ids.count(-1) * (breach == "count")}

    def replies(self, queries):
        return super().replies(list(queries)[self._breach == "drops one" :])


def test_a_subject_that_keeps_the_contract_passes(runtime, models):
    assert llava_trt.check_subject(Runtime(runtime), models("llava", "hf")) == []


@pytest.mark.parametrize(
    ("breach", "words"),
    [
        ("ignores pixel_values", "ignores query.given['pixel_values']"),
        ("ignores input_ids", "ignores query.given['input_ids']"),
        ("no prompt_logits", "show('prompt_logits') returns None"),
        ("channels last", "Order the axes"),
        ("off by one", "last position"),
        ("long", "max_new_tokens"),
        ("free", "forced_ids"),
        ("no logits", "reply has no logits"),
        ("last logits", "[output tokens, vocabulary]"),
        ("count", "prompt_tokens"),
        ("drops one", "once for each query"),
    ],
)
def test_each_breach_is_named(runtime, models, breach, words):
    assert words in " ".join(llava_trt.check_subject(Runtime(runtime, breach), models("llava", "hf")))


def test_a_class_in_place_of_an_instance_is_refused():
    with pytest.raises(llava_trt.UserError, match="an instance"):
        llava_trt.check_subject(Runtime, "a-checkpoint")


def test_the_manual_s_example_runs(runtime, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cat.jpg").write_bytes(picture(format="JPEG"))
    names = {"llava_trt": llava_trt, "runtime": runtime, "checkpoint": models("llava", "hf")}
    exec(*blocks(ROOT / "docs/plug-ins.md", "python"), names)
    assert (names["result"]["flips"], names["result"]["stages"]["prompt"]) == (0, "agrees")
