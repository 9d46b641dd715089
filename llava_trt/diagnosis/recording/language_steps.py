"""The language stage and what follows it, each as a step whose input may come from either side."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from llava_trt.diagnosis.recording.choosing import fitting_penalty, replayed_scores, rules_for, score_gap
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.input_steps import IMAGE, carried_images, extras_of, own_prompt, text_positions
from llava_trt.diagnosis.recording.sides import stage_of, step
from llava_trt.diagnosis.recording.stage_calls import call
from llava_trt.diagnosis.recording.survey import answer_to, greedy, top_logprobs
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.engine.probe_inputs import PASSAGE
from llava_trt.language.reply import ReplyStream
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.language.stream import Prefill, Step, TokenStream
from llava_trt.requests.cases import Case, spread
from llava_trt.wording import encodable

PROMPT_POSITIONS = 8
# Characters that span several tokens, runs of spaces, and marks that a clean-up would move.
AWKWARD_TEXT = "The answer is B , isn't it ?  这是一只鹦鹉 🦜\nnaïve café"


def can(model: Model, capability: Capability) -> bool:
    return capability in model.pipeline.language.capabilities


def alone(model: Model, prompt: Record, embeds: Record, sampling: Sampling) -> LanguageRequest:
    """A request that no cache may answer, with raw logits if the side has them."""
    return LanguageRequest(
        replace(own_prompt(model, prompt), pixels=carried_images(embeds)),
        call(model, "hand_over", embeds["values"]),
        sampling,
        injected=can(model, Capability.INJECT_TEXT_ROWS),
        bypass_cache=True,
        raw_logits=can(model, Capability.RAW_LOGITS),
    )


def generate(model: Model, request: LanguageRequest) -> list[Step]:
    with stage_of(model):
        return list(model.pipeline.language.submit(request))


def prefill(model: Model, request: LanguageRequest) -> Prefill:
    with stage_of(model):
        stream = model.pipeline.language.submit(request)
        list(stream)
    return stream.prefill


def stepwise(model: Model, request: LanguageRequest) -> Generator[Step, None, None]:
    """Closing it cancels the request."""
    with stage_of(model):
        stream = model.pipeline.language.submit(request)
        try:
            yield from stream
        finally:
            stream.cancel()


def tokens_of(steps: Sequence[Step]) -> list[int]:
    return [int(taken.token_id) for taken in steps]


def logits_of(steps: Sequence[Step]) -> Array:
    return np.array([taken.raw_logits for taken in steps], np.float32)


@step("reply")
def reply(model: Model, prompt: Record, embeds: Record, sampling: Sampling) -> dict[str, Any]:
    result = decode_path_result(request := alone(model, prompt, embeds, sampling), generate(model, request))
    return result | ({"top": top_logprobs(result["logits"])} if "logits" in result else {})


@step("answer")
def answer(model: Model, case: Case, prompt: Record, embeds: Record, max_new_tokens: int) -> dict[str, Any]:
    """As a row of the survey, from given embeddings."""
    request = alone(model, prompt, embeds, greedy(model.pipeline.sampling, max_new_tokens))
    return answer_to(model, case, request).model_dump()


@step("plain_generate")
def plain_generate(model: Model, case: Case, max_new_tokens: int) -> dict[str, Any]:
    """transformers with none of our stages. Empty where it has no way to take this request."""
    from llava_trt.backends.hf.plain import plain_generate

    with stage_of(model):
        plain = plain_generate(model.pipeline, case.conversation(), max_new_tokens)
    if plain is None:
        return {}
    return {"prompt_tokens": len(plain.prompt_ids), "token_ids": plain.token_ids, "logits": plain.logits}


@step("resampled_reply")
def resampled_reply(model: Model, prompt: Record, embeds: Record, sampling: Sampling) -> dict[str, Any]:
    """A reply whose tokens are chosen here, from the raw logits. Where the side chose otherwise, it starts anew."""
    request, limits = alone(model, prompt, embeds, sampling), model.pipeline.language.limits
    rules, budget = rules_for(request, limits, limits.vocab_size), request.token_budget(limits.max_seq_len)
    chosen: list[int] = []
    while True:
        if model.facts.has_encoder:  # Its prompt cannot be extended, so the tokens so far are forced.
            rest, known = replace(request, forced_tokens=(*chosen, 0)), len(chosen)
        else:
            rest, known = (
                replace(_extended(model, request, chosen), sampling=Sampling(max_new_tokens=budget - len(chosen))),
                0,
            )
        with closing(stepwise(model, rest)) as stream:
            for taken in islice(stream, known, None):
                chosen.append(int(rules.apply(np.asarray(taken.raw_logits)).argmax()))
                if chosen[-1] in sampling.eos_token_ids or len(chosen) == budget:
                    return {"token_ids": chosen}
                rules.advance(chosen[-1])
                if chosen[-1] != taken.token_id or rest.forced_tokens:
                    break
            else:
                return {"token_ids": chosen}


@step("decode_path")
def decode_path(model: Model, prompt: Record, embeds: Record, token_ids: Sequence[int]) -> dict[str, Any]:
    """The logits before each token, through the cached decode path. A side that cannot be forced picks its own."""
    request = alone(model, prompt, embeds, Sampling(max_new_tokens=len(token_ids)))
    if can(model, Capability.FORCED_TOKENS):
        request = replace(request, forced_tokens=tuple(token_ids))
    return decode_path_result(request, generate(model, request))


def decode_path_result(request: LanguageRequest, steps: Sequence[Step]) -> dict[str, Any]:
    if not steps:
        raise Failed("ValueError: the language stage gave no token")
    last = len(request.embeds) - 1
    result = {"token_ids": tokens_of(steps), "positions": list(range(last, last + len(steps)))}
    return result | ({"logits": logits_of(steps)} if request.raw_logits else {})


@step("prefill_path")
def prefill_path(model: Model, prompt: Record, embeds: Record, token_ids: Sequence[int]) -> dict[str, Any]:
    """The logits before each token and at some of the prompt's positions, all from one prefill."""
    if not (model.facts.described or can(model, Capability.PROMPT_LOGITS)):  # It reads a prompt otherwise than a reply.
        return dict(decode_path(model, prompt, embeds, token_ids))
    request = _one_pass(model, prompt, embeds, token_ids)
    if not can(model, Capability.PROMPT_LOGITS):
        return decode_path_result(request, generate(model, replace(request, logit_positions=())))
    return {"positions": request.logit_positions, "logits": np.asarray(prefill(model, request).logits, np.float32)}


