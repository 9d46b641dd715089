"""A responder that is a model in this process."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from llava_trt.backends.base import kv_bytes_per_token
from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.errors import EngineError, UserError
from llava_trt.language.reply import ReplyStream
from llava_trt.language.request import Capability
from llava_trt.language.scheduler import Scheduler
from llava_trt.multiple_choice.answering import Query
from llava_trt.multiple_choice.letters import is_word, letter_logprobs, letter_token_ids
from llava_trt.pipeline import Pipeline
from llava_trt.requests.questions import Index, Response
from llava_trt.vision.pixels import ImageFile, Pixels

_IMAGES_AHEAD = 3
_QUERIES_AHEAD = 16
_FLOAT32_BYTES = 4


class LocalModel:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._letter_ids = letter_token_ids(model.tokenizer)
        self._greedy = model.pipeline.sampling.override(temperature=0)

    @property
    def default_style(self) -> str:
        return self._model.facts.benchmark_prompt

    @property
    def identity(self) -> dict[str, Any]:
        model = self._model
        return {
            **model.settings.model_dump(),
            "tiling": model.options.tiling,
            "embeds_dtype": model.pipeline.embeds_dtype,
            "device": model.options.device,
            "engine": model.fingerprint,
            "sampling": self._greedy.model_dump(mode="json", exclude_defaults=True),
        }

    def respond(self, queries: Iterable[Query], max_new_tokens: int) -> Iterator[tuple[Index, Response]]:
        """Keeps a batch's worth of requests open, since a back end batches those that wait while one is read."""
        source = self._model.pipeline
        limits, sampling = source.language.limits, self._greedy.override(max_new_tokens=max_new_tokens)
        raw_logits = Capability.RAW_LOGITS in source.language.capabilities
        ahead = _ImagesAhead(source)
        # Rows that share an image are neighbours, so the cache need hold no more than one prompt can.
        cache_bytes = min(source.feature_cache_bytes, limits.max_seq_len * limits.hidden_size * _FLOAT32_BYTES)
        pipeline = replace(source, image=ahead.image, preprocess=ahead.pixels, feature_cache_bytes=cache_bytes)
        window: deque[tuple[Query, ReplyStream]] = deque()
        try:
            for query in ahead.over(queries):
                try:
                    window.append((query, pipeline.stream(query.conversation, sampling, raw_logits=raw_logits)))
                except UserError as error:
                    yield query.index, self._failed(error)
                if len(window) >= limits.max_batch_size:
                    yield self._read(*window.popleft())
            while window:
                yield self._read(*window.popleft())
        finally:
            ahead.close()
            for _, stream in window:
                stream.cancel()

    def _read(self, query: Query, stream: ReplyStream) -> tuple[Index, Response]:
        text, finish_reason = "", None
        logits: Array | None = None
        try:
            for piece in stream:
                if logits is None or (is_word(piece.text) and not is_word(text)):
                    logits = piece.step.raw_logits
                text, finish_reason = text + piece.text, piece.finish_reason
        except UserError as error:
            return query.index, self._failed(error)
        logprobs = None if logits is None else letter_logprobs(logits, self._letter_ids, query.letters)
        return query.index, Response(text, logprobs, stream.prompt_tokens, finish_reason)

    def _failed(self, error: UserError) -> Response:
        if failure := self._model.pipeline.language.failure:
            raise EngineError(failure) from error
        return Response(error=str(error))


def describe_model(model: Model, with_images: bool) -> dict[str, Any]:
    """What a run records about a model beside its identity. Refuses one that cannot read the questions."""
    if with_images and not model.facts.reads_images:
        raise UserError(f"{model.name} reads text only, and the questions have images. Use a vision model.")
    source = model.manifest.source.model_dump() if model.manifest else {"name": str(model.folder)}
    environment = model.manifest.environment if model.manifest else {}
    return {"model": model.name, "backend": model.backend, "source": source, "environment": environment}


def shrink_prefix_cache(model: Model) -> None:
    """Hold one longest prompt. A benchmark never returns to a prefix, so a larger cache would only fill memory."""
    language, description = model.pipeline.language, model.description
    if isinstance(language, Scheduler) and description and model.options.prefix_cache_mib is None:
        token_bytes = kv_bytes_per_token(description.decoder, "float32")
        language.cache.max_bytes = min(language.cache.max_bytes, language.limits.max_seq_len * token_bytes)


class _ImagesAhead:
    """Decodes and preprocesses the coming images on another thread, and stands in for those two stages."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._pool = ThreadPoolExecutor(1, "llava-trt-images")
        self._work: dict[ImageFile, Future[tuple[Image, Pixels]]] = {}
        self._pixels: Pixels

    def over(self, queries: Iterable[Query]) -> Iterator[Query]:
        waiting: deque[Query] = deque()
        for query in queries:
            for file in query.conversation.images:
                if file not in self._work:
                    self._work[file] = self._pool.submit(self._prepare, file)
            waiting.append(query)
            while len(waiting) > 1 and (len(waiting) > _QUERIES_AHEAD or len(self._work) > _IMAGES_AHEAD):
                yield waiting.popleft()
                self._work = {file: self._work[file] for later in waiting for file in later.conversation.images}
        yield from waiting

    def image(self, file: ImageFile) -> Image:
        image, self._pixels = self._work[file].result()
        return image

    def pixels(self, _: Image) -> Pixels:
        return self._pixels

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _prepare(self, file: ImageFile) -> tuple[Image, Pixels]:
        image = self._pipeline.image(file)
        return image, self._pipeline.preprocess(image)
