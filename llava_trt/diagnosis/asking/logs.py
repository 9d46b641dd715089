"""A chat request inside a row of a gateway's log or a batch file."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from llava_trt.diagnosis.wording import encodable
from llava_trt.errors import UserError
from llava_trt.multiple_choice.lists import as_mapping
from llava_trt.multiple_choice.records import REQUEST_KEYS, Record, as_index, is_messages

# A gateway's own copy of the messages comes last, since the request beside it has the settings too.
_HOLDERS = (*REQUEST_KEYS, "conversations", "prompt")
_MAY_BE_TEXT = ("input", "prompt")
_DEEPEST = 3
_ROLES = {"human": "user", "gpt": "assistant"}
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
# What can change a reply and is not applied, with the values that ask for nothing beside 0 and an empty one.
SETTINGS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("top_p", "n", "best_of", "repetition_penalty", "repeat_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("top_k", "seed"), (-1,)),
    **dict.fromkeys(("temperature", "min_p", "presence_penalty", "frequency_penalty", "logit_bias"), ()),
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids", "min_tokens", "ignore_eos", "bad_words"), ()),
    **dict.fromkeys(("structured_outputs", "guided_choice", "guided_json", "guided_regex", "grammar"), ()),
    **dict.fromkeys(("tools", "functions", "use_beam_search", "reasoning_effort", "previous_response_id"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "mm_processor_kwargs", "options"), ()),
    "response_format": ({"type": "text"},),
}

Body = dict[str, Any]


class Unaskable(Exception):
    """A sound request of a kind that a diagnosis cannot make. The message says what it holds."""


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    """As `to_conversation` takes them, with every image part bare."""
    sources: list[Any]
    """Of each image part, in order. None where the row's own images fill it."""
    settings: list[str]
    """Those that are set aside."""
    had_reply: bool


def find_request(record: Record) -> Body | None:
    """The request's fields, with its turns under "messages"."""
    cells = dict(record.cells)
    # A table made by flattening JSON has a column for each field, such as `body.messages`.
    if prefix := next((key.removesuffix("messages") for key in cells if key.endswith("_messages")), None):
        cells |= {key.removeprefix(prefix): cells[key] for key in cells if key.startswith(prefix)}
    return _within(cells, record, _DEEPEST)


def _within(fields: Mapping[str, Any], record: Record, depth: int) -> Body | None:
    spelt = {str(key).replace("_", "").lower(): value for key, value in fields.items()}
    for key in _HOLDERS:
        value = _decoded(spelt.get(key.replace("_", "")))
        if is_messages(value):
            beside = [_decoded(fields.get(name)) for name in ("model_parameters", "extra_body")]
            more = {name: item for part in beside if isinstance(part, Mapping) for name, item in part.items()}
            return {**more, **fields, "messages": value}
        if isinstance(value, Mapping) and depth and (body := _within(value, record, depth - 1)):
            return body
        damaged = isinstance(value, str) and value.lstrip().startswith(("[", "{")) and key not in _MAY_BE_TEXT
        if damaged or (key == "messages" and not record.is_absent(value) and value not in ([], {})):
            raise UserError(
                f"{record.place}: {key} is not a whole request or list of messages. A spreadsheet cuts a cell at "
                "32,767 characters, and a gateway may cut its log too. Use the original JSONL file."
            )
    return None


def _decoded(value: Any) -> Any:
    """A table's cell holds JSON as text, and so do some logs."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return as_mapping(value.strip())
    return value


def read_chat(body: Body) -> Chat:
    """Raises `Unaskable`."""
    sources: list[Any] = []
    settings = [name for name, idle in SETTINGS.items() if (value := _plain(body.get(name))) and value not in idle]

    def part(given: Any) -> Any:
        kind = given.get("type") if isinstance(given, Mapping) else None
        if kind in ("text", "input_text", "output_text"):
            return {"type": "text", "text": _text(given.get("text"))}
        if kind not in ("image", "image_url", "input_image"):
            if isinstance(kind, str):
                raise Unaskable(f"a part of type {kind!r:.30}")
            return _text(given)
        source = next(filter(None, map(given.get, ("image_url", "image", "url", "path", "base64", "source"))), None)
        inner = source if isinstance(source, Mapping) else given
        if inner.get("file_id"):
            raise Unaskable("an image that is kept on the provider's side")
        settings.extend(["detail"] * (inner.get("detail") == "low" and "detail" not in settings))
        sources.append(
            next(filter(None, map(source.get, ("url", "data", "bytes", "path"))), "") if inner is source else source
        )
        return {"type": "image"}

    def message(turn: Any) -> Any:
        if not isinstance(turn, Mapping):
            return turn
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        calls = turn.get("tool_calls") or turn.get("function_call") or turn.get("call_id")
        if calls or role in ("tool", "function"):
            raise Unaskable("a tool call")
        content = "" if content is None and role == "assistant" else content
        parts = list(map(part, content)) if isinstance(content, list) else _text(content)
        return {"role": _ROLES.get(str(role), role), "content": parts}

    given = (body.get(name) for name in ("system", "system_prompt", "instructions"))
    system = [{"role": "system", "content": text} for text in given if isinstance(text, str | list) and text]
    turns = list(body["messages"])
    last = turns[-1].get("role", turns[-1].get("from")) if isinstance(turns[-1], Mapping) else None
    continues = _plain(body.get("continue_final_message"))
    had_reply = last in ("assistant", "gpt") and len(turns) > 1 and not continues
    return Chat(list(map(message, [*system[:1], *turns[: len(turns) - had_reply]])), sources, settings, had_reply)


def reply_limit(body: Body) -> int | None:
    """llama.cpp takes -1 for no limit."""
    name = next((name for name in LIMITS if _plain(body.get(name))), None)
    limit = name and as_index(body[name])
    if isinstance(limit, str):
        raise UserError(f"{name} is {limit!r:.40}. Give a whole number of tokens.")
    return limit if limit and limit > 0 else None


def _text(value: Any) -> Any:
    if value == "redacted-by-litellm":
        raise Unaskable("text that the gateway redacted")
    return encodable(value) if isinstance(value, str) else value


def _plain(value: Any) -> Any:
    """A setting as JSON has it, however a table spelt it."""
    if isinstance(value, str | float):
        text = str(value).strip().lower()
        if text in ("", "nan", "null", "none", "false"):
            return None
        with suppress(ValueError):
            return float(text.replace(",", "."))
    return _decoded(value)