@step("decoder_taps")
def decoder_taps(model: Model, prompt: Record, embeds: Record, token_ids: Sequence[int]) -> dict[str, Any]:
    """[layers, positions, hidden], of the same prefill as `prefill_path`."""
    request = replace(_one_pass(model, prompt, embeds, token_ids), taps=True)
    return {"values": np.asarray(prefill(model, request).taps, np.float32)}


def _one_pass(model: Model, prompt: Record, embeds: Record, token_ids: Sequence[int]) -> LanguageRequest:
    request = alone(model, prompt, embeds, Sampling(max_new_tokens=1))
    last = len(request.embeds) - 1
    positions = {*spread(text_positions(prompt), PROMPT_POSITIONS), *range(last, last + len(token_ids))}
    # With a forced token, logits that overflowed come back as they are.
    forced = tuple(token_ids[-1:]) if can(model, Capability.FORCED_TOKENS) else ()
    extended = _extended(model, request, token_ids[:-1])
    return replace(extended, logit_positions=tuple(sorted(positions)), forced_tokens=forced)


def _extended(model: Model, request: LanguageRequest, token_ids: Sequence[int]) -> LanguageRequest:
    if not token_ids:
        return request
    prompt = replace(request.prompt, token_ids=(*request.prompt.token_ids, *token_ids))
    rows = call(model, "hand_over", call(model, "embed", token_ids))
    return replace(request, prompt=prompt, embeds=np.concatenate([request.embeds, rows]))


@step("filler")
def filler(model: Model, count: int) -> dict[str, Any]:
    """Common words in random order: with no pattern to follow, the logits depend on every position."""
    words = model.tokenizer.encode(PASSAGE, add_special_tokens=False).ids
    return {"token_ids": np.random.RandomState(0).choice(words, count).tolist()}


@step("stretch")
def stretch(model: Model, prompt: Record, embeds: Record, length: int) -> dict[str, Any]:
    """The prompt filled up to `length` or, if it is longer, filler after its first token. It is its own embeddings."""
    kept = len(prompt["token_ids"])
    if kept > length:
        kept = int(prompt["token_ids"][0] != IMAGE)
    added = filler(model, length - kept)["token_ids"]
    if model.facts.has_encoder:  # Each state depends on the whole prompt.
        rows = [call(model, "embed", prompt["token_ids"][:kept] + added)]
    else:
        rows = [embeds["values"][:kept], *([model.pipeline.embed(added)] if added else [])]
    spans = [span for span in prompt["spans"] if span[1] <= kept]
    fields = {"token_ids": prompt["token_ids"][:kept] + added, "spans": spans, "values": np.concatenate(rows)}
    return fields | (extras_of(prompt) if kept == len(prompt["token_ids"]) else {})


@step("sampler")
def sampler(model: Model, prompt: Record, embeds: Record, sampling: Sampling) -> dict[str, Any]:
    """How far the side's processed logits lie from a replay of its settings, and a penalty that would explain it."""
    shown = can(model, Capability.PROCESSED_LOGITS)
    request = replace(alone(model, prompt, embeds, sampling), processed_logits=shown)
    steps, limits = generate(model, request), model.pipeline.language.limits
    token_ids, raw = tokens_of(steps), logits_of(steps)
    processed = np.array([taken.processed_logits for taken in steps]) if shown else None
    return {
        "gap": None if processed is None else score_gap(replayed_scores(request, limits, token_ids, raw), processed),
        "penalty": fitting_penalty(request, limits, token_ids, raw, processed),
    }


@step("awkward_tokens")
def awkward_tokens(model: Model) -> dict[str, Any]:
    return {"token_ids": model.tokenizer.encode(AWKWARD_TEXT, add_special_tokens=False).ids}


@step("detokenize")
def detokenize(model: Model, tokens: Record | Sequence[int], stop: Sequence[str] = ()) -> dict[str, Any]:
    """The text that a client gets when these tokens are streamed one by one."""
    token_ids, stream = tokens["token_ids"] if isinstance(tokens, Record) else tokens, TokenStream()
    for count, token_id in enumerate(token_ids, 1):
        stream.put(Step(token_id, "length" if count == len(token_ids) else None))
    with stage_of(model):
        text = ReplyStream(stream, model.pipeline.detokenize(), stop, 0).result().text if token_ids else ""
    return {"text": encodable(text)}
