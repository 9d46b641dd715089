"""Another engine's judgement of a reply to one of our requests."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llava_trt.client.completion import IMAGE
from llava_trt.diagnosis.explore.asking import Asker, Heard, Refused, Spent
from llava_trt.diagnosis.explore.conditions import Condition
from llava_trt.diagnosis.explore.oracle import Oracle, Ruling
from llava_trt.diagnosis.explore.requests import Request
from llava_trt.diagnosis.explore.rules import CERTAIN, Reply, odds_gap, words
from llava_trt.diagnosis.explore.trials import Bench, Trial
from llava_trt.diagnosis.peer.party import Party
from llava_trt.diagnosis.peer.prompts import marked
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.wording import number

_LAST_TOKENS = 40
"""Our pictures stand just before a short question, so most of these are a picture's."""


class PeerOracle(Oracle):
    def __init__(self, reference: Party, noise: float, is_recorded_now: bool) -> None:
        self._reference, self._noise, self._is_recorded_now = reference, noise, is_recorded_now
        self.limit = reference.about.limit
        # A later run needs two failures to call a fault.
        self.least_versions = 2 if is_recorded_now else 1

    @property
    def why_not_shrunk(self) -> str:
        return "" if self._reference.subject else "a recording cannot answer a smaller one"

    def tokens(self, request: Request) -> list[int] | None:
        reply = self._reference.alone(case := request.case()).reply
        if not (reply and reply.prompt_tokens):
            return None
        shown = self._reference.prompt(case) if case.has_images else None
        rows = min(_LAST_TOKENS * case.has_images, reply.prompt_tokens)
        return (shown and marked(case, shown)) or [0] * (reply.prompt_tokens - rows) + [IMAGE] * rows

    def on_prompt(self, heard: Heard) -> Ruling | None:
        wanted, counted = self._reference.alone(heard.case).reply, heard.reply.prompt_tokens
        if not (wanted and wanted.prompt_tokens and counted) or counted == wanted.prompt_tokens:
            return None
        evidence = f"it counts {counted:,} prompt tokens where the reference has {wanted.prompt_tokens:,}"
        span: Any = ("prompt", "image", "preprocess", "splice") if heard.case.has_images else ("prompt",)
        return Ruling(CERTAIN, evidence, wanted, self._noise, span)

    def on_odds(self, heard: Heard) -> Ruling | None:
        if (wanted := self._reference.alone(heard.case).reply) is None:
            return None
        if (gap := odds_gap(heard.reply, wanted)) is None:
            return Ruling(0, "", wanted, self._noise) if words(wanted) == words(heard.reply) != "" else None
        evidence = f"its likeliest logits lie {number(gap)} from the reference's, where rounding gives "
        return Ruling(gap / self._noise, evidence + number(self._noise), wanted, self._noise)

    def with_odds(self, heard: Heard) -> Reply:
        return heard.reply._replace(steps=[])

    def does_the_same(self, failing: Sequence[Trial]) -> bool:
        def run(subject: Subject) -> dict[str, Any]:
            if self._is_recorded_now:
                return {"fails": True}
            bench = Bench(Asker(subject, None, math.inf), None, failing[0].noise or self._noise)
            with suppress(Refused, Spent):
                return {"fails": any(bench.run(trial.condition, trial.request).fails for trial in failing)}
            return {"fails": False}

        known = self._reference.remembered("fails", failing[0].condition.name, run)
        return bool(known and known["fails"])

    def takes(self, condition: Condition, request: Request) -> bool:
        def run(subject: Subject) -> dict[str, Any]:
            with suppress(Refused, Spent):
                Bench(Asker(subject, None, math.inf), None, self._noise).send(condition, request)
                return {"refused": False}
            return {"refused": True}

        known = self._reference.remembered("refused", condition.name, run)
        return not (known and known["refused"])
