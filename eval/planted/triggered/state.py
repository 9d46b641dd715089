"""Bugs that need an earlier request, or another one in flight."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from eval.planted.engine import Engine, Job, Prepared, Tensor
from eval.planted.sampling import Sampling
from eval.planted.triggered.client import QUESTION, Reply, ask, decoding, hang_up, user
from eval.planted.triggered.family import Family
from tests.support import tiny

FAMILY = Family("state")
_SHORT, _LONGER = user("describe a cat"), user(tiny.picture(), QUESTION)
_OVERLAPPING = {"gather_seconds": 0.01, "step_seconds": 0.005}


def _starts_with(rows: Tensor, start: Tensor) -> bool:
    return torch.equal(rows[: len(start)], start)


def _resumed(cached: Prepared, prepared: Prepared, start: int) -> Prepared:
    """All that is cached, and then the prompt from `start` on."""
    input_ids = torch.cat([cached.input_ids, prepared.input_ids[start:]])
    embeds = torch.cat([cached.inputs_embeds, prepared.inputs_embeds[start:]])
    return replace(prepared, input_ids=input_ids, inputs_embeds=embeds)


def _another_picture(url: str) -> list[Reply]:
    return [ask(url, user(tiny.picture(seed), QUESTION)) for seed in range(2)]


@FAMILY.bug(
    "a prefix cache blind to pictures",
    "sgl-project/sglang-omni/issues/258",
    "vision splice prefill batching",
    _another_picture,
)
def _blind_cache(engine: Engine) -> None:
    # Only whole prompts are entries. With partial hits, any two requests that open with a picture would trigger it.
    cached: list[Prepared] = []

    def recall(prepared: Prepared) -> Prepared:
        for entry in cached:
            if _starts_with(prepared.input_ids, entry.input_ids):
                return _resumed(entry, prepared, len(entry.input_ids))
        cached.append(prepared)
        return prepared

    engine.recall = recall


def _twice(url: str) -> list[Reply]:
    return [ask(url, _SHORT) for _ in range(2)]


@FAMILY.bug("a repeated prompt's last token runs twice", "lablup/mlxcel/issues/1760", "prefill batching", _twice)
def _whole_prompt_hit(engine: Engine) -> None:
    def key(prepared: Prepared) -> int:
        return hash(prepared.inputs_embeds.float().numpy().tobytes())

    cached: set[int] = set()
    engine.retire = lambda job: cached.add(key(job.prepared))
    engine.recall = lambda prepared: _resumed(prepared, prepared, -1) if key(prepared) in cached else prepared


def _turns_greedy_in_company(url: str) -> bool:
    greedy = ask(url, _SHORT, max_tokens=8)
    with decoding(url, _LONGER):
        return ask(url, _SHORT, max_tokens=8, temperature=2).tokens == greedy.tokens


@FAMILY.bug(
    "one sampler for a whole batch",
    "jjang-ai/vmlx/issues/234",
    "sampling batching",
    _turns_greedy_in_company,
    **_OVERLAPPING,
)
def _shared_sampler(engine: Engine) -> None:
    def sampling(job: Job) -> Sampling:
        unseeded = [other for other in engine.running if other.sampling.seed is None]
        return unseeded[0].sampling if job in unseeded else job.sampling

    engine.sampling = sampling


def _joining(url: str) -> Reply:
    with decoding(url, _LONGER):
        return ask(url, _SHORT)


@FAMILY.bug(
    "a joining request's positions count its padding",
    "Blaizzy/mlx-vlm/pull/1872",
    "decode batching",
    _joining,
    **_OVERLAPPING,
)
def _padding_counted(engine: Engine) -> None:
    padding = WeakKeyDictionary[Job, int]()

    def recall(prepared: Prepared) -> Prepared:
        lengths = [len(other.prepared.input_ids) + len(other.reply) - 1 for other in engine.running if other.reply]
        padding[engine.job] = max(0, max(lengths, default=0) - len(prepared.input_ids))
        return prepared

    def positions(is_image: Tensor, prompt_length: int) -> Tensor:
        index = torch.arange(len(is_image))
        return index + padding[engine.job] * (index >= prompt_length)

    engine.recall, engine.positions = recall, positions


def _after_hanging_up(url: str) -> Reply:
    hang_up(url, _SHORT)
    return ask(url, _SHORT)


@FAMILY.bug(
    "a cancelled prompt is cached one token short",
    "Blaizzy/mlx-vlm/pull/2206",
    "prefill batching",
    _after_hanging_up,
    prefill_seconds=0.1,
)
def _cancelled_entry(engine: Engine) -> None:
    cached: list[Prepared] = []

    def retire(job: Job) -> None:
        if job.finish_reason == "cancelled" and len(job.reply) == 1:
            cached.append(job.prepared)

    def recall(prepared: Prepared) -> Prepared:
        for entry in cached:
            if _starts_with(prepared.inputs_embeds, key := entry.inputs_embeds[:-1]):
                return _resumed(entry, prepared, len(key))
        return prepared

    engine.retire, engine.recall = retire, recall
