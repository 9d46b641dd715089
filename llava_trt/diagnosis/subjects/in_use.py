"""Requests with settings of their own, put to a model in this process as its server would put them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.language_steps import can
from llava_trt.diagnosis.recording.sides import stage_of
from llava_trt.diagnosis.recording.survey import greedy
from llava_trt.diagnosis.subjects.protocol import Query
from llava_trt.engine.model import Model
from llava_trt.language.reply import ReplyStream
from llava_trt.language.request import Capability, LanguageRequest


def replies_in_use(model: Model, queries: Sequence[Query]) -> Iterator[Any]:
    """All are started before the first is read, so that they share a batch. A failure is yielded for each."""
    try:
        with stage_of(model), ExitStack() as running:
            requests = [_request(model, query) for query in queries]
            streams = []
            for request in requests:
                streams.append(model.pipeline.submit(request))
                running.callback(streams[-1].cancel)
            replies: list[Any] = list(map(_read, queries, streams))
    except Failed as failure:
        replies = [failure] * len(queries)
    yield from replies


def _request(model: Model, query: Query) -> LanguageRequest:
    sampling = greedy(model.pipeline.sampling, query.max_new_tokens).override(**query.settings)
    prompt, embeds = model.pipeline.prepare(query.case.conversation())
    if injected := "inputs_embeds" in query.given:
        if query.given["inputs_embeds"].shape != embeds.shape:
            raise Failed("the embeddings do not fit the engine's own prompt")
        embeds = query.given["inputs_embeds"].astype(embeds.dtype)
    return LanguageRequest(prompt, embeds, sampling, injected, raw_logits=can(model, Capability.RAW_LOGITS))


def _read(query: Query, stream: ReplyStream) -> dict[str, Any] | None:
    if "cancelled" in query.variant:
        if "at once" not in query.variant:
            next(iter(stream), None)
        return None
    reply = stream.result()
    return {
        "text": reply.text,
        "output_ids": reply.token_ids,
        "logits": reply.raw_logits,
        "prompt_tokens": reply.prompt_tokens,
        "finish": reply.finish_reason,
    }
