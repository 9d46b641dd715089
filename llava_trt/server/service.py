"""One model answering requests: what the routes call."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response

from llava_trt.client.addresses import HostRules
from llava_trt.client.remote_images import fetch_image
from llava_trt.engine.model import Model
from llava_trt.language.request import Capability
from llava_trt.language.stream import Step
from llava_trt.options import MIB
from llava_trt.server.answers import ChatAnswer, CompletionAnswer
from llava_trt.server.errors import ApiError
from llava_trt.server.generation import Generation
from llava_trt.server.limits import check_sizes
from llava_trt.server.metrics import Metrics
from llava_trt.server.options import ServeOptions
from llava_trt.server.prompts import PromptBuilder, image_name
from llava_trt.server.schema import ChatRequest, CompletionRequest, ImageUrl
from llava_trt.server.slots import Slots, Ticket
from llava_trt.server.vocabulary import Logprob, Vocabulary

# One image can be decoded while another is in the vision tower. This also bounds the memory that decoding takes.
PREPARING_THREADS = 2

Result = TypeVar("Result")


class Service:
    def __init__(self, model: Model, options: ServeOptions) -> None:
        self.name = options.served_model_name or model.name
        self.slots = Slots(model.pipeline.language.limits.max_batch_size + options.max_queue)
        self.metrics = Metrics(self.slots)
        self._model = dataclasses.replace(model, pipeline=self.metrics.instrument(model.pipeline))
        self._options = options
        self._hosts = HostRules.parse(options.allow_image_host)
        self._vocabulary = Vocabulary(model)
        self._builder = PromptBuilder(self._model, self._vocabulary, self.metrics)
        self._created = int(time.time())
        # Apart, so that a text prompt does not queue behind other requests' images.
        self._image_threads = ThreadPoolExecutor(PREPARING_THREADS, "llava-trt-images")
        self._text_threads = ThreadPoolExecutor(PREPARING_THREADS, "llava-trt-text")
        self._readers = ThreadPoolExecutor(self.slots.capacity, "llava-trt-reply")

    def close(self) -> None:
        """Wait for the threads, so that the model can be closed afterwards."""
        for threads in (self._image_threads, self._text_threads, self._readers):
            threads.shutdown(cancel_futures=True)

    def check_ready(self) -> None:
        if failure := self._model.pipeline.language.failure:
            raise ApiError(503, f"The engine is not running: {failure}", code="engine_unavailable")

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise ApiError(404, f"That model is not served here. Ask for {self.name!r}.", "model", "model_not_found")

    def model_card(self) -> dict[str, Any]:
        model = self._model
        check = model.manifest and model.manifest.self_check
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "llava-trt",
            "max_model_len": model.pipeline.language.limits.max_seq_len,
            "max_image_bytes": min(model.options.max_image_bytes, self._options.max_body_mib * MIB * 3 // 4),  # Base64.
            "max_image_pixels": model.options.max_image_pixels,
            "backend": model.backend,
            **model.settings.model_dump(include={"dtype", "vision_dtype", "weights", "vision_weights"}),
            "image_token_id": model.facts.placeholder_id,
            "benchmark_prompt": model.facts.benchmark_prompt,
            "self_check": check and {"status": check.status, "summary": check.summary},
        }

    async def answer(self, body: ChatRequest | CompletionRequest, ticket: Ticket) -> Response:
        self.check_name(body.model)
        self._check_features(body)
        images = body.images
        self._check_images(images)
        ticket.hold(body.reply_count)
        check_sizes(body, self._model.pipeline.language.limits)

        fetched = await self._fetch(images)
        threads = self._image_threads if images else self._text_threads
        requests = await _in_thread(threads, partial(self._builder.requests, body, fetched))

        def logprob(step: Step) -> Logprob:
            return self._vocabulary.logprob(step, body.top_count or 0)

        # A choice, too, must come back with the space that it was spelled with.
        submit = partial(self._model.submit, mid_text=body.continues_text or bool(body.format_fields))
        wanted = None if body.top_count is None else logprob
        scoring = partial(self._vocabulary.prompt_logprobs, top_count=body.prompt_logprobs or 0)
        scored = None if body.prompt_logprobs is None else scoring
        generation = Generation(submit, self.metrics, ticket.arrived, body.stream, wanted, scored)
        ticket.on_release = generation.cancel
        prompts = [request.prompt.token_ids for request in requests[:: body.n]]
        answer = (ChatAnswer if isinstance(body, ChatRequest) else CompletionAnswer)(body, self.name, prompts)
        return await answer.response(generation.run(requests, self._readers))

    def _check_features(self, body: ChatRequest | CompletionRequest) -> None:
        if body.prompt_embeds is not None and not self._options.allow_prompt_embeds:
            raise ApiError(400, "prompt_embeds is off. Start the server with --allow-prompt-embeds.", "prompt_embeds")
        wanted = {
            Capability.RAW_LOGITS: body.top_count is not None and "logprobs",
            Capability.PROMPT_LOGITS: body.prompt_logprobs is not None and "prompt_logprobs",
            Capability.CONSTRAINT: body.format_fields and body.format_fields[0],
            Capability.INJECT_TEXT_ROWS: body.prompt_embeds is not None and "prompt_embeds",
        }
        for capability, param in wanted.items():
            if param and capability not in self._model.pipeline.language.capabilities:
                message = f"{param} needs {capability}, which this {self._model.backend} engine lacks. Leave it out."
                raise ApiError(400, message, param, "unsupported_parameter")

    def _check_images(self, images: list[ImageUrl]) -> None:
        if len(images) > self._options.max_images:
            message = f"The request has {len(images)} images, and the limit is {self._options.max_images}."
            raise ApiError(400, f"{message} Send fewer, or raise --max-images.", "messages", "too_many_images")
        tiled = self._model.facts.cuts_tiles and self._model.options.tiling
        if tiled and any(image.detail == "low" for image in images):
            message = "detail 'low' is not supported per request. Leave it out, or start the server with --no-tiling."
            raise ApiError(400, message, "messages", "unsupported_parameter")

    async def _fetch(self, images: list[ImageUrl]) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for number, image in enumerate(images, 1):
            if image.url[:5].lower() != "data:" and image.url not in files:
                left = self._options.max_body_mib * MIB - sum(map(len, files.values()))
                limit = min(left, self._model.options.max_image_bytes)
                name, seconds = image_name(number), self._options.image_timeout
                files[image.url] = await fetch_image(image.url, name, self._hosts, limit, seconds)
        return files


async def _in_thread(threads: Executor, work: Callable[[], Result]) -> Result:
    """A cancelled job stays in its executor's queue until its turn, and must not keep a request's images till then."""
    pending = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: pending.pop()())
    finally:
        pending.clear()
