"""Every feature through the official client. LLAVA_TRT_TEST_SERVE_MODEL runs them on another model."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import safetensors.numpy
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import llava_trt
from tests.server.support import image, serving, user
from tests.support import tiny

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ASKED = [user(image(0), "Describe this image.")]
STORY = "Once upon a time"
LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def model(models):
    if name := os.environ.get("LLAVA_TRT_TEST_SERVE_MODEL"):
        with llava_trt.load(name, tiling=False) as loaded:
            yield loaded
    else:
        yield models("llava")


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(scope="module")
def chat(client, model):
    def create(messages=ASKED, **fields):
        return client.chat.completions.create(model=model.name, messages=messages, **{"max_tokens": 8, **fields})

    return create


def content(completion):
    return completion.choices[0].message.content


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "What is a cat?"}],
        ASKED,
        [user("Describe this image.", image(0))],
        [user("Is", image(1), "like", image(0), "?")],
        [{"role": "system", "content": "Be brief."}, *ASKED],
        [{"role": "developer", "content": "Be brief."}, *ASKED],
        [*ASKED, {"role": "assistant", "content": "A cat."}, user(image(1), "And this?")],
    ],
    ids=["text", "image first", "image last", "interleaved", "system", "developer", "turns"],
)
def test_a_reply_is_the_librarys_whole_and_streamed(chat, model, messages):
    expected = model.generate(messages, max_new_tokens=8)
    whole = chat(messages)
    chunks = list(chat(messages, stream=True, stream_options={"include_usage": True}))

    ChatCompletion.model_validate(whole.to_dict())
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    *pieces, last = chunks
    assert content(whole) == "".join(chunk.choices[0].delta.content for chunk in pieces) == expected.text
    assert pieces[0].choices[0].delta.role == "assistant"
    reasons = [chunk.choices[0].finish_reason for chunk in pieces]
    assert reasons == [None] * (len(pieces) - 1) + [expected.finish_reason]
    assert whole.choices[0].finish_reason == expected.finish_reason
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, len(expected.token_ids))
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_a_final_assistant_message_is_continued_only_when_asked(chat, model):
    messages = [*ASKED, {"role": "assistant", "content": "The picture is"}]
    expected = model.generate(ASKED, prefill="The picture is", max_new_tokens=8)
    continued = chat(messages, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    assert (content(continued), continued.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert chat(messages).usage.prompt_tokens > expected.prompt_tokens


def test_a_reply_can_be_sent_back_as_it_came(chat):
    reply = chat().choices[0].message
    assert chat([*ASKED, reply.model_dump(), user("Go on.")]).usage.completion_tokens > 0


def test_token_limits_and_finish_reasons(chat, model):
    cut = chat(max_tokens=9, max_completion_tokens=3, extra_body=LONG)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")
    end = {str(model.pipeline.sampling.eos_token_ids[0]): 100}
    ended = chat(logit_bias=end)
    assert (content(ended), ended.usage.completion_tokens, ended.choices[0].finish_reason) == ("", 1, "stop")
    assert chat(logit_bias=end, extra_body={"min_tokens": 3}).usage.completion_tokens == 4
    assert chat(logit_bias=end, extra_body=LONG).usage.completion_tokens == 8


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.4},
        {"seed": 8},
        {"logit_bias": {300: 100}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_sampling_setting_acts_as_in_the_library(chat, model, setting):
    base = {"temperature": 2.0, "seed": 7}
    expected = model.generate(ASKED, max_new_tokens=8, **base | setting).text
    assert content(chat(extra_body=base | setting)) == expected != content(chat(**base))


@pytest.mark.parametrize("penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.2}])
def test_a_penalty_acts_as_in_the_library(chat, model, penalty):
    expected = model.generate(ASKED, max_new_tokens=32, eos_token_ids=(), **penalty).text
    plain = content(chat(max_tokens=32, extra_body=LONG))
    assert content(chat(max_tokens=32, extra_body=LONG | penalty)) == expected != plain


def test_other_servers_spellings_of_greedy_and_off(chat):
    assert content(chat(temperature=2, top_p=0)) == content(chat(temperature=0))
    off = [content(chat(temperature=2, seed=1, extra_body={"top_k": top_k})) for top_k in (-1, 0)]
    assert off[0] == off[1] != content(chat(temperature=0))


def test_a_seed_of_minus_one_is_no_seed(chat):
    assert len({content(chat(temperature=2, seed=-1, extra_body=LONG)) for _ in range(3)}) > 1


def test_usage_can_come_with_every_chunk(chat):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [chunk.usage.completion_tokens for chunk in chat(stream=True, stream_options=options, extra_body=LONG)]
    assert (counts[0], counts[-2:], sorted(counts)) == (0, [8, 8], counts)


def test_stop_ends_the_text_before_the_string(chat):
    full = content(chat(max_tokens=16, extra_body=LONG))
    stop = full[len(full) // 2 :][:3]
    whole = chat(max_tokens=16, stop=["never there", stop], extra_body=LONG)
    streamed = [chunk.choices[0] for chunk in chat(max_tokens=16, stop=stop, stream=True, extra_body=LONG)]
    assert content(whole) == "".join(choice.delta.content for choice in streamed) == full[: full.index(stop)]
    assert whole.choices[0].finish_reason == streamed[-1].finish_reason == "stop"


def test_n_replies_differ_and_repeat_with_a_seed(chat):
    settings = {"temperature": 1.5, "seed": 3, "extra_body": LONG}
    one, three = chat(**settings), chat(n=3, **settings)
    texts = [choice.message.content for choice in three.choices]
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert (texts[0], len(set(texts))) == (content(one), 3)
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 24)
    streamed = ["", "", ""]
    for chunk in chat(n=3, stream=True, **settings):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts


def test_logprobs_are_the_log_softmax_of_the_raw_logits(chat, model):
    sampling = {"temperature": 0.7, "seed": 1}
    reply = model.generate(ASKED, max_new_tokens=8, logits=True, **sampling)
    expected = reply.raw_logits - np.logaddexp.reduce(reply.raw_logits.astype(float), axis=1, keepdims=True)
    whole = chat(logprobs=True, top_logprobs=3, **sampling).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in chat(logprobs=True, top_logprobs=3, stream=True, **sampling)]
    streamed = [entry for logprobs in chunks if logprobs for entry in logprobs.content]
    for entries in (whole, streamed):
        chosen = expected[np.arange(len(expected)), reply.token_ids]
        np.testing.assert_allclose([entry.logprob for entry in entries], chosen, atol=1e-3)
        top = [[alternative.logprob for alternative in entry.top_logprobs] for entry in entries]
        np.testing.assert_allclose(top, -np.sort(-expected)[:, :3], atol=1e-3)
        spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        assert spelled == model.tokenizer.decode(reply.token_ids, skip_special_tokens=False)


def test_a_special_token_has_its_name_in_logprobs(chat, model):
    end = model.pipeline.sampling.eos_token_ids[0]
    (entry,) = chat(logprobs=True, logit_bias={end: 100}).choices[0].logprobs.content
    assert (entry.token, entry.top_logprobs) == (model.tokenizer.id_to_token(end), [])


def test_a_repeated_prompt_counts_cached_tokens(chat, server):
    messages = [user(image(77), "What is in the picture? " * 12)]
    hits = server.metric("cached_images_total")
    first = chat(messages, n=2).usage
    *_, last = chat(messages, stream=True, stream_options={"include_usage": True})
    assert first.prompt_tokens_details.cached_tokens < 16
    assert first.prompt_tokens / 2 < last.usage.prompt_tokens_details.cached_tokens <= first.prompt_tokens
    assert server.metric("cached_images_total") == hits + 1


def test_a_json_schema_is_enforced(client, model):
    class Sighting(pydantic.BaseModel):
        animal: Literal["cat", "dog"]
        count: int = pydantic.Field(ge=0, le=9)
        asleep: bool

    settings = {"max_tokens": 80, "n": 2, "temperature": 1, "seed": 0}
    completion = client.chat.completions.parse(model=model.name, messages=ASKED, response_format=Sighting, **settings)
    assert [(type(c.message.parsed), c.finish_reason) for c in completion.choices] == [(Sighting, "stop")] * 2


def test_json_object_starts_an_object(chat):
    assert content(chat(response_format={"type": "json_object"})).startswith("{")


CHOICES = ["A", 'say "b" | \\c', "猫 🐈", "x\ny"]


@pytest.mark.parametrize("field", [{"guided_choice": CHOICES}, {"structured_outputs": {"choice": CHOICES}}])
def test_a_reply_is_one_of_the_choices(chat, field):
    completion = chat(max_tokens=30, n=4, temperature=2, seed=0, extra_body=field)
    assert all(choice.message.content in CHOICES and choice.finish_reason == "stop" for choice in completion.choices)


@pytest.mark.parametrize("only", CHOICES[1:])
def test_a_choice_is_plain_text(chat, only):
    assert content(chat(max_tokens=30, extra_body={"guided_choice": [only]})) == only


def test_completions_continue_text_or_token_ids(client, model):
    def complete(prompt, **fields):
        return client.completions.create(model=model.name, prompt=prompt, extra_body=LONG, **fields)

    ids = model.tokenizer.encode(STORY).ids
    embeds = model.pipeline.embed(ids)
    expected = model.generate(inputs_embeds=embeds, max_new_tokens=16, eos_token_ids=()).text
    whole = Completion.model_validate(complete(STORY, logprobs=2).to_dict())
    assert whole.choices[0].text == complete(ids).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in complete(STORY, stream=True)) == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 16)

    logprobs = whole.choices[0].logprobs
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert (len(logprobs.tokens), logprobs.text_offset[0], sorted(logprobs.text_offset)) == (
        16,
        0,
        logprobs.text_offset,
    )

    texts = [choice.text for choice in complete(["The cat", STORY], n=2).choices]
    assert texts[0] == texts[1] != texts[2] == texts[3] == expected


def test_prompt_embeds_replace_the_prompt(client, chat, model):
    other = [user(image(5), "Describe this image.")]
    tensors = model.embed(other)
    expected = model.generate(other, max_new_tokens=16).text

    def field(content):
        return {"prompt_embeds": base64.b64encode(safetensors.numpy.save(content)).decode()}

    alone = client.completions.create(model=model.name, prompt="", extra_body=field(tensors))
    with_messages = chat(max_tokens=16, extra_body=field({"inputs_embeds": tensors["inputs_embeds"]}))
    assert alone.choices[0].text == content(with_messages) == expected
    assert with_messages.usage.prompt_tokens_details.cached_tokens == 0
    # Reversed rows show that the embeddings are used, even where two pictures get the same description.
    assert content(chat(max_tokens=16, extra_body=field({"x": tensors["inputs_embeds"][::-1].copy()}))) != expected


def test_models_lists_the_back_end_and_its_self_check(client, model):
    (card,) = client.models.list()
    assert card == client.models.retrieve(model.name)
    assert (card.id, card.backend, card.self_check["status"]) == (model.name, "onnx", "passed")


def test_eval_gives_the_same_choices_through_the_url(server, model, cli, tmp_path):
    encoded = [base64.b64encode(tiny.picture(seed)).decode() for seed in range(4)]
    rows = [f"{index}\tWhat is this?\tcat\tdog\tA\t{picture}" for index, picture in enumerate(encoded)]
    data = tmp_path / "questions.tsv"
    data.write_text("\n".join(["index\tquestion\tA\tB\tanswer\timage", *rows]))

    def predictions(name, *target):
        outcome = cli("eval", *target, "--data", data, "-o", tmp_path / name, "--prompt-style", "smolvlm", "--json")
        assert (outcome.status, outcome.json["failed"]) == (0, 0), outcome.err
        lines = map(json.loads, (tmp_path / name / "predictions.jsonl").read_text().splitlines())
        return {line["index"]: (line["prediction"], line["choice"]) for line in lines}

    assert predictions("served", server.url) == predictions("local", model.folder, "--no-tiling")


def test_errors_raise_the_clients_own_exceptions(client, chat):
    with pytest.raises(openai.NotFoundError) as missing:
        client.chat.completions.create(model="another", messages=ASKED)
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as unsupported:
        chat(reasoning_effort="high", stream=True)
    assert (unsupported.value.param, unsupported.value.code) == ("reasoning_effort", "unsupported_parameter")
    with pytest.raises(openai.BadRequestError, match="special tokens"):
        chat([user("What is <image>?")])


def test_the_key_is_needed_for_the_api_but_not_for_probes(model):
    with serving(model, api_key="sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            server.openai("sesam").models.list()
        assert [card.id for card in server.openai("sesame").models.list()] == [model.name]
        assert server.chat().status_code == 401
        assert server.get("/v1/models", headers={"Authorization": "Bearer é".encode()}).status_code == 401
        assert [server.get(path).status_code for path in ("/health", "/ready", "/metrics", "/")] == [200] * 4


def test_32_clients_at_once_get_the_answers_that_they_get_alone(chat, model):
    def ask(number):
        return [user(image(100 + number), "Describe this image.")]

    def served(number):
        settings = {"temperature": number % 2, "seed": number, "max_tokens": 12, "logprobs": True}
        choices = [chunk.choices[0] for chunk in chat(ask(number), stream=True, **settings)]
        first = next(choice.logprobs.content[0].logprob for choice in choices if choice.logprobs)
        return "".join(choice.delta.content for choice in choices), first

    def alone(number):
        sampling = model.pipeline.sampling.override(temperature=number % 2, seed=number, max_new_tokens=12)
        conversation = model.conversation(ask(number), (), None)
        reply = model.pipeline.stream(conversation, sampling, bypass_cache=True, raw_logits=True).result()
        return reply.text, reply.raw_logits[0, reply.token_ids[0]] - np.logaddexp.reduce(
            reply.raw_logits[0], dtype=float
        )

    with ThreadPoolExecutor(32) as clients:
        texts, logprobs = zip(*clients.map(served, range(32)), strict=True)
    expected_texts, expected_logprobs = zip(*map(alone, range(32)), strict=True)
    assert texts == expected_texts
    assert len(set(texts)) > 16
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3)
