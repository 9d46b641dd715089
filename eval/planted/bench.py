"""The tools with which a fault is planted: a changed checkpoint, a replaced stage, a patched model or runner."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import transformers

import llava_trt
from eval.planted import quiz
from llava_trt.checkpoint.source import locate
from llava_trt.language.request import LanguageRequest
from llava_trt.language.scheduler import Scheduler
from llava_trt.language.stream import Step, TokenStream
from tests.support import tiny, tiny_others


@dataclass(frozen=True)
class Subject:
    """A candidate, and the checkpoint that it should agree with."""

    model: Any
    reference: Path
    keywords: dict[str, Any] = field(default_factory=dict)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()
        self.questions = {
            images: quiz.write_questions(folder / f"questions-{images}.tsv", images=images) for images in (True, False)
        }
        recipes = {**tiny.RECIPES, **tiny_others.RECIPES, "quiz": quiz.llava}
        self.checkpoint = cache(lambda name="quiz": recipes[name](folder / name))
        self._reference = cache(lambda source: llava_trt.load(source, backend="hf", dtype="float32", threads=1))

    def diagnose(self, subject: Subject, output: Path | None = None, **keywords: Any) -> dict[str, Any]:
        reference = self._reference(subject.reference)
        data = self.questions[reference.facts.reads_images]
        keywords = {"reference": reference, "max_new_tokens": 4, "search_seconds": 0, **subject.keywords, **keywords}
        return llava_trt.diagnose(subject.model, data, output, **{"explore": 0} | keywords)

    def engine(self, source: Path | None = None, **options: Any) -> Any:
        return llava_trt.load(source or self.checkpoint(), backend="onnx", threads=1, **options)

    def copy(self, source: Path | None = None) -> Path:
        return quiz.copy(source or self.checkpoint(), self.folder / f"copy-{next(self._numbers)}")

    def transformers(self, source: Path | None = None, **options: Any) -> Any:
        source = source or self.checkpoint()
        if locate(source).tower:
            # transformers would take its config for a default LLaVA's, and fill 7B random weights.
            raise ValueError(f"{source} is in LLaVA's original format, which transformers cannot load")
        images = self._reference(source).facts.reads_images
        auto_class = transformers.AutoModelForImageTextToText if images else transformers.AutoModelForCausalLM
        return auto_class.from_pretrained(source, **options)

    def misconverted(self, change: Callable[[Path], Any], name: str = "quiz") -> Subject:
        """An engine that is true to a checkpoint that is wrong, so it passes its self-check."""
        change(folder := self.copy(self.checkpoint(name)))
        return Subject(self.engine(folder), self.checkpoint(name))

    def replaced(self, name: str = "quiz", **stages: Callable[[Any], Any]) -> Subject:
        """Each keyword makes a wrong stage out of the right one."""
        engine = self.engine(self.checkpoint(name))
        wrong = {stage: spoil(getattr(engine.pipeline, stage)) for stage, spoil in stages.items()}
        return Subject(engine.replace(**wrong), self.checkpoint(name))

    def with_runner(self, spoil: Callable[[Any], None], **keywords: Any) -> Subject:
        """`spoil` patches the object that runs prefill and decode steps."""
        engine = self.engine()
        scheduler: Scheduler = engine.pipeline.language
        spoil(scheduler._runner)
        return Subject(engine, self.checkpoint(), keywords)


def before(owner: Any, method: str, change: Callable[..., tuple[Any, ...]]) -> None:
    """Pass a method's arguments through `change`."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments: original(*change(*arguments)))


class Intercepted:
    """A language stage whose requests, or whose steps, are changed on the way."""

    def __init__(
        self,
        language: Any,
        request: Callable[[LanguageRequest], LanguageRequest] = lambda request: request,
        step: Callable[[LanguageRequest, int, Step], Step] = lambda _request, _number, step: step,
    ) -> None:
        self._language, self._request, self._step = language, request, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._language, name)

    def submit(self, request: LanguageRequest) -> TokenStream:
        stream = self._language.submit(self._request(request))
        numbers, put = itertools.count(), stream.put
        stream.put = lambda step: put(self._step(request, next(numbers), step))
        return stream
