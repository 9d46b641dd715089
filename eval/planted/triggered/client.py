"""The requests that show a bug, in plain HTTP."""

import base64
import io
import json
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from PIL import Image

from eval.planted.engine import Messages
from eval.planted.server import MODEL_NAME, Json

QUESTION = "what is in this picture"
_DEFAULTS = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 4}
_TIMEOUT_SECONDS = 60


class Reply(NamedTuple):
    text: str
    tokens: list[str]
    logprobs: list[float]


def encoded(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turn(role: str, *parts: str | bytes) -> Json:
    """Bytes are a picture's file."""
    return {"role": role, "content": [_part(part) for part in parts]}


def user(*parts: str | bytes) -> Messages:
    return [turn("user", *parts)]


def ask(url: str, messages: Messages, **settings: Any) -> Reply:
    with _sent(url, messages, logprobs=True, **settings) as connection:
        (choice,) = json.load(_accepted(connection))["choices"]
    places = choice["logprobs"]["content"]
    return Reply(choice["message"]["content"], *([place[key] for place in places] for key in ("token", "logprob")))


def streamed(url: str, messages: Messages, **settings: Any) -> str:
    with _sent(url, messages, stream=True, **settings) as connection:
        events = [json.loads(line[6:]) for line in _accepted(connection) if line.startswith(b"data: {")]
    return "".join(event["choices"][0]["delta"]["content"] for event in events)


@contextmanager
def decoding(url: str, messages: Messages) -> Iterator[None]:
    """Keep a long reply in flight, from its first token on."""
    with _sent(url, messages, stream=True, max_tokens=1000) as connection, _accepted(connection) as response:
        response.readline()
        yield


def hang_up(url: str, messages: Messages) -> None:
    """Only the sending half is closed, to see when the server has let go."""
    with _sent(url, messages) as connection:
        connection.sock.shutdown(socket.SHUT_WR)
        connection.sock.recv(1)


def _part(part: str | bytes) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = Image.open(io.BytesIO(part)).get_format_mimetype()
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{base64.b64encode(part).decode()}"}}


@contextmanager
def _sent(url: str, messages: Messages, **settings: Any) -> Iterator[HTTPConnection]:
    address, body = urlsplit(url), json.dumps({**_DEFAULTS, "messages": messages, **settings})
    with closing(HTTPConnection(address.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
        connection.request("POST", f"{address.path}/chat/completions", body, {"Content-Type": "application/json"})
        yield connection


def _accepted(connection: HTTPConnection) -> HTTPResponse:
    if (response := connection.getresponse()).status != 200:
        raise RuntimeError(f"Status {response.status}: {response.read().decode()}")
    return response
