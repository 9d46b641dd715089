"""Where a key is sent, and what of a request a server's error may repeat."""

import json
from urllib.parse import quote

import httpx2
import pytest

from llava_trt.client.connection import Connection
from llava_trt.client.messages import Echoes, message_in
from llava_trt.client.options import ServerOptions
from tests.stand_ins.json_server import Refusal, json_server

KEY = "sk-made/up+0123456789abcdef"
PROMPT = 'Is Zoë Quillfeather\'s mole\n"malignant"? 这位病人住在东城区平安里十二号'
PICTURE = "data:image/png;base64," + "iVBORw0KGgoAAAANSUhEUgAAAD" * 400
PARTS = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": {"url": PICTURE}}]
BODY = {"model": "llava", "messages": [{"role": "system", "content": "Ask Bo"}, {"role": "user", "content": PARTS}]}


@pytest.mark.parametrize(
    ("url", "base", "sent"),
    [
        ("https://api.openai.com/v1", "", True),
        ("HTTPS://API.openai.com:443", "", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com.example/v1", "", False),
        ("https://gpu.example", "", False),
        ("http://localhost:8000", "", False),
        ("http://localhost:8000", "http://localhost:8000/v1", True),
        ("http://localhost:9000", "http://localhost:8000/v1", False),
        ("http://gpu.example", "https://gpu.example/v1", False),
        ("https://gpu.example", "http://[", False),
    ],
)
def test_openais_key_goes_only_where_it_belongs(url, base, sent, monkeypatch):
    headers = []

    def stand_in(request):
        headers.append(request.headers.get("Authorization"))
        return httpx2.Response(200, json={})

    def without_sockets(_url, **settings):
        return httpx2.Client(transport=httpx2.MockTransport(stand_in), trust_env=False, **settings)

    monkeypatch.setattr("llava_trt.client.connection.http_client", without_sockets)
    monkeypatch.delenv("LLAVA_TRT_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    monkeypatch.setenv("OPENAI_BASE_URL", base)
    for chosen in (None, "its-own"):
        Connection(url, ServerOptions(api_key=chosen)).close()
    assert headers == ["Bearer sk-made-up" if sent else None, "Bearer its-own"]


def test_a_server_that_wanted_that_key_says_how_to_give_it(cli, checkpoints, monkeypatch, tmp_path):
    def refuse(*_):
        raise Refusal("No key.", 401)

    for name in ("LLAVA_TRT_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with json_server(refuse) as url:
        outcome = cli("diagnose", url, "--reference", checkpoints("text"), "--prompt", "Hi", "-o", tmp_path)
    assert outcome.status == 2
    assert "$LLAVA_TRT_API_KEY. $OPENAI_API_KEY is sent only to OpenAI" in outcome.err


@pytest.mark.parametrize(
    "spell",
    [str, repr, ascii, json.dumps, quote, str.upper, lambda text: text[3:-4], lambda text: repr(text.encode())[1:]],
)
def test_an_echo_is_removed_however_it_is_spelt(spell):
    for secret in (KEY, PROMPT, PICTURE[:80]):
        message = Echoes(KEY).removed(f"Cannot parse {spell(secret)} ; restart with --enable-x", BODY)
        assert message.startswith("Cannot parse ")
        assert message.endswith("; restart with --enable-x")
        assert not any(map(str.isalnum, message.removeprefix("Cannot parse").partition(";")[0])), message


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (
            {"error": {"message": "The model llava takes one image.", "param": PROMPT}},
            "The model llava takes one image",
        ),
        ({"detail": [{"loc": ["body", "seed"], "msg": "Not permitted", "input": BODY}]}, "seed: Not permitted"),
        ({"error": "Blocked for the word 'mole'."}, "Blocked for the word '[...]'"),
        ({"message": "Bad system turn: Ask Bo"}, "Bad system turn: [...]"),
        ({"message": "Bad: 'Is Zo...十二号' and 这位病人住在"}, "Bad: '[...]' and [...]"),
        ({"message": "Bad ids [1, 22, 333, 4, 5, 6, 7, 8, 9]"}, "Bad ids [[...]]"),
    ],
)
def test_the_servers_own_words_are_kept(reply, shown):
    assert Echoes(KEY).removed(message_in(reply), BODY) == shown


def test_an_earlier_prompt_is_removed_from_the_error_of_a_request_with_no_text():
    echoes = Echoes(KEY)
    echoes.remember(BODY)
    assert echoes.removed(f"Cannot run {PROMPT} now", {"prompt": [1, 2]}) == "Cannot run [...] now"
