import pytest

from llava_trt.language.request import Capability
from llava_trt.server import prompts
from tests.server.support import error_of, image, text_of


def test_ids_replace_the_text_and_the_images_come_from_the_cache(server):
    shown = server.chat(image(3), "what is this", temperature=0, return_token_ids=True).json()
    ids, cached = shown["prompt_token_ids"], server.metric("cached_images_total")
    again = server.chat(image(3), "other words", temperature=0, prompt_token_ids=ids)
    assert text_of(again) == shown["choices"][0]["message"]["content"]
    assert (again.json()["usage"]["prompt_tokens"], server.metric("cached_images_total")) == (len(ids), cached + 1)
    assert "prompt_token_ids" not in again.json()
    placeholder = server.get("/v1/models").json()["data"][0]["image_token_id"]
    rows = ids.count(placeholder)
    assert (
        f"{rows + 1} image tokens" in error_of(server.chat(image(3), prompt_token_ids=[placeholder, *ids]))["message"]
    )
    assert "have 0 rows" in error_of(server.chat(prompt_token_ids=ids))["message"]


def test_a_prompt_s_logprobs_are_those_of_generating_it(server):
    settings = {"temperature": 0, "max_tokens": 1, "return_token_ids": True}
    first = server.post("/v1/completions", json={"prompt": [101, 102], "logprobs": 0, **settings}).json()["choices"][0]
    ids = [101, 102, *first["token_ids"]]
    choice = server.post("/v1/completions", json={"prompt": ids, "prompt_logprobs": 2, **settings}).json()["choices"][0]
    nothing, second, last = choice["prompt_logprobs"]
    assert (choice["prompt_token_ids"], nothing, "102" in second, len(last)) == (ids, None, True, 2)
    assert last[str(ids[2])]["logprob"] == pytest.approx(first["logprobs"]["token_logprobs"][0], abs=1e-4)
    assert last[str(ids[2])]["rank"] == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt_token_ids": [10**6]}, "outside the vocabulary"),
        ({"prompt_token_ids": [101] * 10**5}, "100000 tokens"),
        ({"prompt_logprobs": 21}, "20"),
        ({"prompt_logprobs": 1, "n": 2}, "one reply"),
        ({"prompt_logprobs": 1, "stream": True}, "stream"),
        ({"return_token_ids": True, "stream": True}, "stream"),
    ],
)
def test_refusals(server, fields, message):
    assert message in error_of(server.chat(**fields))["message"]


def test_prompt_logprobs_need_room_and_the_back_end_s_logits(server, model, monkeypatch):
    language = model.pipeline.language
    monkeypatch.setattr(prompts, "MAX_PROMPT_LOGITS", 3 * language.limits.vocab_size)
    assert "at most 3 text tokens" in error_of(server.chat(prompt_logprobs=1))["message"]
    monkeypatch.setattr(language, "capabilities", language.capabilities - {Capability.PROMPT_LOGITS})
    assert error_of(server.chat(prompt_logprobs=1))["code"] == "unsupported_parameter"
