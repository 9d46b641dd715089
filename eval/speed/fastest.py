"""Finds each side's fastest setting on this machine by trial, and how far that setting is from transformers."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from importlib.util import find_spec

import numpy as np

from eval.engines import llama_build
from eval.engines.llama_server import SLOT_TOKENS, LlamaServer, llama_server
from eval.speed.contestants import Contestant, Ours, Transformers, new_picture
from eval.speed.mmbench import run_transformers
from llava_trt.backends.onnx.bfloat16_tower import has_bfloat16
from llava_trt.cli.output import note
from llava_trt.cores import usable_cores
from llava_trt.numerics.metrics import kl_divergence
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.benchmarks.prompts import to_conversation

QUESTION = "Describe this picture in detail."
MAX_KL = 1e-3
SETTINGS = {
    "float32": {},
    "int16": {"weights": "int16", "vision_weights": "int16"},
    "int16 with an int8 tower": {"weights": "int16", "vision_weights": "int8"},
    "int16 with a bfloat16 tower": {"weights": "int16", "vision_dtype": "bfloat16"},
}


def first_token_rate(side: Contestant) -> float:
    return 1 / side.answer([QUESTION], new_picture(), 1)[0].token_times[0]


def _warm_rate(side: Contestant) -> float:
    return max(first_token_rate(side) for _ in range(2))


class Fastest:
    """Each side is chosen when it is first wanted, and the trial is added to `facts`."""

    def __init__(self, arguments: argparse.Namespace, stack: ExitStack, facts: list[str]) -> None:
        self.arguments, self.stack, self.facts = arguments, stack, facts
        self.engine = cache(partial(Ours, arguments.model, backend="onnx", max_seq_len=SLOT_TOKENS))
        self._transformers = cache(lambda dtype: Transformers(arguments.model, usable_cores(), dtype=dtype))
        self.style = self.engine().model.description.chat.benchmark_prompt
        questions = load_questions(arguments.data, arguments.kl_prompts)
        prompts = [to_conversation(question.rows[0], self.style) for question in questions]
        self._logits = cache(lambda side: np.stack([side.first_logits(prompt) for prompt in prompts]))

    def kl(self, side: Contestant) -> float:
        """The first token's mean KL from float32 transformers."""
        return float(kl_divergence(self._logits(self._transformers("float32")), self._logits(side)).mean())

    def _best(self, what: str, settings: Iterable[str], rate: Callable[[str], float]) -> str:
        rates = {setting: rate(setting) for setting in settings}
        ranked = sorted(rates, key=rates.__getitem__, reverse=True)
        self.facts.append(f"{what}, fastest first: {', '.join(f'{name} {1 / rates[name]:.2f} s' for name in ranked)}.")
        note(self.facts[-1])
        return ranked[0]

    @cached_property
    def ours(self) -> Ours:
        narrow = find_spec("openvino") and has_bfloat16()
        sides = {name: self.engine(**options) for name, options in SETTINGS.items() if narrow or "bfloat16" not in name}
        close = [name for name, side in sides.items() if self.kl(side) < MAX_KL]
        return sides[self._best(f"Our engines within a KL of {MAX_KL}", close, lambda name: _warm_rate(sides[name]))]

    @cached_property
    def transformers(self) -> Transformers:
        dtypes = ("float32", "bfloat16")
        return self._transformers(
            self._best("transformers' dtypes", dtypes, lambda dtype: _warm_rate(self._transformers(dtype)))
        )

    @cached_property
    def transformers_batch(self) -> int:
        trial = argparse.Namespace(**vars(self.arguments) | {"limit": 2})

        def rate(batch: str) -> float:
            return 1 / run_transformers(trial, self.style, self.transformers.dtype, int(batch))["answering"]

        return int(self._best("transformers' batch sizes on two questions", ("1", "8"), rate))

    def _serve(self, stack: ExitStack, weights: str, projector: str, attention: str = "on") -> LlamaServer:
        model, mmproj = (llama_build.convert(kind, self.arguments.model) for kind in (weights, projector))
        flags = ("--chat-template-file", str(llama_build.EXACT_TEMPLATE), "--flash-attn", attention)
        url = stack.enter_context(llama_server(llama_build.EXACT, model, mmproj, flags))
        return LlamaServer(url, self.engine().model.description.decoder.vocab_size)

    @property
    def has_llama(self) -> bool:
        return llama_build.EXACT.exists()

    @cached_property
    def llama(self) -> LlamaServer:
        @cache
        def rate(projector: str, attention: str) -> float:
            with ExitStack() as stack:
                return _warm_rate(self._serve(stack, "f16", projector, attention))

        projector = self._best("llama.cpp's projectors", llama_build.PROJECTORS, lambda kind: rate(kind, "on"))
        attention = self._best("llama.cpp's flash attention", ("on", "off"), partial(rate, projector))
        return self._serve(self.stack, "f16", projector, attention)

    @cached_property
    def llama_q8(self) -> LlamaServer:
        def rate(attention: str) -> float:
            with ExitStack() as stack:
                side = self._serve(stack, "q8_0", "mmproj", attention)
                return max(1 / side.answer([QUESTION], None, 64)[0].token_times[-1] for _ in range(3))

        attention = self._best("llama.cpp's flash attention, for 64 tokens", ("on", "off"), rate)
        return self._serve(self.stack, "q8_0", "mmproj", attention)
