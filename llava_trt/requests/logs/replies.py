"""The reply inside a row of a log, in any API's layout."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llava_trt.requests.files.records import as_index
from llava_trt.requests.logs.fields import Fields, decoded, is_filled, plain, spelt
from llava_trt.requests.logs.unaskable import Unaskable
from llava_trt.wording import encodable

# `answer` is not among them, since a data set keeps the right answer there.
_HOLDERS = (
    *("response", "response_body", "responsebody", "response_obj", "result", "reply", "output", "outputs"),
    *("completion", "prediction", "generated_text", "output_text"),
)
_INNER = ("body", "message", *_HOLDERS, "content", "text")
_REPLY_IDS = re.compile(r"((completion|output|response|generated)_)(token_)?ids|token_ids")
_PROMPT_IDS = re.compile(r"prompt_(token_)?ids")
_LOGPROBS = re.compile(r"((completion|output|response|rollout|token)_)?log_?probs")
_NOT_TEXT = {
    **dict.fromkeys(("tool_calls", "function_call"), "a tool call"),
    **dict.fromkeys(("reasoning_content", "thinking"), "a reply whose reasoning was split off"),
    **dict.fromkeys(("error", "refusal"), "an error in place of a reply"),
    "delta": "a reply in streamed pieces",
}
_SERIALISED = re.compile(r"""\s*(\[?\s*\{.{0,2000}?["'](choices|role|done|object|error)["']\s*:)""", re.DOTALL)
_NOT_A_REPLY = re.compile(
    r"^\s*(data: ?\{|event: |(ChatCompletion|ModelResponse|Message)\()|litellm_truncated|-by-litellm"
)
_ENDED = {"stop": True, "end_turn": True, "eos": True, "eos_token": True, "length": False, "max_tokens": False}
_DEEPEST = 8
EMPTY = "an empty reply"


@dataclass(frozen=True)
class Reply:
    text: str | None = None
    token_ids: tuple[int, ...] = ()
    pieces: tuple[str, ...] = ()
    """Each token's bytes, in hexadecimal."""
    logprobs: tuple[float, ...] = ()
    """One for each of `token_ids` or of `pieces`."""
    ended: bool | None = None
    """Whether it stopped before its limit. None if the log does not say."""
    prompt_ids: tuple[int, ...] = ()
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    untemplated: bool = False
    """It answers a prompt for the completions route."""


def find_replies(cells: Mapping[str, Any], last_turn: Any) -> list[Reply]:
    """One for each choice. `last_turn` is the assistant's, if the messages end in one. Raises `Unaskable`."""
    row = spelt(cells)
    own = {
        key: value
        for key, value in row.items()
        if key not in ("content", "message", "body", "text", "value", "thinking")
    }
    own |= {"text": row["text"]} if "text" in row and row.keys() & {"prompt", "question"} else {}
    texts = {key: row[key] for key in _HOLDERS if isinstance(row.get(key), str) and not _SERIALISED.match(row[key])}
    if len({text.strip() for text in texts.values()}) > 1:  # One may be a status, or the right answer.
        raise Unaskable(f"several fields that could be the reply ({', '.join(texts)})")
    replies = _read(own, Reply(), _DEEPEST)
    if last_turn is not None:
        [turn, *_] = _read(last_turn, Reply(), _DEEPEST)
        if any(reply.text is not None and reply.text.strip() != (turn.text or "").strip() for reply in replies):
            raise Unaskable("both a last turn of the assistant's and another reply")
        replies = [replace(reply, text=turn.text) if reply.text is None else reply for reply in replies]
    if blank := [reply for reply in replies if not ((reply.text or "").strip() or reply.token_ids)]:
        is_empty = any(reply.text is not None or reply.ended is not None for reply in blank)
        is_empty |= any(isinstance(cells.get(key), str) and not cells[key].strip() for key in _HOLDERS)
        raise Unaskable(EMPTY if is_empty else "no reply")
    return replies


def _read(value: Any, known: Reply, depth: int) -> list[Reply]:
    """`known` is what the objects around `value` said."""
    if isinstance(value, str):
        if _NOT_A_REPLY.search(value):
            raise Unaskable("a reply that is redacted, cut short or not written as JSON")
        return [replace(known, text=encodable(value))]
    if depth and isinstance(value, list):
        return _read_parts(value, known, depth - 1)
    if not (depth and isinstance(value, Mapping)):
        raise Unaskable("a reply in a layout that is not read")
    fields = spelt(value)
    _refuse_other_replies(fields)
    known = _with_facts(known, fields)
    if isinstance(choices := decoded(fields.get("choices")), list):
        known = replace(known, reply_tokens=None) if choices[1:] else known
        return [reply for choice in choices for reply in _read(choice, known, depth - 1)] or [known]
    key = next((key for key in (*_INNER, "value") if key in fields), None)
    if key is None:  # A model may well say "[]" or "None", which a table writes for an empty cell.
        said = (value[key] for key in ("content", "text") if isinstance(value.get(key), str))
        return [replace(known, text=next(said, known.text))]
    inner = fields[key]
    is_envelope = key not in ("content", "text", "value") and isinstance(inner, str) and _SERIALISED.match(inner)
    if is_envelope and isinstance(inner := decoded(inner), str):
        raise Unaskable("a reply that is redacted, cut short or not written as JSON")
    return _read(inner, known, depth - 1)


def _read_parts(parts: list[Any], known: Reply, depth: int) -> list[Reply]:
    """Typed parts make up one reply. Anything else is a list of replies."""
    if not all(isinstance(part, Mapping) and "type" in part for part in parts):
        if parts[1:] and any(not isinstance(part, Mapping) or {"role", "done"} & part.keys() for part in parts):
            raise Unaskable("a reply in streamed pieces or several turns")
        return [reply for part in parts for reply in _read(part, replace(known, reply_tokens=None), depth)]
    if other := next((p["type"] for p in parts if p["type"] not in ("message", "text", "output_text")), None):
        raise Unaskable(f"a reply with a part of type {other!r:.30}")
    read = [reply for part in parts for reply in _read(part, known, depth)]
    return read if len(read) == 1 else [replace(known, text="".join(reply.text or "" for reply in read))]


def _refuse_other_replies(fields: Fields) -> None:
    if reason := next((reason for key, reason in _NOT_TEXT.items() if plain(fields.get(key))), None):
        raise Unaskable(reason)
    if fields.get("role") == "assistant" and "reasoning" in fields:
        raise Unaskable(_NOT_TEXT["thinking"])
    for status in (plain(fields.get(key)) for key in ("status_code", "status")):
        if status in ("error", "failed", "failure") or (isinstance(status, int | float) and status >= 400):
            raise Unaskable(_NOT_TEXT["error"])
    if fields.get("finish_reason") == "content_filter":
        raise Unaskable("a reply that was filtered")


def _with_facts(known: Reply, fields: Fields) -> Reply:
    facts: dict[str, Any] = {}
    for key, value in fields.items():
        if _REPLY_IDS.fullmatch(key) or _PROMPT_IDS.fullmatch(key):
            facts["prompt_ids" if key.startswith("prompt") else "token_ids"] = _ids(key, decoded(value))
        elif _LOGPROBS.fullmatch(key):
            facts |= _odds(decoded(value))
        elif key in ("finish_reason", "stop_reason", "done_reason") and str(value) in _ENDED:
            facts["ended"] = _ENDED[value]
        elif key == "usage" and isinstance(usage := decoded(value), Mapping):
            counts = {
                "prompt_tokens": as_index(usage.get("prompt_tokens")),
                "reply_tokens": as_index(usage.get("completion_tokens")),
            }
            facts |= {name: total for name, total in counts.items() if isinstance(total, int) and total > 0}
    return replace(known, **facts, untemplated=known.untemplated or fields.get("object") == "text_completion")


def _ids(key: str, value: Any) -> tuple[int, ...]:
    if not (isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)):
        raise Unaskable(f"a value of {key} that is not a list of token ids")
    return tuple(value)


def _odds(value: Any) -> dict[str, Any]:
    """A request's own `logprobs` is only a switch."""
    items = (value.get("content") or value.get("token_logprobs")) if isinstance(value, Mapping) else value
    if not (isinstance(items, list) and is_filled(items)):
        return {}
    try:
        logprobs = tuple(float(item["logprob"] if isinstance(item, Mapping) else item) for item in items)
        pieces = tuple(_piece(item) for item in items if isinstance(item, Mapping))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise Unaskable("log-probabilities in a layout that is not read") from None
    if any(logprob > 1e-3 for logprob in logprobs) or not any(map(math.isfinite, logprobs)):
        raise Unaskable("log-probabilities that are positive or not numbers")
    return {"logprobs": logprobs, "pieces": pieces}


def _piece(item: Mapping[str, Any]) -> str:
    listed = item.get("bytes")
    return (bytes(listed) if isinstance(listed, list) else encodable(item["token"]).encode()).hex()
