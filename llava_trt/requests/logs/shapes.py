"""The request inside a row of a gateway's log, a batch file or a file of open prompts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llava_trt.requests.files.images import used_image_columns
from llava_trt.requests.files.records import REQUEST_KEYS, Record, is_messages
from llava_trt.requests.logs.fields import Fields, decoded, is_json, is_reply, spelt, walk
from llava_trt.requests.logs.settings import is_setting
from llava_trt.requests.logs.unaskable import NoRequest, Unaskable, unaskable_as

PROMPTS = ("prompt", "question", "text")
# A gateway's own copy of the messages comes last, since the request beside it has the settings too.
_HOLDERS = (*REQUEST_KEYS, "conversations", "prompt")
_MAY_BE_TEXT = ("input", "prompt")
_DEEPEST = 3
_CHAT_AS_TEXT = re.compile(r"""["'](role|messages|input|model)["']\s*:""")
_ROUTE_KEYS = ("url", "path", "endpoint", "route", "call_type")
# A path's end, or LiteLLM's name for the call.
_OTHER_ROUTE = re.compile(
    r"/(embed(dings?)?|moderations|rerank|score|tokenize|count_tokens|audio/(speech|transcriptions|translations)"
    r"|images/(generations|edits|variations))/?(\?|$)"
    r"|^a?(embedding|moderation|rerank|transcription|speech|image_generation|image_edit)$"
)
_COMPLETIONS_ROUTE = re.compile(r"(?<!/chat)/completions?/?(\?|$)|^a?text_completion$")
_SIGN_OF_A_REQUEST = re.compile(r"(\w+_)?(messages|conversations?|contents|prompts?|inputs?|instruction|question)")


class Logged(NamedTuple):
    turns: list[Any]
    fields: Fields
    """The request's other fields."""
    around: Fields
    """What a gateway wrote beside it."""
    open_prompt: bool = False


class _Layer(NamedTuple):
    fields: Fields
    around: Fields

    def request(self, turns: list[Any], *read: str | None, open_prompt: bool = False) -> Logged:
        beside = {key: value for key, value in self.around.items() if is_setting(key)}
        fields = {key: value for key, value in (beside | self.fields).items() if key not in read}
        around = {key: value for key, value in self.around.items() if key not in _HOLDERS}
        return Logged(turns, fields, around, open_prompt)


def find_request(record: Record) -> Logged:
    """Raises `Unaskable`."""
    layers = list(_layers(_unflattened(record), {}, _DEEPEST))
    routes = [route for layer in layers for key in _ROUTE_KEYS if isinstance(route := layer.fields.get(key), str)]
    if any(map(_OTHER_ROUTE.search, routes)):
        raise NoRequest
    for layer in layers:
        _check_whole(layer.fields, record.place)
    for layer in layers:
        if key := next((key for key in _HOLDERS if is_messages(layer.fields.get(key))), None):
            return layer.request(layer.fields[key], key)
    if any(map(_COMPLETIONS_ROUTE.search, routes)):
        raise Unaskable("a request for the completions route, which has no chat template")
    *bodies, row = layers
    if found := _open_prompt(record, row) or next(filter(None, map(_text_request, [*bodies, row])), None):
        return found
    keys = (inner for key, value in row.fields.items() if not is_reply(key) for inner, _ in walk(key, value))
    if any(map(_SIGN_OF_A_REQUEST.fullmatch, keys)) or any(map(is_messages, row.fields.values())):
        raise Unaskable("a request in a layout that is not read")
    if any(map(record.column, PROMPTS)) or "messages" in record.cells or used_image_columns(record):
        raise Unaskable("an empty prompt")
    raise Unaskable("no chat request")


def has_choices(record: Record) -> bool:
    """Ollama's `options` are settings."""
    options = decoded(record.value("options"))
    settings = isinstance(options, Mapping) and "a" not in spelt(options)
    return record.value("a") is not None or not (options is None or settings)


def _unflattened(record: Record) -> Fields:
    """A table made by flattening JSON has a column for each field, such as `body.messages`."""
    cells = {key: value for key, value in record.cells.items() if not record.is_absent(value)}
    held = (key for key, value in cells.items() if key.endswith("_messages") and (is_json(value) or is_messages(value)))
    if "messages" in cells or not (prefix := next(held, "").removesuffix("messages")):
        return cells
    body = {key.removeprefix(prefix): cells.pop(key) for key in list(cells) if key.startswith(prefix)}
    return {**cells, "body": body}


def _layers(given: Mapping[str, Any], around: Fields, depth: int) -> Iterator[_Layer]:
    """Each object that could be the request, the innermost first."""
    fields = spelt(given)
    fields |= {key: decoded(value) for key, value in fields.items() if _is_serialised(key, value)}
    for key in _HOLDERS:
        if depth and isinstance(fields.get(key), Mapping):
            yield from _layers(fields[key], around | fields, depth - 1)
    yield _Layer(fields, around)


def _is_serialised(key: str, value: Any) -> bool:
    """A prompt may start with a bracket too."""
    return key in _HOLDERS and is_json(value) and (key not in _MAY_BE_TEXT or bool(_CHAT_AS_TEXT.search(value, 0, 200)))


def _check_whole(fields: Fields, place: str) -> None:
    if key := next((key for key, value in fields.items() if _is_serialised(key, value)), None):
        raise Unaskable(
            "a request that is cut short",
            f"{place}: {key} is not a whole request or list of messages. A spreadsheet cuts a cell at 32,767 "
            "characters, and a gateway may cut its log too. Use the original JSONL file.",
        )


def _open_prompt(record: Record, row: _Layer) -> Logged | None:
    column = next(filter(None, map(record.column, PROMPTS)), None)
    # In the Responses API, `text` and `prompt` are settings.
    if column is None or isinstance(record.cells[column], Mapping) or (column == "text" and "input" in row.fields):
        return None
    if record.value(column) is None and not used_image_columns(record):
        return None
    if has_choices(record):
        raise Unaskable(
            "options to choose from",
            f"{record.place} has options, and the first rows have none. Give each kind its own file.",
        )
    hint = next((key for key in ("hint", "context") if not isinstance(record.value(key), list | dict | None)), None)
    with unaskable_as("a prompt that is not text"):
        text = "\n".join(filter(None, [hint and record.text(hint), record.text(column)]))
    return row.request([{"role": "user", "content": text}], column, hint, open_prompt=True)


def _text_request(layer: _Layer) -> Logged | None:
    """The Responses API and Ollama take one text in place of messages, and so do embeddings calls."""
    fields = layer.fields
    if "embed" in str(fields.get("model")).lower() or fields.keys() & {"encoding_format", "dimensions"}:
        raise NoRequest
    key = next((key for key in _MAY_BE_TEXT if isinstance(fields.get(key), str)), None)
    # A data set's `input` is only a part of its prompt.
    if key and (layer.around or fields.keys() & {"model", "instructions", "max_output_tokens"}):
        return layer.request([{"role": "user", "content": fields[key]}], key)
    return None
