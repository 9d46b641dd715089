"""The limits on a request that no flag changes. Each is checked before the work that it bounds."""

import re
import string
from typing import Any

from pydantic_core import from_json

from llava_trt.errors import first_line
from llava_trt.language.request import LanguageLimits
from llava_trt.server.errors import ApiError
from llava_trt.server.schema import ChatRequest, CompletionRequest

# Parsed, a value takes many times the bytes that it took in the body. Validated, it takes many times more.
MAX_SEPARATORS = 500_000
MAX_DIGITS = 2**22
MAX_VALUES = 32_768
MAX_DEPTH = 64
MAX_MESSAGES = MAX_PROMPTS = MAX_FIELDS = 2048
MAX_PARTS = 4096
# Ordinary text has about four.
MAX_CHARACTERS_PER_TOKEN = 64
# Enough for 32 MiB of base64 that is wrapped in lines, or percent-encoded.
MAX_BASE64_STRAYS = 2**20
MAX_LOGPROBS = 2**17

_TOKEN_ID_FIELDS = ("prompt", "prompt_token_ids")
_LONG_NUMBER = re.compile(rb"[\[,:]\s{0,64}-?\d{64}")
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_".encode()


def parse_body(body: bytes) -> Any:
    """Unlike `json.loads`, refuses NaN, half a surrogate pair, and what would be slow to validate."""
    if len(body) > MAX_SEPARATORS and sum(map(body.count, (b",", b"[", b"{"))) > MAX_SEPARATORS:
        raise _too_many(MAX_SEPARATORS, "commas and opening brackets")
    if len(body) > MAX_DIGITS and _is_mostly_long_numbers(body):
        raise _too_many(MAX_DIGITS, "digits")
    try:
        content = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {first_line(error)}.") from None
    if isinstance(content, dict):
        _check_counts(content)
        _check_values(content)
    return content


def _is_mostly_long_numbers(body: bytes) -> bool:
    """Parsing one takes the square of its length. The count comes first, as the search is slow on a large image."""
    digits = len(body) - len(body.translate(None, string.digits.encode()))
    return digits > max(MAX_DIGITS, len(body) // 2) and bool(_LONG_NUMBER.search(body))


def _check_counts(fields: dict[str, Any]) -> None:
    messages, prompts = _items(fields.get("messages")), _items(fields.get("prompt"))
    if len(messages) > MAX_MESSAGES:
        raise _too_many(MAX_MESSAGES, "messages", "messages")
    if sum(len(_items(message.get("content"))) for message in messages if isinstance(message, dict)) > MAX_PARTS:
        raise _too_many(MAX_PARTS, "parts in its messages", "messages")
    if len(prompts) > MAX_PROMPTS and not _is_token_ids(prompts):
        raise _too_many(MAX_PROMPTS, "prompts", "prompt")


def _check_values(fields: dict[str, Any]) -> None:
    """Token ids are quick to validate, so they do not count."""
    level, count = _members(fields | {name: _without_token_ids(fields.get(name)) for name in _TOKEN_ID_FIELDS}), 0
    for _ in range(MAX_DEPTH):
        count += len(level)
        if count > MAX_VALUES:
            raise _too_many(MAX_VALUES, "JSON values besides its token ids")
        level = [item for value in level for item in _members(value)]
    if level:
        raise _too_many(MAX_DEPTH, "levels of nesting")


def check_sizes(body: ChatRequest | CompletionRequest, limits: LanguageLimits) -> None:
    """What can be told of a valid request before its text is tokenised or its images are read."""
    if (characters := body.longest_text) > MAX_CHARACTERS_PER_TOKEN * limits.max_seq_len:
        raise limits.too_long(f"{characters} characters")
    encoded = [body.prompt_embeds or "", *(image.url for image in body.images)]
    if sum(len(text.encode().translate(None, _BASE64)) for text in encoded) > MAX_BASE64_STRAYS:
        raise _too_many(MAX_BASE64_STRAYS, "spaces, line breaks and escapes in its base64")
    tokens = min(body.token_limit or body.min_tokens or 1, limits.max_seq_len)
    if (most := logprob_tokens(body)) is not None and tokens > most:
        message = (
            f"A request gets at most {MAX_LOGPROBS:,} log probabilities: replies × tokens × (1 + alternatives). "
            f"Lower max_tokens to {most}, or ask for fewer replies or alternatives."
        )
        raise ApiError(400, message, "max_tokens", "too_many_logprobs")


def logprob_tokens(body: ChatRequest | CompletionRequest) -> int | None:
    """The most tokens that each reply may have for the sake of its log probabilities."""
    return None if body.top_count is None else MAX_LOGPROBS // (body.reply_count * (1 + body.top_count))


def _members(value: object) -> list[Any]:
    if not isinstance(value, dict):
        return _items(value)
    if len(value) > MAX_FIELDS:
        raise _too_many(MAX_FIELDS, "fields in one object")
    return list(value.values())


def _without_token_ids(value: object) -> object:
    if _is_token_ids(value):
        return None
    if isinstance(value, list) and len(value) <= MAX_PROMPTS:
        return [item for item in value if not _is_token_ids(item)]
    return value


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _too_many(limit: int, what: str, param: str | None = None) -> ApiError:
    return ApiError(413, f"The request has more than {limit:,} {what}. Send fewer.", param, "request_too_large")
