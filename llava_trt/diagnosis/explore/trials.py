"""One request under one condition: sent with all that belongs to it, and then judged."""

from dataclasses import dataclass, field, replace

from llava_trt.diagnosis.explore import rules, sampling_rules
from llava_trt.diagnosis.explore.asking import Asker, Heard, Refused, Spent
from llava_trt.diagnosis.explore.conditions import Condition
from llava_trt.diagnosis.explore.oracle import Oracle, Ruling
from llava_trt.diagnosis.explore.requests import Request
from llava_trt.diagnosis.explore.rules import Pair
from llava_trt.diagnosis.measurements import AGAINST_ITSELF, AGAINST_ODDS, AGAINST_PROMPT
from llava_trt.diagnosis.stages import Span
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE

# The reference's odds can stand in for the engine's in these.
SAMPLER_RULES = (sampling_rules.chooses, sampling_rules.samples, sampling_rules.penalises)
ODDS_RULES = (rules.differs, rules.continues, *SAMPLER_RULES)
_TEXT_RULES = (rules.same_text, rules.stops, rules.keeps_limit)


@dataclass
class Trial:
    condition: Condition
    request: Request
    """Before the condition's `then`."""
    heard: Heard | None = None
    twin: Heard | None = None
    beside: list[Request] = field(default_factory=list)
    multiple: float | None = None
    """Its error, in multiples of rounding. None if it shows nothing either way."""
    evidence: str = ""
    noise: float = 0
    ruling: Ruling | None = None
    """The reference's, if that gave the multiple."""
    against: str = AGAINST_ITSELF

    @property
    def fails(self) -> bool:
        return (self.multiple or 0) > NOISE_MULTIPLE

    @property
    def span(self) -> Span:
        if self.ruling and self.ruling.span:
            return tuple(stage for stage in self.ruling.span if stage in self.condition.stages) or self.ruling.span
        stages = self.condition.stages
        if self.ruling and self.heard and self.heard.prompt_ids:  # Its tokens are the reference's.
            return tuple(stage for stage in stages if stage != "prompt") or ("language", "splice")
        return stages


@dataclass
class Bench:
    asker: Asker
    oracle: Oracle | None
    noise: float
    """How far rounding moves the likeliest logits between two of the engine's own replies."""
    repeat_noise: float | None = None
    """How far they moved when a picture was sent again."""
    has_odds: bool = True
    same_prompts: set[bool] = field(default_factory=set)
    same_odds: set[bool] = field(default_factory=set)
    """For which requests the reference is a fair judge: True for those with pictures, False for the others."""

    def replays(self, condition: Condition, request: Request) -> bool:
        return condition.replayed and request.has_pictures in self.same_prompts

    def uses_rule(self, condition: Condition, request: Request) -> bool:
        if condition.spare and self.replays(condition, request) and request.has_pictures in self.same_odds:
            return False
        borrows = condition.rule in SAMPLER_RULES and False in self.same_odds
        return bool(condition.rule) and (self.has_odds or borrows or condition.rule not in ODDS_RULES)

    def run(self, condition: Condition, request: Request) -> Trial:
        return self.judge(self.send(condition, request))

    def send(self, condition: Condition, request: Request) -> Trial:
        """Where the condition is what else the engine is doing, the request goes first, so that it is not cached."""
        trial, asker = Trial(condition, request), self.asker
        twin = condition.twin(request) if condition.twin and self.uses_rule(condition, request) else None
        if twin == request and condition.rule in (rules.differs, rules.grows):  # Shrinking has taken out what differed.
            twin, trial.multiple = None, 0
        plainly = bool(request.settings or (condition.then and not request.started))
        if twin and not (condition.beside or condition.cancelled):
            trial.twin, twin = asker.ask(twin, plainly=plainly), None
        completed = condition.then(request, trial.twin.reply) if condition.then and trial.twin else request
        if completed is None:
            return trial
        if condition.cancelled:
            asker.cancel(replace(completed, max_tokens=32), condition.cancelled)
        version = request.version or 0
        trial.beside = [replace(other, version=version + at) for at, other in enumerate(condition.beside, 1)]
        trial.heard = asker.ask(completed, trial.beside, plainly)
        trial.twin = asker.ask(twin, plainly=plainly) if twin else trial.twin
        return trial

    def judge(self, trial: Trial) -> Trial:
        condition, heard = trial.condition, trial.heard
        if heard is None:
            return trial
        if condition.rule and (trial.twin or not condition.twin) and (found := self._by_rule(trial, heard)):
            trial.multiple, trial.evidence = found
        if self.oracle and self.replays(condition, trial.request) and (trial.multiple or 0) <= FAULT_MULTIPLE:
            ruling = self.oracle.on_prompt(heard)
            if ruling is None and trial.request.has_pictures in self.same_odds:
                ruling = self.oracle.on_odds(heard)
                trial.against = AGAINST_ODDS if ruling else trial.against
            elif ruling is None and heard.reply.prompt_tokens and condition.family == "conversation":
                trial.against = AGAINST_PROMPT if trial.multiple is None else trial.against
                trial.multiple = trial.multiple or (0 if heard.prompt_ids else None)
            if ruling and ruling.multiple >= (trial.multiple or 0):
                trial.multiple, trial.evidence, trial.ruling = ruling.multiple, ruling.evidence, ruling
        written = heard.reply.reply_tokens or trial.request.max_tokens
        if condition.fills and not trial.fails and written < trial.request.max_tokens * 2 / 3:
            trial.multiple = None
        return trial

    def _by_rule(self, trial: Trial, heard: Heard) -> rules.Judgement:
        condition, rule, twin = trial.condition, trial.condition.rule or rules.same, trial.twin or heard
        trial.noise = self.noise
        if condition.stages == ("image",) and self.repeat_noise is not None:
            # The same pixels leave no room for rounding, beyond what a cache does.
            trial.noise = min(max(self.noise / FAULT_MULTIPLE, 2 * self.repeat_noise), self.noise)
        pair = Pair(heard.body, heard.reply, twin.reply, trial.noise)
        if rule in SAMPLER_RULES and self.oracle and False in self.same_odds and not sampling_rules.has_raw_odds(pair):
            read, trial.against = self.oracle.with_odds(heard), AGAINST_ODDS
            found = rule(pair._replace(reply=read, other=read._replace(text=twin.reply.text)))
            return found and (min(found[0], rules.LIKELY), found[1])  # Text may have been read as other tokens.
        found = rule(pair)
        if rule in _TEXT_RULES and found and found[0] == rules.LIKELY and not self._repeats(trial, twin):
            return None
        if condition.tolerated and found and found[0] > NOISE_MULTIPLE:
            try:
                near = self.asker.ask(condition.tolerated(trial.request)).reply
            except (Refused, Spent):
                return min(found[0], rules.LIKELY), found[1]
            if (gap := rules.odds_gap(near, twin.reply)) is None:
                return None
            trial.noise = max(trial.noise, gap)
            return rule(pair._replace(noise=trial.noise))
        return found

    def _repeats(self, trial: Trial, twin: Heard) -> bool:
        """An engine that answers the twin differently each time says nothing of what was changed in the twin."""
        condition = trial.condition
        if not condition.twin or condition.stages == ("sampling",):
            return True
        try:
            again = self.asker.ask(condition.twin(trial.request), plainly=True)
        except (Refused, Spent):
            return True
        return again.reply.text == twin.reply.text
