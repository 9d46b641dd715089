"""A list in a cell: as JSON, as Python or NumPy prints it, or as a person types it."""

import ast
import json
import re
import warnings
from typing import Any

_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')
_LIST_ITEM = re.compile(rf"{_QUOTED.pattern}|[^\s,'\"\[\]]+")
_UNQUOTED_ITEM = re.compile(r"[-+.\d][-+.\de]*(?<!\.\.)|True|False|None|nan")
_SEPARATORS = (",", ";", "|", "，", "；", "、")
_PLAIN_NUMBER = re.compile(r"-?(?!0\d)\d+\.?\d*(?:e[-+]?\d+)?")


def as_list(value: Any) -> list[Any] | None:
    if isinstance(value, list):
        return value
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "()"):
        return None
    try:
        return json.loads(text, parse_float=str)
    except (ValueError, RecursionError):
        inner = text[1:-1]
    if _LIST_ITEM.sub("", inner).strip(", \t\n") or (text[0] == "(" and not _QUOTED.match(inner)):
        return None
    if not _QUOTED.search(inner):
        marks = _separators(inner)
        return [item.strip() for item in inner.split(marks[0])] if marks else inner.split()
    try:
        return [_list_item(item) for item in _LIST_ITEM.findall(inner)]
    except ValueError:
        return None


def ambiguity(text: str) -> str | None:
    """Why a list whose items are not all in quotes can be split in more than one way."""
    bare = _QUOTED.sub("''", text.strip()[1:-1]).strip()
    marks = _separators(bare)
    if len(marks) > 1:
        return f"both {marks[0]!r} and {marks[1]!r} could part its options"
    items = bare.split(marks[0] if marks else None)
    if re.search(r"\d,\d", bare) and not all(map(_PLAIN_NUMBER.fullmatch, items)):
        return "a comma between digits could part two options, or be inside a number"
    if any(item.count("(") != item.count(")") for item in items) and re.search(r"\([^()]*[,;]", bare):
        return "a separator stands inside brackets"
    if (
        not marks
        and len(items) > 1
        and not all(item in ("''", "None", "nan") or _PLAIN_NUMBER.fullmatch(item) for item in items)
    ):
        return "only spaces part its words"
    return None


def _separators(text: str) -> list[str]:
    return [mark for mark in _SEPARATORS if mark in text]


def _list_item(item: str) -> Any:
    """Beside quoted texts, a bare None or nan is a gap, and any other bare word shows that this is no list."""
    if _UNQUOTED_ITEM.fullmatch(item):
        return None if item in ("None", "nan") else item
    if item[0] not in "'\"":
        raise ValueError(item)
    return _literal(item)


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:  # The parser's "too deep" is the last.
        raise ValueError(text) from error


def as_mapping(text: str) -> Any:
    try:
        return json.loads(text, parse_float=str)
    except (ValueError, RecursionError):
        return _literal(text)
