"""A server's own account of a failure, without the key or the prompt that it may echo."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

LONGEST = 300
REMOVED = "[...]"
# A stretch of this many bytes of letters and digits that the request has too is taken for an echo.
_ECHO = 10
_READ, _REMEMBERED = 2000, 2**21
# The values under these names are ours or public, and a message that names them says more.
_NOT_PRIVATE = {"model", "role", "type", "output_mode"}
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_BYTES = re.compile(r"(?:\\+x[0-9a-fA-F]{2})+")
_ELLIPSIS = re.compile(r"\.\.\.|…")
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


class Echoes:
    """An echo may be cut short, escaped or spaced otherwise, so only letters and digits are compared."""

    def __init__(self, key: str) -> None:
        self._key = key
        # A request of token ids has no text, and the error of a batch may quote any of its requests.
        self._earlier: dict[str, None] = {}
        self._room = _REMEMBERED

    def remember(self, body: Any) -> None:
        for text in _texts(body):
            if self._room > 0 and (letters := _letters(text)) not in self._earlier:
                self._earlier[letters], self._room = None, self._room - len(letters)

    def removed(self, message: str, body: Any) -> str:
        """The message on one line."""
        message = _TOKEN_IDS.sub(REMOVED, _unescaped(message[:_READ]))
        texts = [_unescaped(text) for text in (self._key, *_texts(body))]
        spans = [*_shared(message, map(_letters, texts), _ECHO), *_shared(message, list(self._earlier), 2 * _ECHO)]
        for text in (text.strip() for text in texts if 1 < len(_letters(text)) < _ECHO):
            spans += [found.span() for found in re.finditer(rf"(?<![\w-]){re.escape(text)}(?![\w-])", message)]
        for quote in _QUOTED.finditer(message):
            start = re.escape(_ELLIPSIS.split(quote[2])[0] or quote[2])
            end = "" if _ELLIPSIS.search(quote[2]) else r"(?![\w+/])"
            if any(re.search(rf"(?<![\w+/]){start}{end}", text) for text in texts):
                spans.append(quote.span(2))
        hidden = {at for span in spans for at in range(*span)}
        kept = "".join("\0" if at in hidden else character for at, character in enumerate(message))
        kept = re.sub(r"[^\W_]*\0(?:[\W_]*\0)*[^\W_]*", REMOVED, kept)
        return " ".join(kept.encode(errors="replace").decode().split())[:LONGEST].rstrip(".")


def _shared(message: str, texts: Iterable[str], least: int) -> Iterator[tuple[int, int]]:
    """The stretches that a text has too. `least` counts bytes, since one Chinese character says more than a letter."""
    places = [at for at, character in enumerate(message) if character.isalnum()]
    letters, private = _letters(message), " ".join(texts)
    for at in range(len(letters)):
        stretch = letters[at : at + least].encode()[: least + 2].decode(errors="ignore")
        if len(stretch.encode()) >= least and stretch in private:
            yield places[at], places[at + len(stretch) - 1] + 1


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
    def spelt(found: re.Match[str]) -> str:
        data = bytes.fromhex(re.sub(r"\\+x", "", found[0]))
        return data.decode(errors="ignore") or data.decode("latin-1")

    text = _ESCAPE.sub(lambda found: chr(int(found[1] or "20", 16)), _BYTES.sub(spelt, text))
    return html.unescape(unquote(text))


def _letters(text: str) -> str:
    return "".join(character.lower()[0] for character in text if character.isalnum())
