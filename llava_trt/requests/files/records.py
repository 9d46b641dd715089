"""One row of a table in any format, with its columns under our names."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from llava_trt.errors import UserError
from llava_trt.requests.questions import Index

# Our name -> the names that files use for it, best first, as `column_keys` spells them.
ALIASES = {
    "index": ("index", "question_id", "id", "qid", "idx", "doc_id"),
    "group": ("g_index",),
    "question": ("question", "query"),
    "options": ("options", "choices", "index2ans"),
    "answer": ("answer", "correct_answer", "answer_key", "ground_truth", "label", "target"),
    "image": (
        *("image", "images", "image_base64", "image_path", "image_file", "image_name", "image_url"),
        *("img", "img_path", "file_name", "filename"),
    ),
    "prediction": ("prediction", "pred", "filtered_resps", "response", "reply", "output", "text"),
    "l2_category": ("l2_category",),
}
# Under which logs and batch files keep a chat request, or its messages.
_BODIES = ("request_body", "requestbody", "proxy_server_request")
REQUEST_KEYS = ("body", "request", *_BODIES, "params", "kwargs", "payload", "input", "messages")
_REQUEST_COLUMNS = {"prompt", "messages", "conversations", "custom_id", *_BODIES}
_IN_A_REQUEST = {"model", "prompt", "contents", *REQUEST_KEYS}
_BESIDE_A_REQUEST = {"status", "model", "url", "instructions", "max_output_tokens", "modelparameters"}
_OPTION_COLUMN = re.compile(r"(?:option|choice)(?!s)_?([a-z]|[01]?\d)", re.ASCII)
_COMBINING = re.compile("[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE_NUMBER = re.compile(r"(?:0|-?[1-9]\d{0,30})(?:[.,]0{1,2})?|[1-9](?:[.,]\d{1,17})?[eE]\+\d\d?", re.ASCII)
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(?:(?:[, ']\d{3}){1,6}|(?:\.\d{3}){2,6})", re.ASCII)


def column_keys(names: Iterable[Any]) -> list[str]:
    """`L2-category` is `l2_category`. `Option A` is `a`, and so is `option0`, or without that, `option1`."""
    spelt = [_spelling(str(name)[:100]) for name in names]
    first = 0 if 0 in spelt else 1
    return [key if isinstance(key, str) else chr(ord("a") + key - first) for key in spelt]


@lru_cache(maxsize=1024)
def _spelling(name: str) -> str | int:
    key = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")
    if option := _OPTION_COLUMN.fullmatch(key):
        return int(option[1]) if option[1].isdigit() else option[1]
    return key


def is_header(cells: Iterable[Any]) -> bool:
    keys = set(column_keys(cell for cell in cells if isinstance(cell, str) and len(cell) < 100))
    known = {name for name, aliases in ALIASES.items() if keys.intersection(aliases)}
    held = keys.intersection(REQUEST_KEYS)
    if keys & _REQUEST_COLUMNS or (held and (known or held == keys or keys & _BESIDE_A_REQUEST)):
        return True
    return bool(known & {"question", "prediction"}) and (len(known) > 1 or "a" in keys)


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, Mapping):
        return False
    # The Responses API also has items with no role.
    item = "call_id" in first or first.get("type") in ("reasoning", "item_reference")
    return item or "role" in first or {"from", "value"} <= first.keys()


def holds_request(value: Mapping[str, Any]) -> bool:
    """Such an object is one row, though it can look like a table."""
    inner = [part for key, part in zip(column_keys(value), value.values(), strict=True) if key in REQUEST_KEYS]
    return any(map(is_messages, value.values())) or any(
        isinstance(part, str) or (isinstance(part, Mapping) and not part.keys().isdisjoint(_IN_A_REQUEST))
        for part in inner
    )


@dataclass(frozen=True)
class Record:
    place: str
    """The file and the row, for messages."""
    cells: Mapping[str, Any]
    """By `column_keys`."""
    nan_is_absent: bool = False
    """The hub's Parquet files spell an empty cell "nan"."""

    @property
    def file(self) -> str:
        return self.place.rpartition(", ")[0]

    def column(self, name: str) -> str | None:
        return next((key for key in ALIASES.get(name, (name,)) if key in self.cells), None)

    def value(self, name: str) -> Any:
        column = self.column(name)
        if column is None and name == "index" and next(iter(self.cells), None) == "":
            column = ""  # pandas and R save their index first, with no name.
        value = None if column is None else self.cells[column]
        return None if self.is_absent(value) else value

    def is_absent(self, value: Any) -> bool:
        if isinstance(value, str):
            return not value or value.isspace() or (self.nan_is_absent and value == "nan")
        return value is None or (isinstance(value, float) and math.isnan(value))

    def text(self, name: str) -> str:
        """The cell with its spaces as they are, since published prompts keep them."""
        value = self.value(name)
        if isinstance(value, list | dict | bytes):
            raise self.error(name, f"expected text, but found a {type(value).__name__}. Put plain text there")
        return as_text(value)

    def label(self, name: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", self.text(name)).split())

    def error(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.at(name)}: {problem}.")

    def at(self, name: str) -> str:
        column = self.column(name) or name
        return f"{self.place}, column {column.upper() if len(column) == 1 else column}"


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be read, in a file whose other rows can."""

    place: str
    message: str


def sound(rows: Iterable[Record | BadRow]) -> Iterator[Record]:
    """For a file that must be whole, as a score depends on every row."""
    for row in rows:
        if isinstance(row, BadRow):
            raise UserError(row.message)
        yield row


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    text = _SURROGATE.sub("\ufffd", str(value).replace("\r\n", "\n"))
    # Only text with separate accents is composed: NFC would also replace signs such as the ohm.
    return unicodedata.normalize("NFC", text) if _COMBINING.search(text) else text


def as_index(value: Any) -> Index:
    """A whole number however a spreadsheet wrote it, or else the text."""
    text = unicodedata.normalize("NFKC", as_text(value)).strip()
    if _GROUPED_NUMBER.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if _WHOLE_NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return int(number)
    return text


def excerpt(value: Any) -> str:
    text = as_text(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")
