"""A logged request's fields, however a gateway or a table spelt them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from llava_trt.requests.files.lists import as_mapping
from llava_trt.requests.files.records import column_keys

Fields = dict[str, Any]

_REPLY = re.compile(r"response(_?body|_obj)?|reply|output|completion|choices|result|prediction|answer|error")


def spelt(fields: Mapping[Any, Any]) -> Fields:
    """The filled ones, under the names that a table's columns would have."""
    named = zip(column_keys(fields), fields.values(), strict=True)
    return {key: value for key, value in named if is_filled(value) or (key == "stop" and _is_a_line_break(value))}


def _is_a_line_break(value: Any) -> bool:
    return isinstance(value, str) and "\n" in value


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > 20 or value.strip() not in ("", "[]", "{}", "null", "None", "nan", "NaN")
    return value is not None and value not in ([], {}) and not (isinstance(value, float) and math.isnan(value))


def is_reply(key: str) -> bool:
    return bool(_REPLY.fullmatch(key))


def is_json(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"\s*[\[{]", value))


def decoded(value: Any) -> Any:
    """A table's cell holds JSON as text, and so do some logs."""
    if is_json(value):
        with suppress(ValueError):
            return as_mapping(value.strip())
    return value


def plain(value: Any) -> Any:
    """A setting as JSON has it."""
    if isinstance(value, str) and len(value) < 40:
        text = value.strip().lower()
        with suppress(ValueError):
            return text == "true" if text in ("true", "false") else float(text.replace(",", "."))
    return decoded(value)


def walk(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A field and all that it holds, each with the name that it stands under."""
    waiting = [(key, decoded(value))]
    while waiting:
        yield (found := waiting.pop())
        key, value = found
        if isinstance(value, Mapping):
            waiting += spelt(value).items()
        elif isinstance(value, list):
            waiting += ((key, item) for item in value)
