"""Some requests' replies, replayed through the reference and held against its rounding on those same requests."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from llava_trt.diagnosis.checks.study import Study, shown_before
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import deviations, shared_steps
from llava_trt.diagnosis.recording.replay import replay, replay_text
from llava_trt.diagnosis.recording.routes import Flow, Values
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.stages import INPUT_POINTS
from llava_trt.numerics.floor import FAULT_MULTIPLE, Judgement, NoiseFloor, odds_of_a_fault, typical
from llava_trt.requests.cases import Case
from llava_trt.wording import count, number

OTHER_PROMPT = "the two sides' prompts differ"
PAIRED = 3
"""Rounding is measured on this many requests, and on any other that deviates by more than they suggest."""


@dataclass
class Replay:
    case: Case
    known: Values
    """The subject's values, from which the reference went on."""
    budget: int
    scored: Answer
    """The reference's odds along the subject's reply."""
    errors: list[float]
    """For each token. With no odds from the subject, one for the whole reply: the least that a logit moved."""
    rounding: float | None = None

    @property
    def deviation(self) -> float:
        return typical(self.errors)


@dataclass
class Replays:
    study: Study
    opening: str
    has_odds: bool
    growth: float = 1
    """How many times the usual float32 rounding is allowed, for a long prompt."""
    points: Sequence[str] = INPUT_POINTS
    """The reference goes on from the subject's values at those of these that it shows."""
    replays: list[Replay] = field(default_factory=list)
    obstacle: str = ""
    """Why a request could not be compared, if one could not."""

    def add(self, case: Case, got: Answer | None, budget: int, own: Answer | None, given: Values | None = None) -> None:
        """`own` is the reference's answer, if that is at hand. `given` are values that the subject was handed."""
        if got is None or got.error:
            self.obstacle = f"the request failed ({got.error if got else 'no reply'})"
        elif self.has_odds and not got.top:
            self.obstacle = "the replies came without log-probabilities"
        else:
            known = given or self._own_values(case)
            scored = self._score(case, got, budget, None if known and not given else own, known)
            if scored and scored.top:
                errors = deviations(scored.top, got.top) if self.has_odds else [scored.shortfall / 2]
                self.replays.append(Replay(case, known, budget, scored, errors))
                self._measure_rounding()

    @property
    def deviation(self) -> float:
        return typical([one.deviation for one in self.replays])

    @property
    def tokens(self) -> int:
        return sum(len(one.scored.top) for one in self.replays)

    @property
    def floor(self) -> NoiseFloor:
        """Until rounding is measured here, the most that it moved any logit of the controls stands in."""
        usual, measured = self.study.floors.logit_noise, [one.rounding for one in self.replays if one.rounding]
        return NoiseFloor(typical(measured) if measured else usual.measured, usual.minimum * self.growth)

    @property
    def multiples(self) -> list[float]:
        return self._multiples(one.deviation for one in self.replays)

    @property
    def worst_token(self) -> tuple[float, NoiseFloor]:
        """Many sound tokens must not dilute one that is far off."""
        floor, largest = self.floor, self.study.floors.logit_noise.measured
        error = max(error for one in self.replays for error in [0, *one.errors])
        return error, NoiseFloor(max(floor.measured, largest), floor.minimum)

    @property
    def judgement(self) -> Judgement | None:
        return self.floor.judge_multiples(self.multiples, self.worst_token) if self.replays else None

    @property
    def settled(self) -> bool:
        return self.judgement == "fault" or odds_of_a_fault(self.multiples) <= 1

    @property
    def starts_later(self) -> bool:
        """Whether the first tokens agree, and far better than the others."""
        firsts = [one.errors[0] for one in self.replays]
        agree = self.floor.judge_multiples(self._multiples(firsts)) == "noise"
        return self.has_odds and agree and FAULT_MULTIPLE * typical(firsts) < self.deviation

    def clears(self, other: "Replays") -> bool:
        """Agreement just within rounding may be the same fault, only weaker. Equal replies may be luck."""
        agrees = self.has_odds and self.judgement == "noise" and not self.obstacle
        return agrees and FAULT_MULTIPLE * self.deviation < other.deviation

    @property
    def evidence(self) -> str:
        what = f"the likeliest logits are off by {number(self.deviation)}"
        if not self.has_odds:
            worst = max(one.scored.shortfall for one in self.replays)
            what = f"the engine's tokens lie up to {number(worst)} below transformers' best"
        usual = f"rounding alone moves a logit by {number(self.floor.value)}"
        return f"{self.opening}, {what} over {count(self.tokens, 'token')} ({usual})."

    def _multiples(self, errors: Iterable[float]) -> list[float]:
        floor = self.floor
        bars = (max(floor.value, one.rounding or 0) if floor.usable else floor.value for one in self.replays)
        return [error / bar for error, bar in zip(errors, bars, strict=True)]

    def _own_values(self, case: Case) -> Values:
        known = shown_before(self.study.subject, case, self.points, {})
        if "input_ids" in known and known["input_ids"][0].digest == self.study.reference.prompt_of(case).digest:
            del known["input_ids"]
        return known

    def _score(self, case: Case, got: Answer, budget: int, own: Answer | None, known: Values) -> Answer | None:
        study, own = self.study, None if own is None or own.error else own
        flow, noise = Flow(case, study.reference.side, known), study.floors.logit_noise.value
        if got.prompt_tokens not in (None, own.prompt_tokens if own else _length(flow) or got.prompt_tokens):
            self.obstacle = OTHER_PROMPT
            return None
        if own is None and not self.has_odds and got.text.lstrip().startswith("\ufffd"):  # It cannot be read as tokens.
            written = flow.side.run(language_steps.answer, case, flow.prompt, flow.embeds, budget)
            own = Answer(**written.fields) if written.ok and not written["error"] else None
        if own and (own.token_ids == got.token_ids if got.token_ids else own.text == got.text):
            return own
        if got.token_ids:
            scored = flow.side.run(replay, flow.prompt, flow.embeds, got.token_ids, budget)
        else:
            said = got.text, got.pieces, got.stopped
            scored = flow.side.run(replay_text, flow.prompt, flow.embeds, *said, budget, 2 * noise)
        if scored.ok and (scored.fields or not self.has_odds):
            return Answer(**scored.fields)
        if own and self.has_odds:  # Its own reply speaks for it as far as the two agree.
            steps = shared_steps(own, got, noise)
            return Answer(token_ids=own.token_ids[:steps], top=own.top[:steps], rivals=own.rivals[:steps])
        if scored.ok:
            return Answer(**flow.side.run(replay, flow.prompt, flow.embeds, [0], budget).fields)
        self.obstacle = "the reference cannot run here" if scored.unavailable else "the reference fails on the reply"
        return None

    def _measure_rounding(self) -> None:
        """In float32 it lies far below the least that is allowed, and a pass in float64 is slow."""
        floors, latest = self.study.floors, self.replays[-1]
        paired = sum(one.rounding is not None for one in self.replays) >= PAIRED
        deviates = latest.deviation > (self.floor.value if paired else self.floor.minimum)
        sets_worth = not self.has_odds and len(self.replays) == 1
        if not (floors.precision.is_narrow and (deviates or sets_worth)):
            return
        for one in (one for one in [*self.replays[:PAIRED], latest] if one.rounding is None):
            flow = Flow(one.case, floors.side, one.known)
            rough = flow.side.run(replay, flow.prompt, flow.embeds, one.scored.token_ids, one.budget)
            if rough.blocked or floors.overflowed(rough.error):
                one.rounding = math.inf
            elif rough.ok:
                one.rounding = typical(deviations(one.scored.top, rough["top"]))


def _length(flow: Flow) -> int | None:
    return len(flow.prompt["token_ids"]) if flow.prompt.ok else None
