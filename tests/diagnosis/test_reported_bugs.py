"""The healthy Qwen engine equals transformers, and each reported bug shows on an ordinary request.

Ids are numbers and assertions are on plain values, so that a failure tells nothing about a held-out bug.
"""

import io
from functools import cache

import pytest
import torch
import transformers
from PIL import Image

from eval.planted.engine import Job, load_model
from eval.planted.reported import STAGES, checkpoint, fresh, held_out, make_engine, practice
from eval.planted.reported.base import QWEN
from eval.planted.reported.qwen_engine import QwenEngine
from eval.planted.sampling import Sampling
from eval.planted.server import serving
from eval.planted.triggered.client import ask, user
from tests.support import tiny

BUGS = practice.BUGS + held_out.BUGS + fresh.BUGS
ORDINARY = [
    (tiny.picture(7, (320, 240), "JPEG"), "describe this image"),
    (tiny.picture(8), "what is this"),
    (tiny.picture(9, (90, 160)), "what is in this picture"),
]
REPLY_TOKENS = 24
NOTICEABLE = 1e-4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reported")


@pytest.fixture(scope="module")
def healthy_reply(folder):
    @cache
    def engine(model):
        return make_engine(folder, next(bug for bug in BUGS if bug.model == model), planted=False)

    return cache(lambda model, parts: reply(engine(model), parts))


def reply(engine, parts):
    job = engine.job = Job(user(*parts), sampling=Sampling(temperature=0), max_tokens=REPLY_TOKENS)
    job.prepared = engine.prepare(job.messages)
    return job, list(engine.generate(job.prepared, job))


def differ(one, other):
    (job, steps), (other_job, other_steps) = one, other
    if (job.text, job.reply) != (other_job.text, other_job.reply):
        return True
    gaps = (abs(a.logprobs[a.token] - b.logprobs[b.token]) for a, b in zip(steps, other_steps, strict=True))
    return bool(max(gaps) > NOTICEABLE)


def test_the_halves_are_alike_and_share_no_report():
    sizes = [(len(half.BUGS), sum(bug.model.startswith(QWEN) for bug in half.BUGS)) for half in (practice, held_out)]
    titles, sources = len({bug.title for bug in BUGS}), len({bug.source for bug in BUGS})
    described = all(bug.truth and bug.stages and bug.stages <= STAGES for bug in BUGS)
    assert sizes == [(22, 11), (22, 11)]
    assert titles == sources == 64
    assert described


@pytest.mark.parametrize("parts", [*ORDINARY, ("what is a cat",), ORDINARY[2] + ORDINARY[0]], ids=range(5))
def test_the_healthy_qwen_engine_equals_transformers(folder, healthy_reply, parts):
    processor = transformers.AutoProcessor.from_pretrained(path := checkpoint(folder, QWEN))
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(path, backend="pil")
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    expected = load_model(path, "float32").generate(
        **processor(text=[text], images=images or None, return_tensors="pt"),
        max_new_tokens=REPLY_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    _, steps = healthy_reply(QWEN, parts)
    logits = torch.stack([step.logits for step in steps])
    torch.testing.assert_close(logits, torch.cat(expected.logits), atol=NOTICEABLE, rtol=0)


def test_the_qwen_engine_can_be_served(folder, healthy_reply):
    with serving(QwenEngine(checkpoint(folder, QWEN))) as url:
        served = ask(url, user(*ORDINARY[0]), temperature=0, max_tokens=REPLY_TOKENS)
    assert served.text == healthy_reply(QWEN, ORDINARY[0])[0].text


@pytest.mark.parametrize("number", range(len(BUGS)))
def test_an_ordinary_request_shows_the_bug(folder, healthy_reply, number):
    planted = make_engine(folder, bug := BUGS[number])
    shown = any(differ(reply(planted, parts), healthy_reply(bug.model, parts)) for parts in ORDINARY)
    assert shown
