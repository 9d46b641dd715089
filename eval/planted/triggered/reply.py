"""Bugs that need certain sampling settings, or a stream."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

from eval.planted.engine import Engine, Job, Tensor
from eval.planted.sampling import Sampling, cut, penalised, without_started_stop
from eval.planted.triggered.client import QUESTION, ask, streamed, user
from eval.planted.triggered.family import Family
from tests.support import tiny

FAMILY = Family("reply")
_ASKED = user(tiny.picture(), QUESTION)
_LONG = {"messages": _ASKED, "max_tokens": 48}

Stops = Callable[[str, str], Iterator[str]]


def _stopped_stream(url: str, stops_in: Stops) -> str:
    """`stops_in` proposes stop strings from two neighbouring tokens of a reply. One must be new to the text."""
    for seed in range(16):
        request = {**_LONG, "temperature": 2, "seed": seed}
        text, tokens, _ = ask(url, **request)
        for earlier, pair in zip(accumulate(tokens, initial=""), pairwise(tokens), strict=False):
            for stop in stops_in(*pair):
                if (both := "".join(pair)).isascii() and both in text and stop not in earlier + pair[0]:
                    return streamed(url, **request, stop=stop)
    raise RuntimeError("No reply holds such a stop string")


def _over_both(first: str, second: str) -> Iterator[str]:
    yield first + second


def _inside_second(_: str, second: str) -> Iterator[str]:
    return (second[start:] for start in range(1, len(second)))


@FAMILY.bug(
    "top-p before the temperature",
    "vllm-project/tpu-inference/pull/1385",
    "sampling",
    partial(ask, **_LONG, temperature=2, top_p=0.5, seed=1),
)
def _top_p_first(engine: Engine) -> None:
    right = engine.narrow

    def narrow(scores: Tensor, sampling: Sampling) -> Tensor:
        return cut(scores, sampling) / sampling.temperature if sampling.top_p < 1 else right(scores, sampling)

    engine.narrow = narrow


@FAMILY.bug(
    "the start of a stop string is streamed",
    "vllm-project/vllm/issues/3574",
    "detokenize",
    partial(_stopped_stream, stops_in=_over_both),
)
def _nothing_held_back(engine: Engine) -> None:
    engine.outgoing = lambda job: job.text


@FAMILY.bug(
    "a stream loses the text in the stop string's token",
    "ggml-org/llama.cpp/pull/9867",
    "detokenize",
    partial(_stopped_stream, stops_in=_inside_second),
)
def _last_piece_lost(engine: Engine) -> None:
    def outgoing(job: Job) -> str:
        may_stop = not job.finish_reason and without_started_stop(job.text, job.stops) != job.text
        return "" if job.streamed and (may_stop or job.stopped_by_string) else job.text

    engine.outgoing = outgoing


@FAMILY.bug(
    "a stream decodes tokens one by one",
    "waybarrios/vllm-mlx/pull/109",
    "detokenize",
    partial(streamed, messages=_ASKED),
    "accented",
)
def _streamed_one_by_one(engine: Engine) -> None:
    decode = engine.text
    engine.text = lambda reply: "".join(decode([token]) for token in reply) if engine.job.streamed else decode(reply)


@FAMILY.bug(
    "presence and frequency penalties count the prompt",
    "osaurus-ai/vmlx-swift/issues/295",
    "sampling",
    partial(ask, messages=user(tiny.WORDS), max_tokens=48, presence_penalty=2, frequency_penalty=1),
)
def _prompt_counted(engine: Engine) -> None:
    engine.penalise = lambda logits, prompt, reply, sampling: penalised(
        logits, prompt + reply, prompt + reply, sampling
    )


def _samples_repeat(url: str) -> bool:
    return len({ask(url, _ASKED, temperature=2, max_tokens=8).text for _ in range(3)}) == 1


@FAMILY.bug("no seed means seed 0", "Blaizzy/mlx-vlm/issues/1818", "sampling", _samples_repeat)
def _seed_zero(engine: Engine) -> None:
    engine.seed = lambda job: job.sampling.seed or 0
