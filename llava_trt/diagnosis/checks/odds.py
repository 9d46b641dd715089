"""The stages that a subject hides, told apart by its odds for the likeliest tokens on requests of our choosing.

A request that drifts puts every stage that it passes through under suspicion. Only another request that agrees, and
that passes through a stage in the same way, clears that stage.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llava_trt.diagnosis.checks.decoding import IGNORED, STALE
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import answer_gap, logit_gap
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.survey import top_logprobs
from llava_trt.diagnosis.reference import pictures, probes
from llava_trt.diagnosis.reference.baseline import SHORTEST_SWEEP
from llava_trt.diagnosis.stages import IMAGE_STAGES, LANGUAGE_STAGES, Stage, in_order, span_of
from llava_trt.numerics.floor import FAULT_MULTIPLE, MIN_RELATIVE_ERROR, Judgement, NoiseFloor
from llava_trt.requests.cases import Case, spread
from llava_trt.wording import count, number

ROWS = 4
# The chat template and the reply need room too.
SWEPT_SHARE = 0.85
_OTHER_PROMPT = "the two sides' prompts differ"
# A server may report its odds after penalties, so a sampler's fault can look like the model's.
_DECODER: tuple[Stage, ...] = (*LANGUAGE_STAGES, "sampling")
_TEXT: tuple[Stage, ...] = ("prompt", "splice", *_DECODER)
_IMAGE: tuple[Stage, ...] = (*IMAGE_STAGES, "batching", *_TEXT)


@dataclass(frozen=True)
class _Trial:
    opening: str
    floor: NoiseFloor
    gap: float | None = None
    """None if nothing could be compared."""
    first_token: float = 0
    complete: bool = False
    """Every request was compared."""
    saw_tokens: bool = False
    obstacle: str = ""

    @property
    def judgement(self) -> Judgement | None:
        return None if self.gap is None else self.floor.judge(self.gap)

    def clears(self, other: "_Trial") -> bool:
        """Agreement just within the floor may be the same fault, only weaker."""
        return self.complete and self.judgement == "noise" and (self.gap or 0) * FAULT_MULTIPLE < (other.gap or 0)

    @property
    def evidence(self) -> str:
        usual = f"rounding alone gives {number(self.floor.value)}"
        return f"{self.opening}, the likeliest logits move by {number(self.gap or 0)} ({usual})."


@check("the logits", "shows odds", "takes requests", unless="shows logits")
def odds(study: Study) -> None:
    if not any(answer.top for answer in study.answers.values()):
        study.found.skip("log-probabilities, which the engine did not give", essential=True)
        return
    if bare := sum(not (answer.top or answer.error) for answer in study.answers.values()):
        study.found.skip(f"the logits of {count(bare, 'prompt')} that came without log-probabilities", essential=True)
    _Trials(study).run()


class _Trials:
    def __init__(self, study: Study) -> None:
        self._study, self._found = study, study.found
        self._noise = study.floors.logit_noise
        followed = [flow.case for flow in study.flows]
        self._rows = list(dict.fromkeys([*followed[:ROWS], *followed[-ROWS:], *spread(study.flipped, ROWS)]))
        self._rows = [case for case in self._rows if case in study.answers and not study.answers[case].error]

    def run(self) -> None:
        study, reads_images = self._study, self._study.reference.profile.reads_images
        self._given = given = self._with_embeddings()
        if given.judgement:
            self._add(given, "language", _DECODER if given.judgement != "noise" else LANGUAGE_STAGES)
        if given.judgement == "fault":
            return self._hidden("the stages before the language model")
        self._text = text = self._probe("With no image", probes.about(None))
        if self._fails(text, "language", self._within_text(text)):
            return self._hidden("the image stages") if reads_images else None
        trials = [text]
        if study.sweeps_by_text:
            self._sweep()
        else:
            self._found.skip("prompts longer than these (try --sweep)")
        if reads_images:
            if any(check.name in (IGNORED, STALE) for check in self._found.checks):
                return self._hidden("the other image stages")
            trials.append(flat := self._probe("With a plain square", probes.about(pictures.flat())))
            if self._fails(flat, "vision", self._within_images(flat)):
                return None
            trials.append(drawing := self._probe("With a drawing", probes.about(pictures.plain())))
            if self._fails(drawing, "preprocess", self._within_drawing(drawing, flat)):
                return None
        trials.append(rows := self._compare(f"On {count(len(self._rows), 'prompt')}", self._rows, self._noise))
        if not self._fails_on_rows(rows) and all(trial.judgement == "noise" for trial in trials):
            self._add(rows, "language", LANGUAGE_STAGES)
        return study.found.skip("logits beyond the likeliest few, which the engine does not show")

    def _fails(self, trial: _Trial, likeliest: Stage, suspects: Iterable[Stage]) -> bool:
        """Whether the later trials would tell nothing. `suspects` is read only if this one drifts."""
        if trial.obstacle == _OTHER_PROMPT and trial.judgement is None and self._study.at_fault("prompt"):
            self._hidden(f"the logits {trial.opening.lower()}")
            return True
        if trial.judgement is None:
            self._found.skip(f"the logits {trial.opening.lower()}, as {trial.obstacle}", essential=True)
        elif trial.judgement == "noise":
            self._found.add(None, "probes", trial.evidence, error=trial.gap, floor=trial.floor)
        else:
            self._add(trial, likeliest, suspects)
        return trial.judgement == "fault"

    def _fails_on_rows(self, rows: _Trial) -> bool:
        """The rows differ from the probes in their words, their length and their files."""
        if rows.judgement in ("unclear", "fault"):
            bare = [probes.without_images(case) for case in self._rows[:2]]
            words = self._compare("On prompts without their images, though other text agrees", bare, self._noise)
            if words.judgement == "fault":
                return self._fails(words, "prompt", _TEXT)
        with_images = any(case.conversation().images for case in self._rows)
        return self._fails(rows, "preprocess" if with_images else "prompt", self._within_images(rows))

    def _sweep(self) -> None:
        """Texts of doubling length, until one drifts or is refused."""
        study, agreed, length = self._study, 0, SHORTEST_SWEEP
        longest = min(study.baseline.limit, study.reference.profile.max_positions) * SWEPT_SHARE
        while agreed < longest:
            length = min(2 * length, math.ceil(longest))
            # A rotary angle is rounded in proportion to its position.
            growth = NoiseFloor.of_relative_error(0, length).value / MIN_RELATIVE_ERROR
            floor = NoiseFloor(self._noise.measured, self._noise.minimum * growth)
            opening = f"With a text of about {length:,} tokens" + f", though {agreed:,} agree" * bool(agreed)
            trial = self._compare(opening, probes.long_text(study.reference, length), floor)
            if trial.judgement in ("unclear", "fault"):
                return self._add(trial, "language", ("prompt", *_DECODER))
            if trial.judgement is None:
                return self._found.skip(f"texts above about {agreed:,} tokens, as {trial.obstacle}")
            agreed = length
        return None

    def _within_text(self, trial: _Trial) -> Iterable[Stage]:
        if trial.floor.judge(trial.first_token) == "noise":
            yield from ("language", "decode", "sampling")
        elif self._given.clears(trial):
            yield from ("prompt", "splice", "language")  # The embedding table is the language model's.
        else:
            in_prompt = trial.floor.judge(self._prompt_gap()) == "fault"
            yield from (stage for stage in _TEXT if not (in_prompt and stage == "sampling"))

    def _within_images(self, trial: _Trial) -> Iterable[Stage]:
        decoder_agrees = self._text.clears(trial) and (self._given.clears(trial) or self._long_text().clears(trial))
        # Another family's decoder may give an image's rows positions, masks or features that no text has.
        cleared = _DECODER if self._study.reference.profile.facts.described else ("sampling",)
        yield from (stage for stage in _IMAGE if not (decoder_agrees and stage in cleared))

    def _within_drawing(self, trial: _Trial, flat: _Trial) -> Iterable[Stage]:
        """A picture of the tower's own size needs no resizing, cropping or padding. If it agrees, the tower does."""
        side, suspects = self._study.reference.profile.tile_size, set(self._within_images(trial))
        if side and flat.clears(trial):
            cases = probes.about(pictures.at_size(side))
            lengths = probes.answers(self._study.reference.side, [cases[0], probes.about(pictures.plain())[0]])
            same_tiles = len({answer.prompt_tokens for answer in lengths.values()}) == 1
            if same_tiles and self._probe("At the tower's size", cases).clears(trial):
                suspects &= {"image", "preprocess"}
        yield from suspects

    def _add(self, trial: _Trial, likeliest: Stage, suspects: Iterable[Stage]) -> None:
        shown = self._study.subject.shows - (set() if trial.saw_tokens else {"input_ids"})
        hidden = {*span_of("logits", shown), *_DECODER, "batching"}
        if "input_ids" in shown:  # Pixels decide how many tokens an image takes, and much else besides.
            hidden |= set(span_of("image_embeds", shown)) if "image_embeds" not in shown else set()
        span = in_order(stage for stage in suspects if stage in hidden and stage not in self._found.absent)
        if likeliest == "language" and "prefill" not in span and "decode" in span:
            likeliest = "decode"
        likeliest = likeliest if likeliest in span else "language" if "language" in span else span[0]
        self._found.add(likeliest, "likeliest logits", trial.evidence, error=trial.gap, floor=trial.floor, span=span)

    def _hidden(self, what: str) -> None:
        self._found.skip(f"{what}, whose effect cannot be told from the fault that was found")

    def _probe(self, opening: str, cases: Sequence[Case]) -> _Trial:
        return self._compare(opening, cases, self._study.probe_floor)

    def _long_text(self) -> _Trial:
        """As long as the longest request with an image, since a fault of the decoder may need length to show."""
        known = probes.answers(self._study.reference.side, probes.standard(self._study.reference))
        answers = [*known.values(), *(self._study.baseline.answers[case] for case in self._rows)]
        cases = probes.long_text(self._study.reference, max(answer.prompt_tokens or 1 for answer in answers))
        return self._probe("With a long text", cases)

    def _with_embeddings(self) -> _Trial:
        study, opening = self._study, "Given transformers' embeddings"
        if "inputs_embeds" not in study.subject.takes:
            return _Trial(opening, self._noise)
        flows = [flow for flow in study.flows if flow.case in self._rows]
        got = [study.alone(flow.case, flow.at(("input_ids", "inputs_embeds"))) for flow in flows]
        pairs = [(study.baseline.answers[flow.case], answer) for flow, answer in zip(flows, got, strict=True) if answer]
        gaps = [gap for pair in pairs if (gap := answer_gap(*pair, self._noise.value)) is not None]
        return _Trial(opening, self._noise, max(gaps, default=None), complete=len(gaps) == len(flows))

    def _compare(self, opening: str, cases: Sequence[Case], floor: NoiseFloor) -> _Trial:
        study, gaps, firsts, saw_tokens = self._study, [], [], "input_ids" in self._study.subject.shows
        own = study.baseline.answers | probes.answers(study.reference.side, [c for c in cases if c not in self._rows])
        obstacle = "the reference cannot run here"
        for case in (case for case in cases if case in own):
            got = study.alone(case)
            expected = got and not got.error and study.expected(case, own[case])
            if not got or got.error:
                obstacle = f"the request failed ({got.error if got else 'no reply'})"
            elif not expected or expected.error or got.prompt_tokens not in (None, expected.prompt_tokens):
                obstacle = _OTHER_PROMPT
            elif (gap := answer_gap(expected, got, self._noise.value)) is None:
                obstacle = "the replies came without log-probabilities"
            else:
                gaps.append(gap)
                firsts.append(logit_gap(expected.top[:1], got.top))
                saw_tokens = saw_tokens and study.subject.show("input_ids", case)[0].ok
        complete = bool(gaps) and len(gaps) == len(cases)
        return _Trial(opening, floor, max(gaps, default=None), max(firsts, default=0), complete, saw_tokens, obstacle)

    def _prompt_gap(self) -> float:
        """Odds inside the prompt pass through no sampler. 0 if they are not shown."""
        study, case = self._study, probes.about(None)[0]
        if not {"prompt_odds", "input_ids"} <= study.subject.shows:
            return 0
        flow = Flow(case, study.reference.side, {"input_ids": study.subject.show("input_ids", case)})
        expected = study.reference.side.run(language_steps.prefill_path, flow.prompt, flow.embeds, [0])
        if not (
            expected.ok and (got := study.subject.show("prompt_odds", case, positions=expected["positions"])[0]).ok
        ):
            return 0
        tops = dict(zip(expected["positions"], top_logprobs(expected["logits"]), strict=True))
        return logit_gap([tops[at] for at in got["positions"]], got["top"])
