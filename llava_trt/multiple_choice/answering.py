"""Putting questions to a responder: a model in this process, or a server."""

from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from llava_trt.prompt.conversation import Conversation
from llava_trt.requests.benchmarks.prompts import to_conversation
from llava_trt.requests.questions import Index, Question, Response, Row, cache_friendly_order


@dataclass(frozen=True)
class Query:
    index: Index
    conversation: Conversation
    letters: Sequence[str] = ()
    """The letters whose log-probabilities are wanted."""


class Responder(Protocol):
    @property
    def default_style(self) -> str:
        """The prompt style of the model's family."""
        ...

    @property
    def identity(self) -> dict[str, Any]:
        """As JSON, everything about the responder that can change a reply."""
        ...

    def respond(self, queries: Iterable[Query], max_new_tokens: int) -> Iterator[tuple[Index, Response]]:
        """Greedy replies, in any order. Only a few queries are held at a time."""
        ...


def answer_questions(
    questions: Iterable[Question],
    responder: Responder,
    style: str,
    max_new_tokens: int,
    skip: Container[Index] = (),
) -> Generator[tuple[Row, Response], None, None]:
    """Ask every row whose index is not in `skip`, and yield each with its response as that comes."""
    rows = {row.index: row for row in cache_friendly_order(questions) if row.index not in skip}
    queries = (Query(index, to_conversation(row, style), tuple(row.options)) for index, row in rows.items())
    for index, response in responder.respond(queries, max_new_tokens):
        yield rows[index], response
