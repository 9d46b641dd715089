"""The sides of a speed comparison. Each answers the same requests, and notes when every token came."""

import io
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from PIL import Image

import llava_trt
from eval.speed.mmbench import processed
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.prompt.conversation import Conversation, Prompt

Name = TypeVar("Name")
_seeds = itertools.count()


def new_picture() -> bytes:
    """A JPEG that no cache has seen."""
    coarse = np.random.default_rng(next(_seeds)).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(coarse).resize((512, 384), Image.Resampling.BICUBIC).save(buffer, "JPEG")
    return buffer.getvalue()


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    token_times: list[float]
    """Seconds from the request to each token."""


class Contestant(Protocol):
    def answer(self, questions: Sequence[str], image: bytes | None, new_tokens: int) -> list[Timing]:
        """Answer all the questions at once, greedily, with exactly `new_tokens` tokens each."""
        ...

    def first_logits(self, conversation: Conversation) -> np.ndarray: ...


def decode_rate(timings: Sequence[Timing]) -> float:
    """Tokens a second over all streams, while every one of them is decoding."""
    start = max(timing.token_times[0] for timing in timings)
    stop = min(timing.token_times[-1] for timing in timings)
    steps = min(sum(start < moment <= stop for moment in timing.token_times) for timing in timings)
    return len(timings) * steps / (stop - start)


def medians(rounds: int, measures: dict[Name, Callable[[], float]]) -> dict[Name, float]:
    """The measures take turns, so that a busy spell on the machine falls on all of them."""
    samples = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in measures}


class Ours:
    def __init__(self, model: str, **options: Any) -> None:
        self.model = llava_trt.load(model, tiling=False, **options)

    def answer(self, questions: Sequence[str], image: bytes | None, new_tokens: int) -> list[Timing]:
        started = time.perf_counter()
        pipeline = self.model.pipeline
        sampling = pipeline.sampling.override(temperature=0, max_new_tokens=new_tokens, eos_token_ids=())
        conversations = [self.model.conversation(question, [image] if image else [], None) for question in questions]
        streams = [pipeline.stream(conversation, sampling) for conversation in conversations]
        timings = [Timing(stream.prompt_tokens, []) for stream in streams]
        readers = [iter(stream) for stream in streams]
        while waiting := [index for index, timing in enumerate(timings) if len(timing.token_times) < new_tokens]:
            # A token that has already come is read first, so that its time is not put off by a wait for another.
            index = next((index for index in waiting if streams[index].tokens.ready), waiting[0])
            next(readers[index])
            timings[index].token_times.append(time.perf_counter() - started)
        return timings

    def continue_ids(self, token_ids: Sequence[int], new_tokens: int, cached: bool) -> list[int]:
        pipeline, prompt = self.model.pipeline, Prompt(tuple(token_ids))
        sampling = Sampling(max_new_tokens=new_tokens)
        request = LanguageRequest(prompt, pipeline.embed(token_ids), sampling, bypass_cache=not cached)
        return list(pipeline.submit(request).result().token_ids)

    def first_logits(self, conversation: Conversation) -> np.ndarray:
        """Past the caches, which would spare a timed run these images."""
        sampling = self.model.pipeline.sampling.override(max_new_tokens=1)
        return (
            self.model.pipeline.stream(conversation, sampling, raw_logits=True, bypass_cache=True)
            .result()
            .raw_logits[0]
        )


class Transformers:
    """The plain way: `processor` and `generate`, with transformers' default attention and processor."""

    def __init__(self, model: str, threads: int, device: str = "cpu", dtype: str = "float32") -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        self.processor.image_processor.do_image_splitting = False
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)
        self.dtype = dtype

    def answer(self, questions: Sequence[str], image: bytes | None, new_tokens: int) -> list[Timing]:
        [question] = questions
        clock = _Clock()
        content = [{"type": "image"}] * bool(image) + [{"type": "text", "text": question}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [Image.open(io.BytesIO(image)).convert("RGB")] if image else None
        inputs = self.processor(text=text, images=images, return_tensors="pt").to(self.model.device, self.model.dtype)
        self.model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens, eos_token_id=None, streamer=clock)
        return [Timing(inputs["input_ids"].shape[1], clock.times[1:])]  # The first call passes the prompt.

    def first_logits(self, conversation: Conversation) -> np.ndarray:
        inputs = processed(self.processor, [conversation]).to(self.model.device, self.model.dtype)
        output = self.model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        return output.logits[0][0].float().cpu().numpy()


class _Clock:
    """A transformers streamer."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._started = time.perf_counter()

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass
