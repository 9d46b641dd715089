"""The pass over every row, for a server: what an OpenAI-compatible reply shows of an answer."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llava_trt.client.chat import RequestFailed
from llava_trt.client.replies import read_chat
from llava_trt.client.server import Server
from llava_trt.diagnosis.cases import Case
from llava_trt.diagnosis.survey import TOP, Answer
from llava_trt.multiple_choice.remote import to_response

# OpenAI's stand-in for a token outside the likeliest.
_IMPOSSIBLE = -9999


def ask(server: Server, case: Case, max_new_tokens: int) -> Answer:
    try:
        completion = server.complete(case.conversation(), max_new_tokens)
        response = to_response(read_chat(completion), list(case.row.options))
    except RequestFailed as error:
        return Answer(error=str(error))
    return Answer(
        text=response.text, prompt_tokens=response.prompt_tokens, letters=response.logprobs, **_top(completion)
    )


def ask_together(
    server: Server, cases: Sequence[Case], max_new_tokens: int, advance: Callable[[int], None]
) -> dict[Case, Answer]:
    pool, answers = ThreadPoolExecutor(server.options.concurrency), {}
    try:
        for case, answer in zip(cases, pool.map(lambda case: ask(server, case, max_new_tokens), cases), strict=True):
            answers[case] = answer
            advance(1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return answers


def _top(completion: Any) -> dict[str, Any]:
    """Nothing, unless every token comes with at least two rivals."""
    try:
        tokens = completion["choices"][0]["logprobs"]["content"]
        values = [[float(rival["logprob"]) for rival in token["top_logprobs"]] for token in tokens]
        top = [
            sorted((value for value in step if _IMPOSSIBLE < value < math.inf), reverse=True)[:TOP] for step in values
        ]
        shortfall = max(step[0] - float(token["logprob"]) for step, token in zip(top, tokens, strict=True))
    except (LookupError, TypeError, ValueError, OverflowError):
        return {}
    return {"top": top, "shortfall": shortfall} if min(map(len, top)) > 1 else {}
