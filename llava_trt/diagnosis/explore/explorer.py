"""Looks for the request that breaks an engine: tries each condition, confirms what fails, and shrinks it."""

import logging
import math
import random
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, zip_longest
from typing import Any

from llava_trt.diagnosis.checks.decoding import IGNORED
from llava_trt.diagnosis.checks.flips import is_degenerate
from llava_trt.diagnosis.explore import rules
from llava_trt.diagnosis.explore.asking import Refused, Spent
from llava_trt.diagnosis.explore.conditions import PICTURE, REPEATED_PICTURE, TEXT, Condition, conditions
from llava_trt.diagnosis.explore.handout import hand_out
from llava_trt.diagnosis.explore.probes import SEARCH_TOKENS, Probe
from llava_trt.diagnosis.explore.requests import Request
from llava_trt.diagnosis.explore.shrinking import shrink
from llava_trt.diagnosis.explore.trials import SAMPLER_RULES, Bench, Trial
from llava_trt.diagnosis.measurements import GENERATION_SETTINGS, Measurements, Tried
from llava_trt.diagnosis.recording.input_steps import IMAGE
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.diagnosis.subjects.server import ServerSubject
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE, odds_of_a_fault
from llava_trt.progress import progress
from llava_trt.wording import count as counted

logger = logging.getLogger(__name__)

FALSE_ALARM_RATE = 0.01
"""For all conditions together."""
MOST_VERSIONS, MOST_BLANKS = 6, 3
"""Of one condition's request: in all, and while each shows nothing either way."""
TEMPLATE_TOKENS = 24
_BASES = (TEXT, PICTURE)
_NO_TURN = "the limit on requests was reached"


