"""One of the two sides: an engine that runs, a recording of one, or an engine that is being recorded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llava_trt.client.completion import PromptIds
from llava_trt.diagnosis.explore.asking import read_reply
from llava_trt.diagnosis.explore.rules import Reply
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.traces import Record, Store
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.engine.plan import fingerprint
from llava_trt.errors import validated
from llava_trt.options import DType, Frozen
from llava_trt.progress import progress
from llava_trt.requests.cases import Case

NOT_RECORDED = "it is not in the recording"
_KEPT = ("text", "reasoning", "finish", "prompt_tokens", "reply_tokens", "steps")


class About(Frozen):
    name: str
    label: str
    dtype: DType | None
    rounds_activations: bool
    limit: int | None


class Said(NamedTuple):
    reply: Reply | None
    error: str = ""


class Party:
    def __init__(self, subject: Subject | None, store: Store) -> None:
        """With no subject, only what `store` holds is known."""
        self.subject, self._store = subject, store
        self.about = validated(About, self.remembered("about", [], _about) or {}, f"field in {store.folder}:")

    def remembered(self, what: str, key: Any, make: Callable[[Subject], dict[str, Any]]) -> dict[str, Any] | None:
        name = f"{what}-{fingerprint(key)}"
        record = self._store.get(name) or (self.subject and self._store.put(name, make(self.subject)))
        return dict(record.fields) if record else None

    def together(self, cases: Sequence[Case], label: str) -> dict[Case, Said]:
        """As it runs in use: batched, and with its caches on."""
        replies, said = self.subject.replies(map(_query, cases)) if self.subject else iter(cases), {}
        with progress(label, len(cases), counts=True) as advance:
            for case, raw in zip(cases, replies, strict=True):
                name = f"together-{fingerprint(_key(case))}"
                record = self._store.put(name, _kept(raw)) if self.subject else self._store.get(name)
                said[case] = _said(dict(record.fields) if record else None)
                advance(1)
        return said

    def alone(self, case: Case) -> Said:
        return _said(self.remembered("alone", _key(case), lambda one: _kept(*one.replies([_query(case)]))))

    def prompt(self, case: Case) -> PromptIds | None:
        def show(subject: Subject) -> dict[str, Any]:
            shown = "input_ids" in subject.shows and subject.show("input_ids", _query(case))
            return vars(shown) if shown else {}

        fields = self.remembered("prompt", case.digest, show)
        return PromptIds(tuple(fields["token_ids"]), fields["hidden_rows"]) if fields else None

    def can(self, verb: str, point: str) -> bool:
        return self.subject is not None and point in getattr(self.subject, verb)

    def embeddings(self, case: Case) -> Any:
        return self.subject.show("inputs_embeds", _query(case)) if self.subject else None

    def given(self, case: Case, point: str, value: Any) -> Reply | None:
        """Its reply with this value in place of its own. None if it cannot be asked so."""
        if self.subject is None or value is None or not self.can("takes", point):
            return None
        return _said(_kept(*self.subject.replies([_query(case, {point: value})]))).reply

    def spell(self, token: int) -> str | None:
        spell = getattr(self.subject, "spell", None)
        return spell(token) if spell else None


def _about(subject: Subject) -> dict[str, Any]:
    fields = {name: getattr(subject, name) for name in About.model_fields if name != "limit"}
    return fields | {"limit": subject.max_seq_len or getattr(subject, "stated_limit", None)}


def _query(case: Case, given: dict[str, Any] | None = None) -> Query:
    return Query(
        case, given or {}, case.max_new_tokens or 1, variant=frozenset({"exploring"} if case.index == "probe" else ())
    )


def _key(case: Case) -> list[Any]:
    return [case.digest, case.max_new_tokens]


def _kept(raw: Any) -> dict[str, Any]:
    if isinstance(raw, Exception) and not isinstance(raw, Failed):
        raise raw
    if isinstance(raw, Failed | Record):
        return {"error": raw.obstacle if isinstance(raw, Record) else str(raw)}
    return {name: raw.get(name) for name in _KEPT}


def _said(fields: dict[str, Any] | None) -> Said:
    if fields is None or "error" in fields:
        return Said(None, fields["error"] if fields else NOT_RECORDED)
    return Said(read_reply(fields, None))
