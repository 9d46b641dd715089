"""The checks of vLLM and `transformers serve`. Here they run on recordings, and in tests/peers on the real servers."""

import json

import httpx2
import numpy as np
import pytest

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import IMAGE
from llava_trt.client.dialects import Unsupported, dialect_of
from llava_trt.client.dialects.tensors import encoded_rows
from llava_trt.client.options import ServerOptions
from llava_trt.client.server import Server
from llava_trt.prompt.conversation import Conversation, Message
from tests.stand_ins.recordings import BROKEN, FIRST, STARTED, recorded, replaying
from tests.stand_ins.servers import stand_in_server

ONCE = ServerOptions(retries=0)
PLACEHOLDER, WIDTH = 49190, 576
ROWS = np.linspace(-1, 1, 3 * WIDTH, dtype=np.float32).reshape(3, WIDTH)
# With a repetition penalty, the reply goes on otherwise.
REPEATING = Conversation((Message("user", (FIRST, "Repeat: red red red")), Message("assistant", ("red red",))), True)


def marked(token_ids):
    return [IMAGE if token == PLACEHOLDER else token for token in token_ids]


def check_vllm_with_embeddings(url, transformers_ids):
    """Started with --enable-prompt-embeds."""
    with Server(url, ONCE) as server:
        dialect = dialect_of(server)
        assert (dialect.name, dialect.takes, dialect.hints) == ("vLLM", {"input_ids", "inputs_embeds"}, {})
        assert dialect.shows == {"input_ids", "output_ids", "prompt_odds"}
        assert marked(dialect.chat(STARTED, 2).prompt.token_ids) == transformers_ids

        injected = dialect.from_embeds(ROWS, [], 2)
        assert (injected.prompt_tokens, injected.prompt) == (len(ROWS), None)
        assert injected.output_ids == tuple(position.top[0].id for position in injected.positions)

        with pytest.raises(Unsupported, match="Restart vllm serve with --enable-scale-out"):
            dialect.from_ids(transformers_ids, [FIRST], 2)
        with pytest.raises(RequestFailed, match=r"HTTP 400: .*image") as failure:
            dialect.chat(Conversation((Message("user", (BROKEN,)),)), 1)
        assert failure.value.refused
        for fields in ({"prompt": ""}, {"prompt_logprobs": 1}):
            with pytest.raises(RequestFailed, match="HTTP 400"):
                dialect._completions(1, prompt_embeds=encoded_rows(ROWS), **fields)


def check_vllm_with_a_penalty(url):
    """Started with --enable-scale-out and a default repetition penalty."""
    with Server(url, ONCE) as server:
        dialect = dialect_of(server)
        assert (dialect.takes, list(dialect.hints)) == ({"input_ids"}, ["takes inputs_embeds"])
        chat = dialect.chat(REPEATING, 4)
        assert any(position.chosen.logprob < position.top[0].logprob for position in chat.positions)
        again = dialect.from_ids(marked(chat.prompt.token_ids), [FIRST], 4)
        assert (again.prompt, again.output_ids) == (chat.prompt, chat.output_ids)


def check_transformers_serve(url):
    with Server(url, ONCE) as server:
        dialect = dialect_of(server)
        assert (dialect.name, dialect.shows, dialect.takes) == ("an OpenAI-compatible server", set(), set())
        reply = dialect.chat(STARTED, 4)
        assert (reply.positions, reply.prompt_tokens > 64, bool(reply.text)) == ((), True, True)
        assert ["continue_final_message" in sentence for sentence in server.concessions] == [True]


def test_vllm_takes_embeddings_and_says_which_flag_it_lacks():
    with replaying("vllm-embeddings") as url:
        check_vllm_with_embeddings(url, recorded("vllm-embeddings")["facts"]["transformers_ids"])


def test_vllm_keeps_its_default_penalty_when_it_is_given_tokens():
    with replaying("vllm-penalty") as url:
        check_vllm_with_a_penalty(url)


def test_transformers_serve_gets_the_nearest_request():
    with replaying("transformers-serve") as url:
        check_transformers_serve(url)


@pytest.mark.parametrize(
    ("name", "flags"), [("vllm-embeddings", {"images_with_ids": False}), ("vllm-penalty", {"embeds": False})]
)
def test_the_stand_in_refuses_what_the_real_vllm_refused(models, name, flags):
    model = models("idefics3")
    rows = encoded_rows(np.zeros((3, model.pipeline.language.limits.hidden_size), np.float32))
    refusals = [one for one in recorded(name)["exchanges"] if one["status"] != 200 and "BROKEN" not in one["request"]]
    assert refusals
    with stand_in_server("vllm", model, **flags) as url:
        for refusal in refusals:
            path, _, body = refusal["request"].replace("ROWS", rows).partition(" ")
            reply = httpx2.post(url + path, json=json.loads(body), trust_env=False)
            assert reply.status_code == refusal["status"], refusal["request"]
