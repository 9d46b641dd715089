"""Steps that hold one side against itself: with and without extra outputs, neighbours in a batch, or a cache."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from llava_trt.diagnosis.recording.language_steps import alone, can, generate, logits_of, tokens_of
from llava_trt.diagnosis.recording.sides import stage_of, step
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.engine.model import Model
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.language.stream import Step
from llava_trt.numerics.metrics import comparable_steps, logit_error
from llava_trt.prompt.placeholders import image_spans

STEPS = 4
PART = 24
DISTINCT_REQUESTS = 8
_SHORT = Sampling(max_new_tokens=STEPS)


@step("instrumented")
def instrumented(model: Model, prompt: Record, embeds: Record) -> dict[str, Any]:
    """Each extra output that changes the tokens: at which step, by what margin, and whether the logits moved too."""
    observed = _brief(model, alone(model, prompt, embeds, _SHORT))
    plain = tokens_of(generate(model, replace(observed, raw_logits=False)))
    last = (len(observed.embeds) - 1,)
    variants = {
        Capability.RAW_LOGITS: observed,
        Capability.PROMPT_LOGITS: replace(observed, logit_positions=last),
        Capability.TAPS: replace(observed, logit_positions=last, taps=True),
    }
    results = {wanted: generate(model, request) for wanted, request in variants.items() if can(model, wanted)}
    changes = []
    for wanted, steps in results.items():
        tokens, at = tokens_of(steps), comparable_steps(plain, tokens_of(steps)) - 1
        if tokens[at] != plain[at]:
            logits = logits_of(steps)[at]
            changes.append(
                {
                    "output": wanted,
                    "step": at,
                    "margin": abs(float(logits[plain[at]] - logits[tokens[at]])),
                    "logits_moved": bool(logits[tokens[at]] > logits[plain[at]]),
                }
            )
    return {"outputs": list(results), "changes": changes}


@step("batched")
def batched(model: Model, prompts: Sequence[Record], embeds: Sequence[Record], sizes: Sequence[int]) -> dict[str, Any]:
    """For each size, the largest error of a request in a batch of mixed lengths against the same request alone."""
    pairs = enumerate(zip(prompts, embeds, strict=True))
    requests = [_brief(model, alone(model, *pair, _SHORT), 3 * at) for at, pair in pairs]
    count = min(max(sizes), DISTINCT_REQUESTS)
    requests = [_shortened(requests[slot % len(requests)], slot // len(requests)) for slot in range(count)]
    single = [generate(model, request) for request in requests]
    errors = []
    for size in sizes:
        with stage_of(model), ExitStack() as running:
            streams = []
            for slot in range(size):
                streams.append(model.pipeline.language.submit(requests[slot % count]))
                running.callback(streams[-1].cancel)
            together = list(map(list, streams))
        errors.append(max(_error(single[slot % count], steps) for slot, steps in enumerate(together)))
    return {"errors": errors}


@step("cached")
def cached(model: Model, prompt: Record, embeds: Record, whole: bool) -> dict[str, Any]:
    """Errors against a bypassed cache, for a prompt, the same again, a shorter one, and one with another image."""
    request = replace(alone(model, prompt, embeds, _SHORT), injected=False)
    request = request if whole else _brief(model, request)
    requests = {"a first request": request, "a repeated request": request}
    if model.facts.described:  # Another model's masks may fit only the whole prompt.
        requests["a shorter prompt"] = _shortened(request, 2)
    if spans := request.prompt.image_spans:
        rows = request.embeds.copy()
        for start, stop in spans:
            rows[start:stop] = np.roll(rows[start:stop], 1, axis=-1)
        requests["the same words with another image"] = replace(request, embeds=rows)
    distinct = {id(request): request for request in requests.values()}
    expected = {key: generate(model, request) for key, request in distinct.items()}
    return {
        "errors": {
            name: _error(expected[id(request)], generate(model, replace(request, bypass_cache=False)))
            for name, request in requests.items()
        }
    }


def _brief(model: Model, request: LanguageRequest, longer: int = 0) -> LanguageRequest:
    """A long prompt's two ends and the start of its first image. An engine must agree with itself on any input."""
    length, spans = len(request.embeds), request.prompt.image_spans
    if length <= 4 * PART + longer or not model.facts.described:  # Another model's masks may fit only the whole prompt.
        return request
    of_image = range(spans[0].start, min(spans[0].start + PART, spans[0].stop)) if spans else ()
    kept = sorted({*range(PART), *of_image, *range(length - PART - longer, length)})
    marks = [int(any(start <= at < stop for start, stop in spans)) for at in kept]
    token_ids = tuple(request.prompt.token_ids[at] for at in kept)
    prompt = replace(request.prompt, token_ids=token_ids, image_spans=image_spans(marks, 1))
    return replace(request, prompt=prompt, embeds=request.embeds[kept])


def _shortened(request: LanguageRequest, tokens: int) -> LanguageRequest:
    spans = request.prompt.image_spans
    length = max(len(request.embeds) - tokens, spans[-1].stop if spans else 1)
    prompt = replace(request.prompt, token_ids=request.prompt.token_ids[:length])
    return replace(request, prompt=prompt, embeds=request.embeds[:length])


def _error(expected: Sequence[Step], steps: Sequence[Step]) -> float:
    count = comparable_steps(tokens_of(expected), tokens_of(steps))
    return logit_error(logits_of(expected[:count]), logits_of(steps[:count])).relative
