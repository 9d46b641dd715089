"""The server in which bugs are planted is true to transformers while it is healthy, and the marking is strict."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from PIL import Image

from eval.diagnosis.own_bugs import mark
from eval.planted.cases import cases
from eval.planted.engine import Engine
from eval.planted.sampling import Sampling
from eval.planted.server import serving
from tests.support import tiny


def assert_equals_generate(checkpoint, pictures, tiling=True, new_tokens=6):
    urls = ["data:image/png;base64," + base64.b64encode(picture).decode() for picture in pictures]
    words, start = {"type": "text", "text": "what is this"}, {"type": "text", "text": "Answer:"}
    sent = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    request = {
        "model": "model",
        "messages": [{"role": "user", "content": [*sent, words]}, {"role": "assistant", "content": "Answer:"}],
        "max_tokens": new_tokens,
        "temperature": 0,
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


@pytest.fixture(scope="module")
def engine(checkpoints):
    return Engine(checkpoints("llava"))


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def ask(client, text="what is this", stream=False, **settings):
    messages, settings = [{"role": "user", "content": text}], {"temperature": 0, "max_tokens": 24, **settings}
    return client.chat.completions.create(model="model", messages=messages, stream=stream, extra_body=settings)


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def joined(chunks, index=0):
    return "".join(chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].index == index)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "repetition_penalty": 1.7},
        {"temperature": 1.6, "top_p": 0.6},
        {"temperature": 1.4, "top_k": 5, "top_p": 0.8},
        {"temperature": 2.0, "min_p": 0.2, "repetition_penalty": 1.3},
    ],
)
def test_sampling_equals_generate_and_the_log_probabilities_are_raw(engine, client, settings):
    (choice,) = ask(client, seed=3, logprobs=True, **settings).choices
    prompt = engine.prepare([{"role": "user", "content": "what is this"}]).input_ids
    options = {"do_sample": True, "top_k": 0, **settings} if settings["temperature"] else settings
    torch.manual_seed(3)
    plain = engine.model.generate(
        prompt[None], max_new_tokens=24, output_logits=True, return_dict_in_generate=True, **options
    )
    tokens = plain.sequences[0, len(prompt) :]
    assert choice.message.content == engine.tokenizer.decode(tokens, skip_special_tokens=True)
    expected = torch.cat(plain.logits).log_softmax(-1)[range(len(tokens)), tokens]
    assert [place.logprob for place in choice.logprobs.content] == pytest.approx(expected.tolist(), abs=1e-3)


def test_frequency_and_presence_penalties_count_only_the_reply(engine):
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=1)
    assert engine.penalise(torch.zeros(4), [0], [1, 1, 2], sampling).tolist() == [0, -2, -1.5, 0]


def test_only_a_seed_repeats_a_sample(client):
    first, second = (texts(ask(client, temperature=1.5, seed=0, n=3)) for _ in range(2))
    assert first == second
    assert len(set(first)) == 3
    assert texts(ask(client, temperature=1.5, n=3)) != texts(ask(client, temperature=1.5, n=3))


def test_a_stream_keeps_split_characters_whole(client):
    settings = {"temperature": 5, "seed": 0, "n": 4, "max_tokens": 64}
    whole, chunks = texts(ask(client, **settings)), list(ask(client, stream=True, **settings))
    assert any("\x80" <= letter < "\u0800" for letter in "".join(whole))
    assert [joined(chunks, index) for index in range(4)] == whole


def test_a_reply_ends_before_its_stop_string_and_a_false_start_is_kept(client):
    (text,) = texts(ask(client))
    stop = next(text[at : at + 6] for at in range(3, len(text)) if text[at + 5].isascii())
    for stops, expected in [(stop, text[: text.index(stop)]), ([stop + "never", text[-2:] + "never"], text)]:
        assert texts(ask(client, stop=stops)) == [expected]
        assert joined(ask(client, stream=True, stop=stops)) == expected


@pytest.mark.parametrize(
    "wrong", [{"text": "x" * 512}, {"best_of": 2}, {"top_p": 0}, {"n": 2}, {"stop": ""}, {"max_tokens": 0}]
)
def test_a_bad_request_is_refused(client, wrong):
    with pytest.raises(openai.BadRequestError):
        ask(client, **wrong)


def test_a_reply_ends_with_the_context(client):
    reply = ask(client, "x" * 500)
    assert reply.usage.total_tokens == client.models.list().data[0].max_model_len == 512
    assert reply.choices[0].finish_reason == "length"


def test_requests_sent_together_overlap_and_get_their_own_replies(engine, client, monkeypatch):
    questions, company = ["a cat", "a dog", "describe this"], []
    alone = [texts(ask(client, question)) for question in questions]
    monkeypatch.setattr(engine, "gather_seconds", 0.2)
    monkeypatch.setattr(engine, "retire", lambda job: company.append(len(engine.running)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda question: texts(ask(client, question)), questions)) == alone
    assert company == [3, 2, 1]


def test_a_client_that_hangs_up_cancels_its_reply(engine, client, monkeypatch):
    reasons, retired = [], threading.Event()
    monkeypatch.setattr(engine, "step_seconds", 0.05)
    monkeypatch.setattr(engine, "retire", lambda job: reasons.append(job.finish_reason) or retired.set())
    with ask(client, stream=True) as stream:
        next(stream)
    assert retired.wait(10)
    assert reasons == ["cancelled"]


def test_the_seed_draws_the_parameters():
    assert cases(1) == cases(1) != cases(2)
    assert [len(cases(only=group)) for group in ("pair", "outside")] == [10, 6]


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