class Explorer:
    def __init__(self, bench: Bench, found: Measurements, sweep: bool, only: Collection[str] | None) -> None:
        self.bench, self.files = bench, dict[str, str]()
        self._found, self._oracle, self._subject = found, bench.oracle, bench.asker.subject
        limits = [self._subject.max_seq_len, getattr(self._subject, "stated_limit", None)]
        limits.append(self._oracle.limit if self._oracle else None)
        self._limit = min(filter(None, limits), default=None)
        self._every = {one.name: one for one in conditions(self._limit, sweep)}
        if self._oracle and not self._oracle.reads_images:
            self._every = {name: one for name, one in self._every.items() if not one.request.has_pictures}
        if only is not None:
            wanted = {*only, *_BASES, *(parent for name in only for parent in self._ancestors(name))} if only else ()
            self._every = {name: one for name, one in self._every.items() if name in wanted}
        self._numbers = count(1)
        self.triggers: dict[str, Probe] = {}
        """Those that a change to the reference could reproduce."""
        self._tried: dict[str, Tried] = {}
        self._sound_below = math.inf
        """A longer prompt fails whatever else it holds."""
        self._greedy_texts: dict[str, str] = {}
        self._lengths: dict[int, int] = {}
        # A server outlives a diagnosis, and must not have these requests in its caches from an earlier one.
        self._salt = random.randrange(10**6) if isinstance(self._subject, ServerSubject) else 0

    def run(self) -> None:
        asker = self.bench.asker
        expected = sum(1 + bool(one.twin) + bool(one.cancelled) + len(one.beside) for one in self._every.values())
        logger.info(
            "Exploring %s with about %d small requests of our own, and at most %d.",
            *(counted(len(self._every), "condition"), min(expected, asker.most), asker.most),
        )
        try:
            with progress("Exploring", len(self._every), announced=False) as advance, suppress(Spent):
                for wave in self._waves():
                    self._try(wave)
                    advance(len(wave))
        finally:
            reason = f"the engine stopped answering ({asker.outage})" if asker.outage else _NO_TURN
            for one in self._every.values():
                self._found.conditions.append(self._tried.get(one.name) or self._note(one, "not tried", reason))
        if not self._oracle:
            self._found.degenerate = [name for name, text in self._greedy_texts.items() if is_degenerate(text)]
            if 2 * sum("\ufffd" in text[:-1] for text in self._greedy_texts.values()) > len(self._greedy_texts):
                self._found.skip("whether the model itself writes the broken characters in most replies", True)
            if self._greedy_texts and not "".join(self._greedy_texts.values()).strip():
                self._found.skip("whether the model itself gives nothing but empty replies", True)

    def cut_down(self, failing: Trial, tried: Tried) -> None:
        condition, versions = failing.condition, self._versions(failing.condition, MOST_VERSIONS)

        def attempt(request: Request) -> Trial:
            # What a rule for replies finds may depend on the very words of the reply.
            keeps = request.version is None or condition.family == "reply"
            return self.bench.run(condition, request if keeps else replace(request, version=next(versions)))

        by_itself = failing.ruling or not condition.twin or failing.span == ("image",)
        if condition.family in ("picture", "conversation", "length") and by_itself:
            request = replace(failing.request, max_tokens=max(failing.request.max_tokens, SEARCH_TOKENS))
            self.triggers[condition.name] = Probe("file", make=lambda version: replace(request, version=version).case())
        if obstacle := self._oracle.why_not_shrunk if failing.ruling and self._oracle else "":
            self._found.note(f"A failing request was not shrunk, as {obstacle}.")
        shrunk = shrink(failing, None if obstacle else attempt, self._length)
        if shrunk.edge and condition.aim and condition.rule is rules.grows:
            self._sound_below = min(self._sound_below, shrunk.edge[1])
        tried.span, tried.detail = shrunk.failing.span, shrunk.failing.evidence
        tried.trigger, files = hand_out(shrunk, self.bench.asker, next(self._numbers))
        self.files |= files

    def _ancestors(self, name: str) -> set[str]:
        parents = (
            [parent for parent in self._every[name].parents if parent in self._every] if name in self._every else []
        )
        return {*parents, *(older for parent in parents for older in self._ancestors(parent))}

    def _waves(self) -> Iterator[list[Condition]]:
        """A wave is sent before any of it is judged, as the reference may have to take the engine's place in memory."""
        yield [self._every[TEXT]] if TEXT in self._every else []
        # On a small budget, each family gets its turn. Length goes first, since it can spoil any other.
        long = [one for one in self._every.values() if one.rule is rules.grows]
        yield [*long[:1], *(one for one in self._every.values() if one.name == PICTURE)]
        while left := [one for one in self._every.values() if one.name not in self._tried]:
            ready = [one for one in left if all(name in self._tried or name not in self._every for name in one.parents)]
            families = [[one for one in ready if one.family == name] for name in dict.fromkeys(o.family for o in ready)]
            yield [one for one in chain.from_iterable(zip_longest(*families)) if one]

    def _try(self, wave: Sequence[Condition]) -> None:
        sent = []
        try:
            for condition in wave:
                request = None
                try:
                    if (request := self._request(condition)) is not None:
                        sent.append(self.bench.send(condition, request))
                except Refused as refusal:
                    self._note(condition, "refused", str(refusal))
                    if request and self._oracle and self._oracle.takes(condition, request):
                        what = f"{condition.name}, which the reference answers and the engine does not ({refusal})"
                        self._found.skip(what, essential=True)
        finally:
            for trial in sent:
                with suppress(Spent):
                    self._settle(trial)

    def _request(self, condition: Condition) -> Request | None:
        """None, with a note of why, if it is not to be sent."""
        request = replace(condition.request, version=next(self._versions(condition)))
        if not (reason := self._obstacle(condition)):
            request = self._aimed(condition, request)
            tokens = self._oracle and self._oracle.tokens(request)
            if self._oracle and tokens is None and not (condition.rule and not condition.spare):
                reason = "the reference does not take it, or cannot run here"
            elif (len(tokens) if tokens else self._guessed(condition)) + request.max_tokens > (self._limit or math.inf):
                reason = "it is longer than the engine's limit"
            elif tokens and len(tokens) >= self._sound_below:
                reason = "any prompt of its length differs"
        if not reason:
            return request
        self._note(condition, "not tried", reason)
        return None

    def _guessed(self, condition: Condition) -> int:
        """The tokens of its longest prompt, where there is no tokenizer to count them."""
        if condition.aim:
            return condition.aim[1]
        texts = (one.case().row.question for one in (condition.request, *condition.beside))
        return max(len(text) for text in texts) // 2 + TEMPLATE_TOKENS

    def _obstacle(self, condition: Condition) -> str | None:
        subject, request, bench = self._subject, condition.request, self.bench
        blocked = (name for name in self._ancestors(condition.name) - {*_BASES} if self._status(name) == "differs")
        batches = subject.concurrency > 1 or type(subject).replies is not Subject.replies
        needs = {
            "settings": bool(request.settings) or "stop" in condition.name,
            "streams": "stream" in request.settings,
            "cancelling": bool(condition.cancelled),
        }
        if parent := min(blocked, default=None):
            return f"{parent} differs already"
        if request.has_pictures and self._status(PICTURE) == "refused":
            return "the engine refuses pictures"
        if any(needed and name not in subject.takes for name, needed in needs.items()) or (
            condition.beside and not batches
        ):
            return "the engine cannot be asked for it"
        if condition.rule is rules.differs and any(check.name == IGNORED for check in self._found.faults):
            return "the engine gives the same reply to different pictures already"
        if condition.rule in SAMPLER_RULES and self._sampler_is_at_fault():
            return "its greedy choice of tokens differs already"
        if condition.rule in SAMPLER_RULES and self._oracle and not self._oracle.can_judge_sampler(bench.asker.neutral):
            return "the checkpoint's own settings change its choice of tokens"
        if condition.name in _BASES or bench.replays(condition, request) or bench.uses_rule(condition, request):
            return None
        if condition.replayed:
            return "it needs a reference" + " that agrees with the engine on a plain request" * bool(self._oracle)
        return "it needs log-probabilities"

    def _sampler_is_at_fault(self) -> bool:
        """A fault that may yet be accepted must not hide others."""
        faults = (check for check in self._found.faults if check.name != GENERATION_SETTINGS)
        return any(check.stages == ("sampling",) for check in faults) and not (self._oracle and self._oracle.may_accept)

    def _settle(self, first: Trial) -> None:
        condition, bench, pictured = first.condition, self.bench, first.request.has_pictures
        if condition.name in _BASES and self._oracle:
            bench.same_prompts.add(pictured)
            bench.same_odds.add(pictured)
        if condition.name == TEXT and first.heard:
            bench.has_odds = bool(first.heard.reply.steps)
        if first.heard and self._length(first) >= self._sound_below:
            self._note(condition, "not tried", "any prompt of its length differs")
            trials = []
        else:
            tried = self._weigh(condition, trials := self._trials(first))
        if trials and tried.status == "differs" and self._reference_does_the_same(trials):
            worst = max(trials, key=lambda trial: trial.multiple or 0)
            self._note(condition, "agrees", f"{worst.evidence}, and so does the reference")
        elif trials and tried.status == "differs":
            worst = max(trials, key=lambda trial: trial.multiple or 0)
            tried.span, tried.detail = worst.span, worst.evidence
            if tried.settled:
                logger.info("Found with %s: %s.", condition.name, worst.evidence)
                self.cut_down(worst, tried)
        if condition.name in _BASES and self._status(condition.name) != "agrees":
            bench.same_odds.discard(pictured)
            if not trials or any(trial.ruling and trial.ruling.span for trial in trials):
                bench.same_prompts.discard(pictured)
        if first.heard and not first.request.settings.get("temperature"):
            self._greedy_texts[condition.name] = first.heard.reply.text
        if condition.name == REPEATED_PICTURE and first.heard and first.twin:
            bench.repeat_noise = rules.odds_gap(first.heard.reply, first.twin.reply)

    def _reference_does_the_same(self, trials: Sequence[Trial]) -> bool:
        failing = [trial for trial in trials if trial.fails]
        by_rule = bool(failing) and not any(trial.ruling for trial in failing)
        return by_rule and self._oracle is not None and self._oracle.does_the_same(failing)

    def _trials(self, first: Trial) -> list[Trial]:
        """Fresh versions follow while there is doubt."""
        condition, trials = first.condition, [self.bench.judge(first)]
        versions, request = self._versions(condition, 1), first.request
        with suppress(Spent, Refused):
            while len(trials) < MOST_VERSIONS:
                multiples = [trial.multiple for trial in trials if trial.multiple is not None]
                blank = not multiples and (len(trials) >= MOST_BLANKS or condition.family not in ("reply", "length"))
                enough = not (self._oracle and condition.replayed) or len(trials) >= self._oracle.least_versions
                if blank or (
                    multiples
                    and enough
                    and (self._is_fault(multiples) or odds_of_a_fault(multiples) <= odds_of_a_fault([NOISE_MULTIPLE]))
                ):
                    break
                # What no rounding can cause needs only to be seen again, and may need these very words.
                if not (condition.family == "reply" and trials[-1].multiple == rules.CERTAIN):
                    request = replace(request, version=next(versions))
                trials.append(self.bench.run(condition, request))
        return trials

    def _is_fault(self, multiples: Sequence[float]) -> bool:
        """One request is never enough, as a few tokens of any model magnify rounding."""
        failures = sum(multiple > NOISE_MULTIPLE for multiple in multiples)
        return failures > 1 and odds_of_a_fault(multiples) > len(self._every) / FALSE_ALARM_RATE

    def _weigh(self, condition: Condition, trials: Sequence[Trial]) -> Tried:
        if not (multiples := [trial.multiple for trial in trials if trial.multiple is not None]):
            unjudged = condition.name in _BASES and not self._oracle
            return self._note(
                condition,
                "not tried",
                "it needs a reference" if unjudged else "the replies gave no evidence for or against a fault",
            )
        if self._is_fault(multiples):
            return self._note(condition, "differs")
        if odds_of_a_fault(multiples) > odds_of_a_fault([FAULT_MULTIPLE]):
            return self._note(condition, "differs", settled=False)
        in_doubt = len(trials) < MOST_VERSIONS or (len(multiples) > 1 and min(multiples) > NOISE_MULTIPLE)
        if in_doubt and odds_of_a_fault(multiples) > odds_of_a_fault([NOISE_MULTIPLE]):
            return self._note(condition, "differs", settled=False)  # The requests ran out while it was in doubt.
        return self._note(condition, "agrees", next(one.against for one in trials if one.multiple is not None))

    def _note(self, condition: Condition, status: Any, detail: str = "", **more: Any) -> Tried:
        about = {"name": condition.name, "family": condition.family, "general": condition.name in _BASES}
        about["fix"] = condition.fix if status == "differs" else ""
        self._tried[condition.name] = Tried(status=status, detail=detail, **about, **more)
        return self._tried[condition.name]

    def _status(self, name: str) -> str | None:
        return self._tried[name].status if name in self._tried else None

    def _versions(self, condition: Condition, first: int = 0) -> Iterator[int]:
        start = zlib.crc32(condition.name.encode()) + self._salt * (condition.family == "state")
        return ((start + 1009 * step) % 10**6 for step in count(first))

    def _length(self, trial: Trial) -> int:
        """The reference's count comes first, as a faulty engine may cut a prompt."""
        tokens = self._oracle and self._oracle.tokens(trial.request)
        return len(tokens) if tokens else (trial.heard and trial.heard.reply.prompt_tokens) or 0

    def _aimed(self, condition: Condition, request: Request) -> Request:
        """By the secant method. Without a reference each count costs a request, so two short ones must do."""
        if condition.aim is None:
            return request
        what, target = condition.aim

        def measure(characters: int) -> int:
            if tokens := self._oracle and self._oracle.tokens(request.filled(characters)):
                rows = [at for at, token in enumerate(tokens) if token == IMAGE]
                return rows[len(rows) // 2] if what == "picture" and rows else len(tokens)
            if characters not in self._lengths:
                heard = self.bench.asker.ask(replace(request.filled(characters), max_tokens=1))
                self._lengths[characters] = heard.reply.prompt_tokens or characters // 4
            return self._lengths[characters]

        size, bare = min(800, (self._limit or 1600) // 2), measure(0)
        for _ in range(5 if self._oracle and self._oracle.tokens(request) else 1):
            if size and (reached := measure(size)) != target:
                size = max(round(size * (target - bare) / max(reached - bare, 1)), 0)
        return request.filled(size if self._oracle else size * 19 // 20)
