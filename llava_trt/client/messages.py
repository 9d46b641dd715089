"""A server's own account of a failure, without the key or the prompt that it may echo."""

import html
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

LONGEST = 300
REMOVED = "[...]"
# A stretch of this many letters and digits that the request has too is taken for an echo.
_ECHO = 10
_READ = 4000
# The values under these names are ours or public, and a message that names them says more.
_NOT_PRIVATE = {"model", "role", "type", "output_mode"}
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrt])")
_QUOTED = re.compile(r"""(?<!\w)(["'`‘“])(.+?)["'`’”](?!\w)""")
_TOKEN_IDS = re.compile(r"\d+(?:, ?\d+){7,}")


def message_in(reply: Any) -> str:
    """From the layouts of OpenAI, FastAPI and pydantic. Their other fields often repeat the request."""
    if isinstance(reply, list):
        return "; ".join(map(message_in, reply[:3]))
    if not isinstance(reply, dict):
        return "" if reply is None else str(reply)
    field = f"{reply['loc'][-1]}: " if isinstance(reply.get("loc"), list) and reply["loc"] else ""
    name = next((name for name in ("error", "message", "detail", "msg") if reply.get(name)), None)
    return field + message_in(reply[name]) if name else str(reply or "")


def without_echoes(message: str, body: Any, key: str) -> str:
    """One line. An echo may be cut short, escaped or spaced otherwise, so only letters and digits are compared."""
    message = _TOKEN_IDS.sub(REMOVED, _unescaped(message[:_READ]))
    texts = [_unescaped(text) for text in (key, *_texts(body))]
    private = [letters for letters in map(_letters, texts) if letters]
    places = [at for at, character in enumerate(message) if character.isalnum()]
    letters, spans = _letters(message), []
    for at in range(len(places) - _ECHO + 1):
        if any(letters[at : at + _ECHO] in text for text in private):
            spans.append((places[at], places[at + _ECHO - 1] + 1))
    for text in (text.strip() for text in texts if 1 < len(_letters(text)) < _ECHO):
        spans += [found.span() for found in re.finditer(rf"(?<![\w-]){re.escape(text)}(?![\w-])", message)]
    for quote in _QUOTED.finditer(message):
        if any(re.search(rf"(?<![\w+/]){re.escape(quote[2])}(?![\w+/])", text) for text in texts):
            spans.append(quote.span(2))
    hidden = {at for span in spans for at in range(*span)}
    kept = "".join("\0" if at in hidden else character for at, character in enumerate(message))
    kept = re.sub(r"[A-Za-z0-9]*\0(?:[\W_]*\0)*[A-Za-z0-9]*", REMOVED, kept)
    return " ".join(kept.encode(errors="replace").decode().split())[:LONGEST].rstrip(".")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [part for name, part in value.items() if name not in _NOT_PRIVATE]
    if isinstance(value, str):
        # The start of a picture or a tensor is all that a message has room for.
        yield value[:_READ] if len(value) > _READ and value.isascii() and " " not in value else value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _texts(part)


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda found: chr(int(found[1] or found[2] or "20", 16)), text)
    return html.unescape(unquote(text))


def _letters(text: str) -> str:
    return "".join(character.lower()[0] for character in text if character.isalnum())
