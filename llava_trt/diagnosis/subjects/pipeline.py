"""A model in this process: one of our engines, a transformers model, or either with the caller's own stages."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

from llava_trt.checkpoint.source import locate
from llava_trt.diagnosis.recording import input_steps, language_steps
from llava_trt.diagnosis.recording.profile import Profile, profile
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sides import Holder, Side, torch_model
from llava_trt.diagnosis.recording.stage_calls import check_signatures
from llava_trt.diagnosis.recording.survey import Answer, greedy, survey
from llava_trt.diagnosis.recording.traces import Record, Store
from llava_trt.diagnosis.stages import INPUT_POINTS
from llava_trt.diagnosis.subjects.advice import advice_for
from llava_trt.diagnosis.subjects.in_use import replies_in_use
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.engine.load import load
from llava_trt.engine.manifest import Source
from llava_trt.engine.model import Model, is_custom
from llava_trt.engine.nvidia_example import as_nvidia_runs_it, nvidia_prompter, runs_nvidia_example
from llava_trt.errors import UserError
from llava_trt.language.request import Capability
from llava_trt.options import LoadOptions, is_coarse
from llava_trt.requests.cases import Case
from llava_trt.storage import expanded

_SHOWN_BY = {
    Capability.RAW_LOGITS: "logits",
    Capability.PROMPT_LOGITS: "prompt_logits",
    Capability.TAPS: "decoder_layers",
}

_NVIDIAS_PROMPT = (
    "NVIDIA's runner assembles a prompt of its own. Make its pre_prompt and post_prompt from the checkpoint's chat "
    "template, and tokenize post_prompt with add_special_tokens=False."
)


class PipelineSubject(Subject):
    def __init__(self, model: Model | str | os.PathLike[str], options: LoadOptions, scratch: Store) -> None:
        keywords = options.model_dump(exclude_unset=True) | {"allow_failed_check": True}
        holder = Holder(
            as_nvidia_runs_it(model) if isinstance(model, Model) else lambda: as_nvidia_runs_it(load(model, **keywords))
        )
        self.side = Side("engine", holder, scratch)
        self.known_answers: Mapping[Case, Answer] = {}
        """Those that a cluster has given."""
        try:
            self._describe(holder.get())
        except BaseException:
            self.close()
            raise

    def _describe(self, model: Model) -> None:
        check_signatures(model)
        if failure := model.pipeline.language.failure:  # Every stage would raise, and be blamed for it.
            raise UserError(failure)
        self.profile = facts = Profile(**profile(model))
        self.source = _source(model)
        """The checkpoint that it was made from."""
        self.weights_hidden = _weights_hidden(model)
        """Why that checkpoint's weights need not be the ones that run, if they need not."""
        self.manifest, self.tiling = model.manifest, model.options.tiling
        self.has_callers_code = is_custom(model)
        self.name, self.label, self.environment = model.name, facts.label, facts.environment
        precision = facts.precision
        self.dtype, self.vision_dtype, self.embeds_dtype = precision.dtype, precision.vision_dtype, facts.embeds_dtype
        self.max_seq_len, self.advice = facts.max_seq_len, advice_for(model)
        self._prompted_by_nvidia = runs_nvidia_example(model) and nvidia_prompter(model) is not None
        if self._prompted_by_nvidia:
            self.raw_prompts, self.advice = False, {**self.advice, "prompt": _NVIDIAS_PROMPT}
        self.rounds_activations = is_coarse(facts.settings.weights)
        points = set(INPUT_POINTS)
        inner = {shown for capability, shown in _SHOWN_BY.items() if capability in facts.capabilities}
        inner |= {"tower_layers"} if facts.tower_taps else set()
        forced = {"forced_ids"} if Capability.FORCED_TOKENS in facts.capabilities else set()
        self.shows = frozenset({*points, *inner, "pipeline", "output_ids", "text", "prompt_tokens"})
        self.takes = frozenset({*points, *forced, "requests", "output_ids", "sampling", "settings", "cancelling"})
        if getattr(model.pipeline.vision, "holds_projector", False):
            self.join_tower_and_projector()

    def notes(self) -> list[str]:
        notes = ["The engines were given the prompt that NVIDIA's runner assembles."] * self._prompted_by_nvidia
        joined = "tower_output" not in self.shows and not self.profile.in_one_piece
        return notes + ["The engine's tower also holds its projector, so the two were compared as one."] * joined

    def join_tower_and_projector(self) -> None:
        """What passes between the two is not the reference's tower output, so it is neither shown nor taken."""
        self.shows, self.takes = self.shows - {"tower_output"}, self.takes - {"tower_output"}

    def show(self, point: str, query: Query) -> list[Record] | Record:
        side = self._side(query)
        if point == "text":
            stop = (query.sampling or self.profile.sampling).stop
            return side.run(language_steps.detokenize, query.given["output_ids"], stop)
        flow = Flow(query.case, side, query.records)
        if point == "tower_layers":
            return side.run(input_steps.tower_taps, flow["pixel_values"][0])
        if point in ("prompt_logits", "decoder_layers"):
            step = language_steps.prefill_path if point == "prompt_logits" else language_steps.decoder_taps
            return side.run(step, flow.prompt, flow.embeds, list(query.forced_ids))
        return flow[point]

    def reply(self, query: Query) -> Record:
        side = self._side(query)
        flow = Flow(query.case, side, query.records)
        if "uncast" in query.variant:
            side = side.under("with no cast", _without_cast)
        if query.forced_ids:
            return side.run(language_steps.decode_path, flow.prompt, flow.embeds, list(query.forced_ids))
        step = language_steps.resampled_reply if "resampled" in query.variant else language_steps.reply
        sampling = greedy(query.sampling or self.profile.sampling, query.max_new_tokens)
        return side.run(step, flow.prompt, flow.embeds, sampling)

    def replies(self, queries: Iterable[Query]) -> Iterator[Any]:
        queries = list(queries)
        if any("exploring" in query.variant for query in queries):
            yield from replies_in_use(self.side.holder.get(), queries)
            return
        for budget, group in groupby(queries, lambda query: query.max_new_tokens):
            cases = [query.case for query in group]
            if all(case in self.known_answers for case in cases):
                yield from (self.known_answers[case] for case in cases)
            else:
                yield from survey(self.side.holder.get(), cases, budget)

    def close(self) -> None:
        self.side.holder.release()

    def gaps(self) -> list[str]:
        injects = Capability.INJECT_TEXT_ROWS in self.profile.capabilities or self.profile.in_one_piece
        return [] if injects else ["injected text rows, as this engine takes image rows only"]

    def _side(self, query: Query) -> Side:
        if "plain attention" in query.variant:
            return self.side.under("plain attention", plain_attention)
        return self.side.under("again") if "again" in query.variant else self.side


def _source(model: Model) -> Source:
    if model.manifest:
        return model.manifest.source
    source = Source.of(locate(model.folder, options=model.options))
    on_the_hub = {"name": model.name, "revision": model.folder.name}
    return source if expanded(model.name).is_dir() else source.model_copy(update=on_the_hub)


def _weights_hidden(model: Model) -> str | None:
    if is_custom(model):
        return "stages that the caller supplied"
    return "the --language-engine" if model.manifest and "language_engine" in model.manifest.details else None


@contextmanager
def _without_cast(model: Model) -> Iterator[Model]:
    yield replace(model, pipeline=replace(model.pipeline, embeds_dtype="float32"))


@contextmanager
def plain_attention(model: Model) -> Iterator[Model]:
    """A transformers model with its attention written out as two matrix products and a softmax."""
    from llava_trt.backends.hf.internals import eager_attention

    with eager_attention(torch_model(model)):
        yield model
