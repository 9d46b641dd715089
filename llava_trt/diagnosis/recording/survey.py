"""The pass over every row: what a side answers when it runs as `eval` runs it, batched and with its caches on."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from llava_trt.diagnosis.recording.choosing import ends_as_set, replayed_scores
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.input_steps import pixels_of, portable_ids
from llava_trt.diagnosis.recording.sides import stage_of
from llava_trt.diagnosis.recording.sketch import sketch
from llava_trt.diagnosis.recording.stage_calls import call
from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.engine.plan import fingerprint
from llava_trt.errors import UserError
from llava_trt.language.reply import ReplyStream
from llava_trt.language.request import Capability, LanguageLimits, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.multiple_choice.letters import first_word, letter_logprobs, letter_token_ids
from llava_trt.numerics.metrics import log_softmax
from llava_trt.options import Frozen
from llava_trt.requests.cases import Case
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import encodable

TOP = 8


class Answer(Frozen):
    """A side's reply to one row, with enough of its numbers to compare it. A server fills in what it shows."""

    text: str = ""
    error: str | None = None
    prompt_tokens: int | None = None
    token_ids: tuple[int, ...] = ()
    text_lengths: tuple[int, ...] = ()
    """How much text had come after each token."""
    letters: dict[str, float] | None = None
    """The option letters' log-probabilities at the first word."""
    top: tuple[tuple[float, ...], ...] = ()
    """For each token, the highest raw log-probabilities, in descending order."""
    rivals: tuple[dict[int, float], ...] = ()
    """For each token, how far each of the likeliest lies behind the best, after penalties and masks."""
    spelt: tuple[tuple[str, dict[str, float]], ...] = Field((), exclude=True)
    """A server's, for each token: its text, and the likeliest tokens' log-probabilities by their text."""
    pieces: tuple[str, ...] = Field((), exclude=True)
    """A server's: each token's bytes, in hexadecimal."""
    stopped: bool = Field(False, exclude=True)
    """A server's: it says that the reply ended by itself."""
    shortfall: float = 0.0
    """The furthest that an emitted token lay behind the one that the side's own settings choose."""
    ends_as_set: bool = True
    inputs: str = ""
    """A digest of the prompt's ids and the tile layouts."""
    pixels: tuple[float, ...] = ()
    """A sketch of the pixel values."""

    @property
    def crashed(self) -> bool:
        """With the same options, a refused row is refused everywhere. Other failures may be this machine's."""
        return self.error is not None and not self.error.startswith(UserError.__name__)


def greedy(sampling: Sampling, max_new_tokens: int) -> Sampling:
    """The settings in effect for a diagnosis, without those that cannot change a greedy choice."""
    idle = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": None, "max_length": None}
    ends = tuple(sorted(set(sampling.eos_token_ids)))
    return sampling.model_copy(update={**idle, "max_new_tokens": max_new_tokens, "eos_token_ids": ends})


def survey(model: Model, cases: Iterable[Case], max_new_tokens: int) -> Iterator[Answer]:
    """An answer for each case, in order. Only the model and the cases go in, so whole questions can run anywhere."""
    surveyor = _Surveyor(model, max_new_tokens)
    window: deque[_Started | Answer] = deque()
    try:
        for case in cases:
            window.append(surveyor.start(case))
            if len(window) >= model.pipeline.language.limits.max_batch_size:
                yield surveyor.finish(window.popleft())
        while window:
            yield surveyor.finish(window.popleft())
    finally:
        for started in window:
            if not isinstance(started, Answer):
                started.stream.cancel()


def answer_to(model: Model, case: Case, request: LanguageRequest) -> Answer:
    surveyor = _Surveyor(model, 1)
    return surveyor.finish(surveyor.submit(case, request, {}))


class _Started(NamedTuple):
    case: Case
    request: LanguageRequest
    stream: ReplyStream
    inputs: dict[str, Any]
    """The fields of `Answer` that are known before the reply."""


class _Surveyor:
    def __init__(self, model: Model, max_new_tokens: int) -> None:
        self._model, self._pipeline = model, model.pipeline
        self._sampling = greedy(model.pipeline.sampling, max_new_tokens)
        self._letter_ids = letter_token_ids(model.tokenizer)
        self._has_logits = Capability.RAW_LOGITS in model.pipeline.language.capabilities
        self._seen = lru_cache(8)(self._see)

    def start(self, case: Case) -> _Started | Answer:
        conversation = case.conversation()
        try:
            with stage_of(self._model):
                prompt, embeds = self._pipeline.prepare(conversation)
            inputs: dict[str, Any] = {}
            if not self._pipeline.hidden:
                images = [self._seen(file, len(conversation.images) > 1) for file in conversation.images]
                inputs["inputs"] = fingerprint(portable_ids(prompt), [layout for layout, _ in images])
                inputs["pixels"] = [value for _, values in images for value in values]
            return self.submit(
                case, LanguageRequest(prompt, embeds, self._sampling, raw_logits=self._has_logits), inputs
            )
        except Failed as failure:
            return Answer(error=str(failure))

    def submit(self, case: Case, request: LanguageRequest, inputs: dict[str, Any]) -> _Started:
        with stage_of(self._model):
            return _Started(case, request, self._pipeline.submit(request), inputs)

    def finish(self, started: _Started | Answer) -> Answer:
        if isinstance(started, Answer):
            return started
        case, request, stream, inputs = started
        try:
            with stage_of(self._model):
                pieces = list(stream)
                reply, texts = stream.join(pieces), [piece.text for piece in pieces]
            if not pieces:
                raise Failed("ValueError: the language stage gave no token")
        except Failed as failure:
            return Answer(error=str(failure), prompt_tokens=stream.prompt_tokens, **inputs)
        limits, numbers = self._pipeline.language.limits, {}
        if (logits := reply.raw_logits) is not None:
            numbers = logit_numbers(request, limits, reply.token_ids, logits)
            numbers["letters"] = letter_logprobs(logits[first_word(texts)], self._letter_ids, case.row.options)
        return Answer(
            text=encodable(reply.text),
            prompt_tokens=reply.prompt_tokens,
            token_ids=tuple(reply.token_ids),
            text_lengths=tuple(accumulate(map(len, texts))),
            ends_as_set=ends_as_set(request, limits, reply.token_ids, reply.finish_reason == "stop"),
            **numbers,
            **inputs,
        )

    def _see(self, file: ImageFile, grouped: bool) -> tuple[tuple[int | str, ...], list[float]]:
        pixels = pixels_of(self._model, call(self._model, "image", file), grouped)
        return pixels.layout.portable(), sketch(pixels.values)


def logit_numbers(
    request: LanguageRequest, limits: LanguageLimits, token_ids: Sequence[int], logits: Array
) -> dict[str, Any]:
    """The fields of `Answer` that follow from a reply's raw logits."""
    scores = replayed_scores(request, limits, token_ids, logits)
    behind = scores.max(axis=-1, keepdims=True) - scores
    return {
        "top": top_logprobs(logits),
        "rivals": [{int(token): float(row[token]) for token in np.argpartition(row, TOP)[:TOP]} for row in behind],
        "shortfall": float(behind[range(len(token_ids)), list(token_ids)].max()),
    }


def top_logprobs(logits: Array) -> list[list[float]]:
    highest = np.partition(log_softmax(logits), -TOP, axis=-1)[:, -TOP:]
    return np.sort(highest, axis=-1)[:, ::-1].tolist()
