"""A logged request's messages, from any API's layout to ours."""

from collections.abc import Mapping
from typing import Any

from llava_trt.requests.logs.fields import Fields, is_filled, plain, spelt
from llava_trt.requests.logs.media import refuse_media
from llava_trt.requests.logs.settings import set_aside
from llava_trt.requests.logs.unaskable import Unaskable
from llava_trt.wording import encodable

_ROLES = {"human": "user", "gpt": "assistant"}
_TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
_SYSTEM = ("system", "system_prompt", "instructions")
# Bytes come before the path that a data set remembers them by.
_SOURCES = ("image_url", "image", "url", "base64", "source", "data", "bytes", "path")


class Chat:
    """Raises `Unaskable`. Each field is either read, or named in `set_aside`, or handed on in `rest`."""

    def __init__(self, turns: list[Any], fields: Fields) -> None:
        self.sources: list[Any] = []
        """Of each image part, in order. None where the row's own images fill it."""
        self.set_aside: list[str] = []
        self.rest = dict(fields)
        spoken = [turn for turn in turns if not (isinstance(turn, Mapping) and turn.get("type") == "reasoning")]
        self.set_aside += ["reasoning"] * (len(spoken) < len(turns))
        continues = plain(self.rest.pop("continue_final_message", None))
        self.had_reply = len(spoken) > 1 and _role(spoken[-1]) == "assistant" and not continues
        if system := next((key for key in _SYSTEM if isinstance(fields.get(key), str | list)), None):
            spoken.insert(0, {"role": "system", "content": self.rest.pop(system)})
        self.messages = list(map(self._message, spoken[: len(spoken) - self.had_reply]))
        """As `to_conversation` takes them, with every image part bare."""

    def _message(self, turn: Any) -> Any:
        if not isinstance(turn, Mapping):
            return turn
        role, content = _role(turn), turn.get("content", turn.get("value"))
        rest = _without(turn, "role", "from", "content", "value")
        if role in _TOOL_ROLES or rest.keys() & {"tool_calls", "function_call", "call_id"}:
            raise Unaskable("a tool call")
        content = "" if content is None and (role == "assistant" or "images" in rest) else content
        if isinstance(rest.get("images"), list):  # Ollama keeps them beside the text, and shows them first.
            images = [{"type": "image", "image": source} for source in rest.pop("images")]
            content = [*images, *(content if isinstance(content, list) else filter(None, [content]))]
        self._leave(rest)
        return {
            "role": role,
            "content": list(map(self._part, content)) if isinstance(content, list) else _text(content),
        }

    def _part(self, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return _text(part)
        kind = part.get("type")
        if kind in ("text", "input_text", "output_text"):
            self._leave(_without(part, "text"))
            return {"type": "text", "text": _text(part.get("text"))}
        if kind not in ("image", "image_url", "input_image"):
            raise Unaskable(f"a part of type {kind!r:.30}" if isinstance(kind, str) else "a part with no type")
        source = self._source(part)
        self.sources.append(self._source(source) or "" if isinstance(source, Mapping) else source)
        return {"type": "image"}

    def _source(self, part: Mapping[str, Any]) -> Any:
        if part.get("file_id"):
            raise Unaskable("an image that is kept on the provider's side")
        self._leave(_without(part, *_SOURCES))
        return next(filter(is_filled, map(part.get, _SOURCES)), None)

    def _leave(self, fields: Fields) -> None:
        refuse_media(fields)
        self.set_aside += set_aside(fields)


def _without(fields: Mapping[str, Any], *read: str) -> Fields:
    return {key: value for key, value in spelt(fields).items() if key not in read}


def _role(turn: Any) -> Any:
    role = turn.get("role", turn.get("from")) if isinstance(turn, Mapping) else None
    return _ROLES.get(str(role), role)


def _text(value: Any) -> Any:
    if value == "redacted-by-litellm":
        raise Unaskable("text that the gateway redacted")
    return encodable(value) if isinstance(value, str) else value
