"""Requests that are too large in some way, and connections that go quiet."""

from contextlib import ExitStack, suppress

import pytest

from llava_trt.server import limits
from llava_trt.server.errors import ApiError
from llava_trt.server.protocol import MAX_HEADER_BYTES
from tests.server.support import CHAT, error_of, image, question, serving, until_closed, user

COMPLETIONS = "/v1/completions"


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (COMPLETIONS, {"prompt": [[]] * 2049}, "2,048 prompts"),
        (COMPLETIONS, {"prompt": [1] * 2048 + [None]}, "2,048 prompts"),
        (COMPLETIONS, {"prompt": [[None] * 2**15]}, "32,768 JSON values"),
        (CHAT, {"messages": [{}] * 2049}, "2,048 messages"),
        (CHAT, {"messages": [{"content": [{}] * 2049}] * 2}, "4,096 parts"),
        (CHAT, question(metadata=dict.fromkeys(range(2049))), "2,048 fields"),
        (CHAT, question(modalities=[1] * 2**15), "32,768 JSON values"),
        (CHAT, question(metadata=nested(64)), "64 levels"),
        (CHAT, question(image("data:;base64," + "%" * 2**20)), "escapes in its base64"),
        (COMPLETIONS, {"prompt_embeds": "a " * (2**20 + 1)}, "escapes in its base64"),
    ],
    ids=range(10),
)
def test_too_many_of_anything_is_refused_by_its_count(server, route, body, words):
    assert words in error_of(server.post(route, json=body), 413)["message"]


def test_long_numbers_are_refused_unparsed_but_digits_in_a_string_are_not():
    with pytest.raises(ApiError, match="4,194,304 digits"):
        limits.parse_body(b'{"prompt": [' + b",".join([b"9" * 4000] * 1100) + b"]}")
    assert len(limits.parse_body(b'{"user": "' + b"9" * 2**23 + b'"}')["user"]) == 2**23


def test_a_request_at_the_limits_reaches_the_model(server):
    longest = {
        CHAT: [{"messages": [user("a", "b")] * 2048}, question(prompt_token_ids=[1] * 50_000)],
        COMPLETIONS: [{"prompt": [1] * 50_000}, {"prompt": [[1] * 50_000]}],
    }
    for route, bodies in longest.items():
        for body in bodies:
            assert error_of(server.post(route, json=body))["message"].startswith("The prompt has")
    assert limits.parse_body(b'{"a":' * 64 + b"0" + b"}" * 64)
    with pytest.raises(ApiError, match="nesting"):
        limits.parse_body(b'{"a":' * 65 + b"0" + b"}" * 65)


def test_log_probabilities_are_bounded(server, monkeypatch):
    wanted = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    assert "max_tokens to 97," in error_of(server.chat(n=64, max_tokens=98, **wanted))["message"]
    listed = {"prompt": ["a"] * 32, "n": 2, "logprobs": 20, "max_tokens": 98}
    assert error_of(server.post(COMPLETIONS, json=listed))["code"] == "too_many_logprobs"

    monkeypatch.setattr(limits, "MAX_LOGPROBS", 2 * 3 * 21)
    for max_tokens in (3, None):
        choices = server.chat(n=2, max_tokens=max_tokens, **wanted).json()["choices"]
        assert [(len(one["logprobs"]["content"]), one["finish_reason"]) for one in choices] == [(3, "length")] * 2


def test_a_connection_that_stalls_is_closed(model):
    health, half = b"GET /health HTTP/1.1\r\n\r\n", b"POST /v1/completions HTTP/1.1\r\nHost: te"
    with serving(model, client_timeout=0.5) as server, ExitStack() as stack:
        silent, halved, second, refused = (stack.enter_context(server.connect()) for _ in range(4))
        halved.sendall(half)
        for connection, request in ((second, health), (refused, half + b"st\r\nContent-Length: 99999999\r\n\r\n")):
            connection.sendall(request)
            assert connection.recv(9) == b"HTTP/1.1 "
            connection.sendall(half)
        short = stack.enter_context(server.send_raw(question(), missing_bytes=1))
        assert until_closed(silent) == until_closed(halved) == b""
        assert until_closed(second).startswith(b"200")
        assert until_closed(refused).startswith(b"413")
        assert until_closed(short).startswith(b"HTTP/1.1 408")


def test_a_slow_reply_outlasts_the_clients_timeout(valve):
    with serving(valve.model, client_timeout=0.5) as server, server.send_raw(question(ignore_eos=True)) as waiting:
        with server.connect() as later:
            until_closed(later)
        valve.open.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_endless_headers_are_refused(server):
    with server.connect() as connection:
        with suppress(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * MAX_HEADER_BYTES)
        assert until_closed(connection).endswith(b"The headers are larger than 64 KiB.")
