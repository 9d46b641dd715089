"""A responder that is a model on each worker of a Ray cluster."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from llava_trt.cluster.jobs import sharing_images, whole_questions
from llava_trt.cluster.workers import Workers
from llava_trt.engine.model import Model
from llava_trt.multiple_choice.answering import Query
from llava_trt.multiple_choice.local import LocalModel, describe_model, shrink_prefix_cache
from llava_trt.requests.questions import Index, Question, Response, has_images


class ClusterModel:
    def __init__(self, workers: Workers, questions: list[Question]) -> None:
        self._workers = workers
        self._question_of = {row.index: question.index for question in questions for row in question.rows}
        self.default_style, self.identity, self.about = workers.call(_introduce, has_images(questions))

    def respond(self, queries: Iterable[Query], max_new_tokens: int) -> Iterator[tuple[Index, Response]]:
        jobs = whole_questions(queries, lambda query: self._question_of[query.index], self._workers.rows_per_job)
        with closing(self._workers.map(_respond, map(_packed, jobs), max_new_tokens)) as finished:
            for _, responses in finished:
                yield from responses


def _packed(queries: list[Query]) -> list[Query]:
    conversations = sharing_images(query.conversation for query in queries)
    return [replace(query, conversation=shared) for query, shared in zip(queries, conversations, strict=True)]


def _introduce(model: Model, with_images: bool) -> tuple[str, dict[str, Any], dict[str, Any]]:
    local = LocalModel(model)
    return local.default_style, local.identity, describe_model(model, with_images)


def _respond(model: Model, queries: list[Query], max_new_tokens: int) -> list[tuple[Index, Response]]:
    shrink_prefix_cache(model)
    return list(LocalModel(model).respond(queries, max_new_tokens))
