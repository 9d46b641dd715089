"""The reference scores another side's reply in one pass, so each token is evidence, also after the two would part."""

from collections.abc import Sequence
from typing import Any

from llava_trt.diagnosis.recording.language_steps import alone, prefill_path
from llava_trt.diagnosis.recording.sides import step
from llava_trt.diagnosis.recording.spelling import spelling_of
from llava_trt.diagnosis.recording.survey import greedy, logit_numbers
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.engine.model import Model

MOST_READINGS = 3


@step("replay")
def replay(
    model: Model, prompt: Record, embeds: Record, token_ids: Sequence[int], budget: int, ends: Sequence[int] = ()
) -> dict[str, Any]:
    """The fields of an `Answer` with these tokens, and after them the likeliest of `ends`."""
    token_ids = [*token_ids, *ends[:1]]
    logits = prefill_path(model, prompt, embeds, token_ids)["logits"][-len(token_ids) :]
    token_ids[-1] = max(ends, key=logits[-1].__getitem__, default=token_ids[-1])
    request = alone(model, prompt, embeds, greedy(model.pipeline.sampling, budget))
    return {"token_ids": list(token_ids), **logit_numbers(request, model.pipeline.language.limits, token_ids, logits)}


@step("replay_text")
def replay_text(
    model: Model,
    prompt: Record,
    embeds: Record,
    text: str,
    pieces: Sequence[str],
    stopped: bool,
    budget: int,
    tie: float,
) -> dict[str, Any]:
    """For a reply whose ids are hidden. One text can be several sequences of tokens, and the wrong one looks faulty.

    Rounding can choose any token within `tie` of the best. The result ends where two such tokens fit the reply.
    """
    spelling, ends, start = spelling_of(model.tokenizer), model.pipeline.sampling.eos_token_ids, list[int]()
    for readings_left in reversed(range(MOST_READINGS)):
        tokens = spelling.tokens(text, pieces, start)
        # The odds before a token that cannot be read still follow known ones.
        padded = tokens + [0] * (len(tokens) < len(pieces))
        ended = stopped and not pieces and len(tokens) + 1 < budget and spelling.spells(text, tokens)
        if not (padded or (ended and ends)):
            return {}
        scored = dict(replay(model, prompt, embeds, padded, budget, ends if ended else ()))
        read = scored["token_ids"] if ended else tokens
        for at, (token, rivals) in enumerate(zip(read, scored["rivals"], strict=False)):
            close = [rival for rival, behind in rivals.items() if behind <= tie and rival not in ends]
            fitting = spelling.fitting(text, pieces, tokens[:at], close)
            if set(fitting) - {token}:
                break
        else:
            return scored
        start = [*tokens[:at], min(fitting, key=rivals.__getitem__)]
        if fitting[1:] or not readings_left:
            break
    return dict(replay(model, prompt, embeds, start, budget))
