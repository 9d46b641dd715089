"""Puts our requests to a subject, within a bound, and reads its replies for the rules."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from llava_trt.client.server import TOP_LOGPROBS
from llava_trt.diagnosis.explore.requests import Request, asking
from llava_trt.diagnosis.explore.rules import Reply, Step
from llava_trt.diagnosis.recording.failures import Failed, blame
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.errors import UserError
from llava_trt.numerics.metrics import log_softmax
from llava_trt.requests.cases import Case

STAGGER_SECONDS, HANG_UP_SECONDS = 0.03, 0.5
"""A request joins a batch that is running, and a server has time to notice that its client has gone."""
# Servers have defaults of their own for these, and no two agree on how top_k is turned off.
_NEUTRAL = {"top_p": 1, "top_k": 100, "min_p": 0, "repetition_penalty": 1}


class Spent(Exception):
    """No more requests may be sent."""


class Refused(Exception):
    """With the engine's own message."""


class Heard(NamedTuple):
    case: Case
    body: dict[str, Any]
    reply: Reply
    answer: Answer | None
    """None without a reference."""
    prompt_ids: list[int] | None


class Asker:
    def __init__(self, subject: Subject, runner: Runner | None, most: float) -> None:
        self.subject, self.most, self.sent = subject, most, 0
        self._runner, self._outages = runner, len(subject.lapses())
        self._neutral: Mapping[str, Any] | None = None

    @property
    def outage(self) -> str | None:
        return next(iter(self.subject.lapses()[self._outages :]), None)

    @property
    def neutral(self) -> Mapping[str, Any]:
        """Those that the subject takes. OpenAI's API has only the first."""
        if self._neutral is None:
            self._neutral = _NEUTRAL
            try:
                self.ask(asking("Hello", tokens=1, temperature=0))
            except Refused:
                self._neutral = {"top_p": 1}
        return self._neutral

    def ask(self, request: Request, beside: Sequence[Request] = (), plainly: bool = False) -> Heard:
        """`plainly` keeps to OpenAI's API, where the server's own dialect would show more."""
        plainly = plainly or bool(request.settings) or not (self._runner or request.started)
        queries = [self.query(one, "plain API" * plainly) for one in (*beside[:1], request, *beside[1:])]
        query, raw = list(zip(queries, self._send(queries), strict=True))[len(beside[:1])]
        if isinstance(raw, Exception):
            raise Refused(self._message(raw))
        answer = self._runner.read(query.case, request.max_tokens, raw) if self._runner and raw is not None else None
        if raw is None or (self._runner and (answer is None or answer.error)):
            raise Refused((answer and answer.error) or "it gave no reply")
        ids = None
        if self._runner and "input_ids" in self._runner.shows and not plainly:
            shown = self._runner.show("input_ids", query.case)[0]
            ids = shown["token_ids"] if shown.ok else None
        return Heard(query.case, self.subject.body(query), read_reply(raw, answer), answer, ids)

    def cancel(self, request: Request, moment: str) -> None:
        self._send([self.query(request, "cancelled", moment)])
        time.sleep(HANG_UP_SECONDS * ("pipeline" not in self.subject.shows))

    def query(self, request: Request, *variants: str) -> Query:
        settings = {**self.neutral, **request.settings} if "temperature" in request.settings else dict(request.settings)
        if "seed" in settings:
            settings["seed"] += 10 * (request.version or 0)
        case = request.case()
        if self.subject.nearest(conversation := case.conversation()) != conversation:
            raise Refused("it cannot continue a reply")
        variant = frozenset(filter(None, ["exploring", *variants]))
        return Query(case, max_new_tokens=request.max_tokens, settings=settings, variant=variant)

    def _send(self, queries: Sequence[Query]) -> list[Any]:
        if self.sent + len(queries) > self.most or self.outage:
            raise Spent
        self.sent += len(queries)

        def staggered() -> Iterator[Query]:
            for at, query in enumerate(queries):
                time.sleep(STAGGER_SECONDS * bool(at))
                yield query

        return list(self.subject.replies(staggered()))

    def _message(self, error: Exception) -> str:
        """An unusual request may be more than a plug-in was written for. A slip of our own still crashes."""
        ours = type(self.subject).__module__.partition(".")[0] == "llava_trt"
        if ours and not isinstance(error, Failed | UserError):
            raise error
        return str(error if isinstance(error, Failed | UserError) else blame(error, True))


def read_reply(raw: Mapping[str, Any], answer: Answer | None) -> Reply:
    steps, ids = [Step(*step) for step in raw.get("steps") or ()], answer.token_ids if answer else ()
    if raw.get("logits") is not None:
        for token, odds in zip(ids, log_softmax(np.asarray(raw["logits"], np.float32)), strict=False):
            top = np.argsort(-odds)[:TOP_LOGPROBS]
            steps.append(Step(f":{token}", float(odds[token]), [(f":{rival}", float(odds[rival])) for rival in top]))
    elif "steps" not in raw:
        for at, (chosen, listed) in enumerate(raw.get("odds") or ()):
            key = f":{ids[at]}" if at < len(ids) else ""
            steps.append(Step(key, chosen, [(key * (one == chosen), one) for one in sorted(listed, reverse=True)]))
    text = (raw.get("reasoning") or "") + raw["text"] if "steps" in raw or not answer else answer.text
    written = raw.get("reply_tokens") or len(ids) or None
    return Reply(text, raw.get("finish"), raw.get("prompt_tokens"), written, steps, bool(raw.get("reasoning")))
