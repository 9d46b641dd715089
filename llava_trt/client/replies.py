"""Reading a server's replies, none of whose fields can be trusted."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import Completion, Position, PromptIds, Token
from llava_trt.client.reasoning import MARK

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
# OpenAI's log-probability for a token outside the likeliest.
_FILLER = -9999
# Log-probabilities that were rounded to 16 bits may add up to a little over 1.
_MOST_MASS = 1.05


@contextmanager
def reading(what: str = "a completion") -> Iterator[None]:
    """The reply is not quoted, since it may repeat the request."""
    try:
        yield
    except MALFORMED:
        raise RequestFailed(f"the reply is not {what}") from None


def read_chat(reply: Any) -> Completion:
    with reading("a chat completion"):
        choice = reply["choices"][0]
        content = choice["message"].get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        completion = read_choice(reply, text, read_positions(lambda: choice["logprobs"]["content"]))
        return replace(completion, reasoning=_reasoning(choice["message"], completion))


def _reasoning(message: Any, completion: Completion) -> str | None:
    if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str) and reasoning:
        return text_of(reasoning)
    # Empty reasoning leaves no trace but its marks among the tokens.
    marks = MARK.findall("".join(position.chosen.text for position in completion.positions))
    return "" if any(mark not in completion.text for mark in marks) else None


def read_text_completion(reply: Any) -> Completion:
    """From /v1/completions, which lists the likeliest tokens by their text."""

    def entries() -> Iterator[dict[str, Any]]:
        found = reply["choices"][0]["logprobs"]
        for text, logprob, top in zip(found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True):
            # A rival that is spelt like the chosen token may have overwritten it.
            rivals = [{"token": rival, "logprob": logprob if rival == text else value} for rival, value in top.items()]
            yield {"token": text, "logprob": logprob, "top_logprobs": rivals}

    with reading():
        return read_choice(reply, reply["choices"][0]["text"], read_positions(entries))


def read_choice(reply: Any, text: Any, positions: tuple[Position, ...]) -> Completion:
    choice = reply["choices"][0]
    usage, reason = reply.get("usage") or {}, finish_reason(choice.get("finish_reason"))
    asked, written = (whole_number(usage.get(name)) for name in ("prompt_tokens", "completion_tokens"))
    return Completion(text_of(text), reason, asked, positions, reply_tokens=written)


def finish_reason(reason: Any) -> str:
    if reason in ("error", "abort"):
        raise RequestFailed(f"the server gave up on the reply, with the reason {reason}")
    return text_of(str(reason or "stop"))


def read_positions(entries: Callable[[], Iterable[Any]]) -> tuple[Position, ...]:
    """Nothing, unless they are in the layout of OpenAI's chat. The reply is good without them."""
    try:
        positions = tuple(Position(_token(entry), read_top(entry["top_logprobs"])) for entry in entries())
        return positions if any(map(_lists_chosen, positions)) else tuple(map(_with_chosen, positions))
    except MALFORMED:
        return ()


def _lists_chosen(position: Position) -> bool:
    chosen = position.chosen
    return any(
        token.text == chosen.text if None in (token.id, chosen.id) else token.id == chosen.id for token in position.top
    )


def _with_chosen(position: Position) -> Position:
    """Some servers list only the chosen token's rivals. Below the last of them, its rank is unknown."""
    tokens = (position.chosen, *position.top)
    ranks = bool(position.top) and position.chosen.logprob >= position.top[-1].logprob
    if ranks and sum(math.exp(token.logprob) for token in tokens) <= _MOST_MASS:
        return replace(position, top=_likeliest_first(tokens))
    return position


def read_top(entries: Iterable[Any]) -> tuple[Token, ...]:
    return _likeliest_first(token for token in map(_token, entries) if math.isfinite(token.logprob))


def _likeliest_first(tokens: Iterable[Token]) -> tuple[Token, ...]:
    return tuple(sorted(tokens, key=lambda token: -token.logprob))


def with_ids(completion: Completion, prompt_ids: Any, output_ids: Any) -> Completion:
    """Prompt ids count only if they are as many as the server says that it ran."""
    prompt, output, positions = token_ids(prompt_ids), token_ids(output_ids), completion.positions
    if output is not None and len(output) == len(positions):
        pairs = zip(positions, output, strict=True)
        positions = tuple(replace(position, chosen=replace(position.chosen, id=token)) for position, token in pairs)
    shown = PromptIds(prompt) if prompt and len(prompt) == completion.prompt_tokens else None
    return replace(completion, positions=positions, output_ids=output, prompt=shown)


def token_ids(value: Any) -> tuple[int, ...] | None:
    whole = isinstance(value, list | tuple) and all(whole_number(token) is not None for token in value)
    return tuple(value) if whole else None


def whole_number(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def text_of(value: Any) -> str:
    """JSON can spell half a surrogate pair, which cannot be printed or stored."""
    return str.encode(value, errors="replace").decode()


def _token(entry: Any) -> Token:
    logprob = math.nan if entry.get("logprob") is None else float(entry["logprob"])
    return Token(
        text=text_of(entry["token"]),
        logprob=-math.inf if logprob <= _FILLER else logprob,
        id=whole_number(entry.get("id")),
        data=bytes(entry["bytes"]) if isinstance(entry.get("bytes"), list) else None,
    )
