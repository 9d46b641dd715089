"""A request's output format -> a constraint on its tokens, through llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, grammar_from
from pydantic_core import to_json

from llava_trt.dtypes import Array
from llava_trt.errors import UserError, first_line
from llava_trt.server.schema import GenerationRequest
from llava_trt.server.vocabulary import Vocabulary

MAX_FORMAT_CHARACTERS = 64_000
# llguidance follows references by recursion, and a long enough chain overflows the stack and kills the process.
MAX_SUBSCHEMAS = 500
_LIMITS = LLParserLimits(verbose_errors=False)
# Given free white space, a small model may write nothing else until it runs out of tokens.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One reply's progress through a grammar: a `TokenConstraint`."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def allowed(self) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, token_id: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        self.check()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab_size)

    def check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(ValueError(self._matcher.get_error()))


def grammar_for(request: GenerationRequest, vocabulary: Vocabulary) -> Grammar | None:
    source = _grammar_source(request)
    if source is None:
        return None
    if not vocabulary.end_tokens:
        raise UserError("A structured reply needs an end token, and this model's generation config names none.")
    grammar = Grammar(LLMatcher(vocabulary.tokens, source, log_level=0, limits=_LIMITS), vocabulary.size)
    grammar.check()
    return grammar


def _grammar_source(request: GenerationRequest) -> str | None:
    if request.choices:
        _check_size(sum(map(len, request.choices)), MAX_FORMAT_CHARACTERS, "characters")
        return grammar_from("lark", "start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in request.choices))
    wanted = request.response_format
    if wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
    text = to_json(schema).decode()
    _check_size(len(text), MAX_FORMAT_CHARACTERS, "characters")
    _check_size(_count_subschemas(schema), MAX_SUBSCHEMAS, "subschemas")
    try:
        return LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
    except ValueError as error:
        raise _unenforceable(error) from None


def _count_subschemas(value: object) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count_subschemas, value.values()))
    return sum(map(_count_subschemas, value)) if isinstance(value, list) else 0


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise UserError(f"The requested format has {size} {unit}, and the limit is {limit}. Simplify it.")


def _unenforceable(error: Exception) -> UserError:
    # A pattern's fault is named on the last of several lines.
    faults = [line.removeprefix("error:") for line in str(error).splitlines()[1:] if line.startswith("error:")]
    reason = first_line(error) + "".join(faults[:1])
    return UserError(f"Cannot enforce the requested format: {reason}. Simplify the schema or the choices.")
