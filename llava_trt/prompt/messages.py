"""A caller's prompt, as a string or as transformers' or OpenAI's message dicts -> a `Conversation`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from llava_trt.vision.sources import ImageSource, parse_data_url, read_image

__all__ = ["ImageSource", "parse_data_url", "to_conversation"]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MESSAGE_KEYS = ("role", "content", "name")
_SOURCE_KEYS = ("image", "url", "path", "image_url", "base64")


def to_conversation(
    prompt: str | Sequence[Mapping[str, Any]],
    images: Sequence[ImageSource] = (),
    *,
    prefill: str | None = None,
    max_image_bytes: int,
    find: Callable[[object], object] = lambda source: source,
) -> Conversation:
    """`images` fill the bare `{"type": "image"}` parts or, if there are none, open the last user message.

    A final assistant message is continued, as `prefill` is. A part may name any local file, so messages from
    the network do not belong here. `find` says where an image's source really is.
    """
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise UserError("The prompt must be a string, or a list of one or more messages with a role and content.")
    if not isinstance(prefill, str | None):
        raise UserError(f"The prefill is of type {type(prefill).__name__}. Give a string.")
    turns = [_turn(message, f"Message {number}") for number, message in enumerate(prompt, 1)]
    _place(list(images) if isinstance(images, list | tuple) else [] if images is None else [images], turns)
    if not any(part != "" for _, parts in turns for part in parts):
        raise UserError("The prompt is empty. Give some text or an image.")
    if prefill:
        if turns[-1][0] == "assistant":
            raise UserError("The last message is already the start of the reply. Leave out either it or the prefill.")
        turns.append(("assistant", [prefill]))
    numbers = count(1)

    def read(part: str | _Image) -> str | ImageFile:
        if isinstance(part, str):
            return part
        return read_image(find(part.source), max_image_bytes, f"image {next(numbers)}")

    messages = tuple(Message(role, tuple(map(read, parts))) for role, parts in turns)
    return Conversation(messages, continue_final=messages[-1].role == "assistant")


class _Image:
    """An image part that has not been read yet. A bare one has no source."""

    def __init__(self, source: object) -> None:
        self.source = source


_Turn = tuple[str, list[str | _Image]]


def _turn(message: object, name: str) -> _Turn:
    if not isinstance(message, Mapping):
        raise UserError(f'{name} is not an object. Write it as {{"role": "user", "content": "..."}}.')
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise UserError(f"{name} has the role {role!r:.40}. Use system, user or assistant.")
    # Clients send a reply back with its empty fields, such as "tool_calls": null.
    if unknown := [key for key, value in message.items() if key not in _MESSAGE_KEYS and value]:
        raise UserError(f"{name} has {unknown[0]!r:.40}, which is not supported. Give only a role and content.")
    if isinstance(content, str):
        return _ROLES[role], [content]
    if not isinstance(content, list | tuple):
        raise UserError(f"{name} has no usable content. Give a string, or a list of text and image parts.")
    return _ROLES[role], [_part(part, name) for part in content]


def _part(part: object, name: str) -> str | _Image:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise UserError(f'{name} has a part that is not an object. Write it as {{"type": "text", "text": "..."}}.')
    kind = part.get("type")
    if kind == "text":
        if not isinstance(text := part.get("text"), str):
            raise UserError(f'{name} has a text part without text. Give it a string under "text".')
        return text
    if kind not in ("image", "image_url"):
        raise UserError(f"{name} has a part of type {kind!r:.40}. Use text, image or image_url.")
    keys = [key for key in _SOURCE_KEYS if part.get(key) is not None]
    if not keys and kind == "image":
        return _Image(None)
    source = part[keys[0]] if len(keys) == 1 else None
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None:
        raise UserError(f"{name} has an image part without exactly one source. Give it one url, path or image.")
    if keys == ["base64"] and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    return _Image(source)


def _place(images: list[Any], turns: list[_Turn]) -> None:
    bare = [part for _, parts in turns for part in parts if isinstance(part, _Image) and part.source is None]
    if bare:
        if len(bare) != len(images):
            raise UserError(
                f"The messages have {len(bare)} image part(s) without a source, for {len(images)} image(s). "
                "Give one image for each."
            )
        for part, source in zip(bare, images, strict=True):
            part.source = source
    elif images:
        last_user = next((parts for role, parts in reversed(turns) if role == "user"), None)
        if last_user is None:
            raise UserError("There is no user message to hold the images. Add one.")
        last_user[:0] = map(_Image, images)
