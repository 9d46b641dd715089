"""A responder that is an OpenAI-compatible server."""

import logging
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import Completion, Position, Token
from llava_trt.client.replies import read_chat
from llava_trt.client.server import Server
from llava_trt.multiple_choice.answering import Query
from llava_trt.multiple_choice.letters import first_word
from llava_trt.prompt.conversation import Conversation
from llava_trt.requests.benchmarks.prompts import PROMPT_STYLES
from llava_trt.requests.questions import Index, Response

logger = logging.getLogger(__name__)

# Some servers give the vocabulary's own pieces, where these stand for a space, a line's end and a tab.
_SPACES = str.maketrans("\u2581\u0120\u010a\u0109", "  \n\t")


class RemoteModel:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._warned = False

    @property
    def identity(self) -> dict[str, Any]:
        return {"url": self._server.url, "served_model": self._server.card.get("id")}

    @property
    def default_style(self) -> str:
        """`llava-trt serve` names its model's style. A raw style, or none, gives LLaVA's words in a chat message."""
        name = str(self._server.card.get("benchmark_prompt"))
        return name if name in PROMPT_STYLES and not PROMPT_STYLES[name].frame else "llava-chat"

    def respond(self, queries: Iterable[Query], max_new_tokens: int) -> Iterator[tuple[Index, Response]]:
        done: queue.SimpleQueue[tuple[Index, Response] | Exception] = queue.SimpleQueue()

        def work(query: Query) -> None:
            try:
                done.put((query.index, self._ask(query.conversation, query.letters, max_new_tokens)))
            except Exception as error:
                done.put(error)

        def take() -> tuple[Index, Response]:
            if isinstance(result := done.get(), Exception):
                raise result
            return result

        running = 0
        for query in queries:
            if running == self._server.options.concurrency:
                running -= 1
                yield take()
            # A pool would make Ctrl-C wait for the requests in flight.
            threading.Thread(target=work, args=(query,), daemon=True).start()
            running += 1
        for _ in range(running):
            yield take()

    def _ask(self, conversation: Conversation, letters: Sequence[str], max_new_tokens: int) -> Response:
        """One greedy reply. A failed request is a response with an error."""
        try:
            completion = read_chat(self._server.complete(conversation, max_new_tokens))
        except RequestFailed as error:
            return Response(error=str(error))
        if completion.reasoning is None:
            return to_response(completion, letters)
        if not (completion.text.strip() or self._warned):
            self._warned = True
            logger.warning(
                "The server gave a reply that is all reasoning, which chooses no option. "
                "Raise --max-new-tokens, or check that the server's reasoning parser fits the model."
            )
        # The odds at the first word of the reasoning say nothing about the answer.
        return to_response(replace(completion, positions=()), letters)


def to_response(completion: Completion, letters: Sequence[str]) -> Response:
    logprobs = _letter_logprobs(completion.positions, letters)
    return Response(completion.text, logprobs, completion.prompt_tokens, completion.finish_reason)


def _letter_logprobs(positions: Sequence[Position], letters: Sequence[str]) -> dict[str, float] | None:
    top = positions[first_word([_plain(position.chosen) for position in positions])].top if positions else ()
    if not top:
        return None
    found: dict[str, list[float]] = {}
    for token in top:
        found.setdefault(_plain(token).lstrip(" "), []).append(token.logprob)
    return {letter: float(np.logaddexp.reduce(found[letter])) for letter in letters if letter in found}


def _plain(token: Token) -> str:
    return token.text.translate(_SPACES).replace("<0x0A>", "\n")
