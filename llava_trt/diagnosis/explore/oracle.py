"""The reference's judgement of a reply to one of our requests."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from llava_trt.diagnosis.checks.replays import Replays
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.checks.token_edits import edits, spelt_out
from llava_trt.diagnosis.explore.asking import Heard
from llava_trt.diagnosis.explore.conditions import Condition
from llava_trt.diagnosis.explore.requests import Request
from llava_trt.diagnosis.explore.rules import CERTAIN, Reply, Step
from llava_trt.diagnosis.recording.input_steps import IMAGE
from llava_trt.diagnosis.recording.replay import replay_text
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.stages import Span
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.floor import MIN_RELATIVE_ERROR, NoiseFloor
from llava_trt.wording import number

if TYPE_CHECKING:
    from llava_trt.diagnosis.explore.trials import Trial


class Ruling(NamedTuple):
    multiple: float
    evidence: str
    expected: Reply
    """For `rules.as_transformers`."""
    noise: float
    span: Span = ()
    """Where the fault lies, if the prompt itself differs."""


class Oracle(ABC):
    limit: int | None = None
    """The most tokens that the reference holds."""
    reads_images = True
    may_accept = False
    """The user accepts some bugs."""
    least_versions = 1
    """Of each request that it judges."""

    @property
    @abstractmethod
    def why_not_shrunk(self) -> str:
        """Empty if a request that it has judged can be shrunk."""

    @abstractmethod
    def tokens(self, request: Request) -> list[int] | None:
        """None if the reference gives no answer to the request."""

    @abstractmethod
    def on_prompt(self, heard: Heard) -> Ruling | None:
        """None if the two prompts agree, as far as the engine shows."""

    @abstractmethod
    def on_odds(self, heard: Heard) -> Ruling | None:
        """None if the reply could not be compared."""

    @abstractmethod
    def with_odds(self, heard: Heard) -> Reply:
        """The reply with the reference's odds for its tokens, if it has any."""

    def can_judge_sampler(self, neutral: Collection[str]) -> bool:
        """`neutral` are the settings that a request can turn off."""
        return True

    def does_the_same(self, failing: "Sequence[Trial]") -> bool:
        """Whether the reference breaks the rule that these broke."""
        return False

    def takes(self, condition: Condition, request: Request) -> bool:
        """Whether the reference is an engine that answers what this one has refused."""
        return False


class TransformersOracle(Oracle):
    def __init__(self, study: Study) -> None:
        self.study, self._reference = study, study.reference
        self.limit, self.reads_images = study.reference.profile.max_positions, study.reference.profile.reads_images
        self.may_accept = bool(study.ignored)
        self._replays = {has_odds: Replays(study, "", has_odds, points=()) for has_odds in (True, False)}

    def can_judge_sampler(self, neutral: Collection[str]) -> bool:
        """The checkpoint has no setting that would rule out its likeliest token, and that a request cannot undo."""
        rules = self._reference.profile.sampling
        names = ("min_new_tokens", "min_length", "no_repeat_ngram_size", "logit_bias", "bad_words_ids")
        names += ("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_ids")  # type: ignore[assignment]
        penalises = rules.repetition_penalty != 1 and "repetition_penalty" not in neutral
        return not penalises and all(getattr(rules, name) == getattr(Sampling(), name) for name in names)

    @property
    def why_not_shrunk(self) -> str:
        rival = self._reference.side.holder.rival
        return "the two sides do not fit in memory together" * (rival is not None and rival.loaded is None)

    def tokens(self, request: Request) -> list[int] | None:
        prompt = self._reference.prompt_of(request.case())
        return prompt["token_ids"] if prompt.ok else None

    def on_prompt(self, heard: Heard) -> Ruling | None:
        if not (prompt := self._reference.prompt_of(heard.case)).ok:
            return None
        wanted, got, counted = prompt["token_ids"], heard.prompt_ids, heard.reply.prompt_tokens
        expected, noise = Reply("\0", None, len(wanted), None, []), 1.0
        other_rows = wanted.count(IMAGE) != got.count(IMAGE) if got else heard.case.has_images
        span: Span = ("prompt", "image", "preprocess", "splice") if other_rows else ("prompt",)
        if got and not other_rows and (changes := edits(wanted, got, False)):
            side = self._reference.side
            if counted in (None, len(wanted)) and (by_odds := self.on_odds(heard)):  # A script cannot see the ids.
                expected, noise = by_odds.expected, by_odds.noise
            return Ruling(CERTAIN, f"it {spelt_out(changes, side, side)}", expected, noise, span)
        if counted in (None, len(wanted)):
            return None
        evidence = f"it counts {counted:,} prompt tokens where transformers has {len(wanted):,}"
        return Ruling(CERTAIN, evidence, expected, noise, span)

    def on_odds(self, heard: Heard) -> Ruling | None:
        answer, reply = heard.answer, heard.reply
        group = self._replays[bool(answer and answer.top)]
        before, group.growth = len(group.replays), 1
        group.add(heard.case, answer, heard.case.max_new_tokens or 1, None)
        if len(group.replays) == before:
            return None
        group.growth = NoiseFloor.of_relative_error(0, reply.prompt_tokens or 0).value / MIN_RELATIVE_ERROR
        latest, multiple = group.replays[-1], group.multiples[-1]
        noise = latest.deviation / multiple if multiple else group.floor.value
        what = f"its likeliest logits lie {number(latest.deviation)} from transformers'"
        if not group.has_odds:
            what = f"its tokens lie up to {number(latest.scored.shortfall)} below transformers' best"
        pairs = zip(reply.steps, latest.scored.top, strict=False)
        steps = [step._replace(top=[("", odds) for odds in top]) for step, top in pairs]
        expected = reply._replace(reply_tokens=None, steps=steps)
        return Ruling(multiple, f"{what}, where rounding gives {number(noise)}", expected, noise)

    def with_odds(self, heard: Heard) -> Reply:
        """The reply with the reference's odds, for its text as the tokenizer reads it."""
        side, answer = self._reference.side, heard.answer
        if answer is None:
            return heard.reply
        flow, said = Flow(heard.case, side), (answer.text, answer.pieces, False)
        scored = side.run(replay_text, flow.prompt, flow.embeds, *said, heard.case.max_new_tokens, -1)
        steps = []
        rows = zip(*(scored.fields.get(name, ()) for name in ("token_ids", "top", "rivals")), strict=False)
        for token, top, rivals in list(rows)[: -1 if "\ufffd" in answer.text or not answer.text else None]:
            odds = {f":{rival}": top[0] - behind for rival, behind in sorted(rivals.items(), key=lambda pair: pair[1])}
            steps.append(Step(f":{token}", odds.get(f":{token}", -math.inf), list(odds.items())))
        return heard.reply._replace(reply_tokens=None, steps=steps)
