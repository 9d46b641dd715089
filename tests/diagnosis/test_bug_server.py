"""The server in which bugs are planted is true to transformers while it is healthy, and the marking is strict."""

import base64
import io

import openai
import pytest
import torch
import transformers
from PIL import Image

from eval.bug_bench import mark
from eval.bug_cases import cases
from eval.bug_engine import Engine
from eval.bug_server import serving
from tests.support import tiny


def assert_equals_generate(checkpoint, pictures, tiling=True, new_tokens=6):
    urls = ["data:image/png;base64," + base64.b64encode(picture).decode() for picture in pictures]
    words, start = {"type": "text", "text": "what is this"}, {"type": "text", "text": "Answer:"}
    sent = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    request = {
        "model": "model",
        "messages": [{"role": "user", "content": [*sent, words]}, {"role": "assistant", "content": "Answer:"}],
        "max_tokens": new_tokens,
        "extra_body": {"continue_final_message": True, "add_generation_prompt": False},
    }
    with serving(Engine(checkpoint, tiling=tiling)) as url, openai.OpenAI(base_url=url, api_key="none") as client:
        reply = client.chat.completions.create(**request, logprobs=True, top_logprobs=20)
        streamed = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**request, stream=True)]

    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
    processor.image_processor.do_image_splitting = tiling
    images = [{"type": "image", "image": Image.open(io.BytesIO(picture))} for picture in pictures]
    turns = [{"role": "user", "content": [*images, words]}, {"role": "assistant", "content": [start]}]
    inputs = processor.apply_chat_template(
        turns, continue_final_message=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    plain = model.generate(**inputs, max_new_tokens=new_tokens, output_logits=True, return_dict_in_generate=True)

    length = inputs["input_ids"].shape[1]
    text = processor.decode(plain.sequences[0, length:], skip_special_tokens=True)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, length)
    assert "".join(filter(None, streamed)) == text
    shown = [[token.logprob for token in place.top_logprobs] for place in reply.choices[0].logprobs.content]
    expected = torch.cat(plain.logits).log_softmax(-1).topk(20).values
    torch.testing.assert_close(torch.tensor(shown), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_a_healthy_server_equals_generate(checkpoints, name):
    assert_equals_generate(checkpoints(name), [tiny.picture(0), tiny.picture(1, (40, 70))])


def test_the_seed_draws_the_parameters():
    assert cases(1) == cases(1) != cases(2)
    assert [len(cases(only=group)) for group in ("pair", "outside")] == [10, 10]


def cause(stages, *names, rows=10):
    return {
        "stages": stages.split(),
        "bugs": [{"name": name, "reproduces": {"rows": rows, "of": 10}} for name in names],
    }


@pytest.mark.parametrize(
    ("only", "causes", "expected"),
    [
        ("resize + two BOS", [cause("preprocess", "resize-filter"), cause("prompt", "prompt-tokens")], "named and"),
        ("resize + two BOS", [cause("preprocess", "resize-filter"), cause("prompt")], "unnamed"),
        ("resize + two BOS", [cause("preprocess", "resize-filter", "tiling")], "WRONG name"),
        ("sliding window", [cause("language", "attention-mask", rows=8)], "unnamed"),
        ("layer skipped", [cause("language", "rope")], "WRONG name"),
        ("layer skipped", [cause("language"), cause("vision projector")], "wrong stage"),
        ("layer skipped", [cause("splice language")], "unnamed"),
        ("layer skipped", [], "no drift seen"),
        ("healthy quiz in float16", [cause("language")], "wrong stage"),
    ],
)
def test_marking(only, causes, expected):
    (case,) = cases(only=only)
    assert mark(case, {"verdict": "drift" if causes else "match", "causes": causes}).startswith(expected)
