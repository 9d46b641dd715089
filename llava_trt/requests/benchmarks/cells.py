"""A record's options, however its file lays them out."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from llava_trt.requests.files.lists import ambiguity, as_list, as_mapping
from llava_trt.requests.files.records import Record, as_text, excerpt

_OPTIONS_TITLE = re.compile(r"(?:options|choices|选项)[ \t]*[:：]\s*$", re.IGNORECASE)
# How an option is labelled inside a question. The first of each pair starts the list, the second parts its options.
_LABEL = r"(?:\({0}\)|{0}[.:)．、：])[ \t]*"
_LAYOUTS = ((r"\n[ \t]*", r"\n[ \t]*"), (r"[\s:：]", r",[ \t]"), (r"[\s:：?？]", r"[ \t]"))
_INITIAL = re.compile(r"[A-Z]\.\s*[A-Z]\.\s*\w")
_WRAPPED_LIST = re.compile(r"\s*\[\s*(\[.*\])\s*\]\s*", re.DOTALL)
# A question that was saved as a whole prompt ends in one of these, which is not part of its last option.
_INSTRUCTION = re.compile(
    r"\n(?:(?:please )?(?:answer|select|choose|respond|reply)\b.{0,80}\b(?:letter|option|choice)s?\b.{0,80}"
    r"|请.{0,30}(?:选项|字母|答案).{0,30}|(?:answer|答案)[:：]|<image>)\s*\Z",
    re.IGNORECASE,
)


def read_options(record: Record, dots_label: bool = True) -> tuple[str, dict[str, str]]:
    """The question without its options, and the options by letter. There may be none."""
    question = record.text("question")
    if options := _from_columns(record) or _from_list(record, dots_label):
        return question, options
    question, texts = _from_text(question)
    return question, _lettered(record, texts)


def dots_are_labels(records: Sequence[Record]) -> bool:
    """Whether "A." and "B." in a list are labels and not initials. A file that has labels has them throughout."""
    votes = 0
    for record in records:
        texts = [as_text(text) for text in _unwrapped(record.value("options")) or ()]
        if texts and not _without_labels(texts):
            votes -= 1
        elif texts and not any(map(_INITIAL.match, texts)):
            votes += 1
    return votes > 0


def _from_columns(record: Record) -> dict[str, str]:
    count = next((at for at, letter in enumerate(LETTERS.lower()) if letter not in record.cells), len(LETTERS))
    if (later := LETTERS[count + 1 : count + 2].lower()) and record.value(later) is not None:
        raise record.error(later, f"there is no column {LETTERS[count]}. Letter the options from A without a gap")
    return {letter: text for letter in LETTERS[:count] if (text := record.text(letter.lower()))}


def _from_list(record: Record, dots_label: bool) -> dict[str, str]:
    value = record.value("options")
    if value is None:
        return {}
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = as_mapping(value)
        except ValueError:
            raise record.error("options", "this is not valid JSON. Correct it") from None
    if isinstance(value, dict):
        return _from_columns(Record(record.place, {str(key).lower(): text for key, text in value.items()}))
    fix = 'Write it as ["cat", "dog"]'
    if (texts := _unwrapped(value)) is None:
        texts = _from_text(f"\n{value}")[1] or None
    elif isinstance(value, str) and (doubt := ambiguity(value)):
        raise record.error(
            "options", f"{excerpt(value)} is ambiguous, since {doubt}. {fix}, with each option in quotes"
        )
    elif (plain := _without_labels(texts)) and (dots_label or not as_text(texts[0]).startswith("A.")):
        texts = plain
    if texts is None or any(isinstance(text, list | tuple | dict | bytes) for text in texts):
        raise record.error("options", f"{excerpt(value)} is not a list of texts. {fix}")
    return _lettered(record, texts)


def _unwrapped(value: Any) -> list[Any] | None:
    """A row of MMMU-Pro has its list inside another."""
    if isinstance(value, str) and (wrapped := _WRAPPED_LIST.fullmatch(value)) and (inner := as_list(wrapped[1])):
        return inner
    items = as_list(value)
    return (as_list(items[0]) or items) if items and len(items) == 1 else items


def _without_labels(texts: Sequence[Any]) -> list[str] | None:
    """None unless every item starts with its own letter."""
    labels = [re.match(_LABEL.format(letter), as_text(text)) for letter, text in zip(LETTERS, texts, strict=False)]
    plain = [label.string[label.end() :] for label in labels if label]
    return plain if len(plain) == len(texts) and all(plain) else None


def _lettered(record: Record, texts: Sequence[Any]) -> dict[str, str]:
    if len(texts) > len(LETTERS):
        raise record.error("options", f"there are {len(texts)} options. Keep to {len(LETTERS)}")
    return {letter: as_text(text) for letter, text in zip(LETTERS, texts, strict=False) if not record.is_absent(text)}


def _from_text(text: str) -> tuple[str, list[str]]:
    """Split off the options that end a text. A title such as `Options:` marks where they start."""
    for opening, between in _LAYOUTS:
        starts = list(re.finditer(opening + _LABEL.format("A"), text))
        titled = [
            start for start in starts if _OPTIONS_TITLE.search(text[max(start.start() - 20, 0) : start.start() + 1])
        ]
        for start in titled[-1:] or reversed(starts[-3:]):
            options, rest = [], text[start.end() :]
            for letter in LETTERS[1:]:
                if not (label := re.search(between + _LABEL.format(letter), rest)):
                    break
                options.append(rest[: label.start()].strip())
                rest = rest[label.end() :]
            if options:
                last = _INSTRUCTION.sub("", rest).strip()
                return _OPTIONS_TITLE.sub("", text[: start.start() + 1]).rstrip(), [*options, last]
    return text, []
