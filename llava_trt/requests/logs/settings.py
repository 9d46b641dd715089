"""A logged request's settings. Its token limit, `stop` and `stream` are honoured. What else may matter is named."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llava_trt.requests.files.records import ALIASES, as_index
from llava_trt.requests.logs.fields import Fields, decoded, is_reply, plain, spelt
from llava_trt.requests.logs.unaskable import Unaskable

_LIMIT = re.compile(r"max_?(completion|output|new)?_?tokens|n(um)?_predict")
_STOP = re.compile(r"stop(_?(sequences|strings))?")
_GROUP = re.compile(
    r"options|text|extra_body|parameters|(model|invocation|optional|sampling)_?param(eter)?s"
    r"|(generation|inference)_?config"
)
# The values that ask for what a diagnosis does anyway. A setting that is not here is named whatever its value.
_IDLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("top_p", "n", "best_of", "repetition_penalty", "repeat_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("top_k", "seed"), (-1, 0)),
    **dict.fromkeys(("temperature", "min_p", "presence_penalty", "frequency_penalty", "min_tokens"), (0,)),
    **dict.fromkeys(("stream", "echo", "raw", "ignore_eos", "use_beam_search", "do_sample"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("response_format", "format"), ({"type": "text"},)),
    "detail": ("auto", "high"),
}
_BOOKKEEPING = {
    *ALIASES["index"],
    *("", "custom_id", "request_id", "trace_id", "traceid", "type", "call_type", "object", "status", "status_code"),
    *("method", "url", "path", "endpoint", "model", "user", "safety_identifier", "metadata", "tags", "usage", "store"),
    *("timestamp", "created", "created_at", "starttime", "start_time", "endtime", "end_time", "latency", "weight"),
    *("logprobs", "top_logprobs", "stream_options", "service_tier", "keep_alive", "cache_control", "prompt_cache_key"),
    *("annotations", "media_type"),
}


class Settings(NamedTuple):
    limit: int | None
    stop: tuple[str, ...]
    stream: bool
    set_aside: list[str]


def is_setting(key: str) -> bool:
    return bool(key in _IDLE or _LIMIT.fullmatch(key) or _GROUP.fullmatch(key))


def read_settings(fields: Fields) -> Settings:
    """`fields` are all that the request holds beside its words and pictures."""
    given = dict(ungrouped(fields))
    limits = {name: _limit(name, given[name]) for name in given if _LIMIT.fullmatch(name.rpartition(".")[2])}
    # OpenAI's newer name wins over its older one, and a request's own field over a gateway's copy.
    limit = limits[min(limits, key=lambda name: ("." in name, "completion" not in name))] if limits else None
    rest = {name: value for name, value in given.items() if name not in limits or limits[name] != limit or limit == 0}
    stops = {name: stop for name, value in rest.items() if (stop := _stop(name, value))}
    streams = [name for name, value in rest.items() if name.rpartition(".")[2] == "stream" and plain(value) is True]
    rest = {name: value for name, value in rest.items() if name not in (*stops, *streams)}
    return Settings(limit or None, next(iter(stops.values()), ()), bool(streams), set_aside(rest))


def set_aside(fields: Fields) -> list[str]:
    def matters(key: str, value: Any) -> bool:
        return not (key in _BOOKKEEPING or is_reply(key) or (key in _IDLE and plain(value) in _IDLE[key]))

    return [name[:60] for name, value in fields.items() if matters(name.rpartition(".")[2], value)]


def ungrouped(fields: Fields) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if _GROUP.fullmatch(key) and isinstance(group := decoded(value), Mapping):
            yield from ((f"{key}.{name}", item) for name, item in spelt(group).items())
        else:
            yield key, value


def _stop(name: str, value: Any) -> tuple[str, ...]:
    if not _STOP.fullmatch(name.rpartition(".")[2]):
        return ()
    stops = found if isinstance(found := decoded(value), list) else [value]
    return tuple(stops) if all(stop and isinstance(stop, str) for stop in stops) else ()


def _limit(name: str, value: Any) -> int | None:
    """For no limit, llama.cpp and Ollama take a negative number, and Langfuse writes infinity."""
    if plain(value) == math.inf:
        return None
    if isinstance(limit := as_index(value), str):
        raise Unaskable(f"a value of {name} that is not a whole number")
    return limit if limit >= 0 else None
