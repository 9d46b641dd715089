"""Puts queries to a subject and stores what it shows, so that the checks see records whatever the subject is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.choosing import ends_as_set
from llava_trt.diagnosis.recording.failures import Failed, blame
from llava_trt.diagnosis.recording.routes import PER_IMAGE, Values
from llava_trt.diagnosis.recording.survey import Answer, greedy, logit_numbers
from llava_trt.diagnosis.recording.traces import Record, Store
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.stages import LINKS, Span, in_order, span_of, upstream
from llava_trt.diagnosis.subjects import values
from llava_trt.diagnosis.subjects.overlap import Overlap
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.dtypes import Array
from llava_trt.engine.plan import fingerprint
from llava_trt.errors import UserError
from llava_trt.language.request import LanguageLimits, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.multiple_choice.letters import first_word, letter_logprobs
from llava_trt.prompt.conversation import Prompt
from llava_trt.requests.cases import Case

# What lies just before each value that is not a point of the table.
_MADE_LIKE = {"tower_layers": "tower_output"}
_FIELDS = {"input_ids": "token_ids", "output_ids": "token_ids"}


class _Given(Mapping[str, Any]):
    """Records as plain values. A tensor is read only if the subject asks for it."""

    def __init__(self, records: Values) -> None:
        self._records = records

    def __getitem__(self, point: str) -> Any:
        found = [record[_FIELDS.get(point, "values")] for record in self._records[point]]
        return found if point in PER_IMAGE else found[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


@dataclass(frozen=True)
class Runner:
    subject: Subject
    reference: Reference
    scratch: Store
    overlap: Overlap = field(default_factory=Overlap)
    variant: frozenset[str] = frozenset()
    lacks: frozenset[str] = frozenset()
    """What the subject shows only for other requests than those in hand."""
    drops_alpha: bool = False
    _known: dict[str, list[Record]] = field(default_factory=dict)
    _raised: list[str] = field(default_factory=list)

    @property
    def lapses(self) -> list[str]:
        """Why requests failed, unless the subject refused them. With any, it cannot pass."""
        return [*self.subject.lapses(), *self._raised]

    @property
    def shows(self) -> frozenset[str]:
        return frozenset(self.subject.shows) - self.overlap.unshown - self.lacks - self._absent

    @property
    def takes(self) -> frozenset[str]:
        return frozenset(self.subject.takes) - self.overlap.untaken - self._absent

    @property
    def _absent(self) -> set[str]:
        return set() if self.reference.profile.facts.has_encoder else {"encoder_output"}

    @property
    def visible(self) -> frozenset[str]:
        return self.shows | self.takes

    def span_of(self, point: str, visible: frozenset[str]) -> Span:
        """With the encoder, if the model has one that is hidden."""
        hidden = "encoder_output" in upstream(point, visible)[0] and not self._absent
        return in_order([*span_of(point, visible), *(("encoder",) if hidden else ())])

    def under(self, *variants: str) -> "Runner":
        """Its queries are put afresh."""
        return replace(self, variant=self.variant.union(variants))

    def show(self, point: str, case: Case, given: Values | None = None, **details: Any) -> list[Record]:
        """`details` are further fields of the query."""
        if point in PER_IMAGE and not case.conversation().images:
            return []
        query = self._query(point, case, given or {}, **details)
        read = partial(values.Reader(self.reference, case).at, point, positions=query.positions)
        records = self._ask(point, query, partial(self.subject.show, point), read)
        if point == "input_ids" and "pixel_values" in self.overlap.unshown and records[0].ok:
            # A side that runs in one piece has extras of another kind, so the reference keeps its own.
            return [Record(values.Reader(self.reference, case).prompt(records[0]["token_ids"]))]
        return records

    def reply(self, case: Case, budget: int, given: Values | None = None, **details: Any) -> Record:
        """Alone and uncached."""
        query = self._query("logits", case, given or {}, max_new_tokens=budget, **details)
        read = values.Reader(self.reference, case).reply
        return self._ask("reply", query, self.subject.reply, lambda reply: [read(reply, budget)])[0]

    def text(self, case: Case, reply: Record, sampling: Sampling | None = None) -> Record:
        """By the subject's own detokeniser, if it shows any text."""
        if not reply.ok or "text" in reply:
            return reply
        if "output_ids" in self.takes and "token_ids" in reply:
            given = {"output_ids": [Record({"token_ids": list(reply["token_ids"])})]}
            query = self._query("text", case, given, sampling=sampling)
            return self._ask("text", query, partial(self.subject.show, "text"), lambda text: [{"text": str(text)}])[0]
        text = self.reference.text_of(reply["token_ids"]) if "token_ids" in reply else None
        return Record(unavailable=True) if text is None else Record({"text": text})

    def answer(self, case: Case, budget: int, given: Values | None = None) -> Answer | None:
        """A reply alone, as a row of the survey. None if it shows none."""
        return self._answer(case, budget, self.reply(case, budget, given))

    def survey(self, cases: Sequence[Case], budget_of: Callable[[Case], int]) -> Iterator[Answer | None]:
        queries = [Query(case, max_new_tokens=budget_of(case)) for case in cases]
        for case, reply in zip(cases, self.subject.replies(queries), strict=True):
            if isinstance(reply, Exception):
                yield Answer(error=self._failure(reply))
            elif reply is None or isinstance(reply, Answer):
                yield reply
            else:
                yield self.read(case, budget_of(case), reply)

    def read(self, case: Case, budget: int, reply: Any) -> Answer | None:
        """What the subject's `replies` gave."""
        return self._answer(case, budget, Record(values.Reader(self.reference, case).reply(reply, budget)))

    def _query(self, point: str, case: Case, given: Values, **details: Any) -> Query:
        """The subject is shown only the nearest of the given values: earlier ones could not change the result."""
        like = _MADE_LIKE.get(point, point if point in LINKS else "logits")
        before = upstream(like)[0][:-1]
        records = {name: found for name, found in given.items() if name in before and name in self.takes}
        nearest = {name: records[name] for name in upstream(like, records)[1]}
        return Query(case, _Given(nearest), records=records, variant=self.variant, **details)

    def _ask(
        self, name: str, query: Query, ask: Callable[[Query], Any], read: Callable[[Any], list[dict[str, Any]]]
    ) -> list[Record]:
        images = query.case.conversation().images
        per_image = name in PER_IMAGE and "requests" in self.takes
        if lacking := [record for records in query.records.values() for record in records if not record.ok]:
            absent = Record(blocked=not lacking[0].unavailable, unavailable=lacking[0].unavailable)
            return [absent] * (len(images) if name in PER_IMAGE else 1)
        request = [file.digest for file in images] if per_image else [query.case.digest, query.index]
        digests = {point: [record.digest for record in records] for point, records in query.records.items()}
        details = (query.max_new_tokens, query.forced_ids, query.positions, query.sampling, sorted(self.variant))
        key = fingerprint(name, request, digests, details)
        if key not in self._known:
            try:
                value = ask(query)
            except Exception as error:
                value = Record(error=self._failure(error), unavailable="pipeline" not in self.shows)
            value = Record(unavailable=True) if value is None else value
            if isinstance(value, Record):
                value = [value] * (len(images) if name in PER_IMAGE else 1)
            if not (isinstance(value, list) and value and isinstance(value[0], Record)):
                value = [self.scratch.put(f"shown-{key}-{at}", fields) for at, fields in enumerate(read(value))]
            self._known[key] = value
        return self._known[key]

    def _failure(self, error: Exception) -> str:
        """Raises whatever is not the engine's failure. Our own subjects report those as `Failed`."""
        callers = type(self.subject).__module__.partition(".")[0] != "llava_trt"
        blamed = blame(error, callers) if callers and not isinstance(error, UserError) else error
        if isinstance(blamed, Failed):
            self._raised.extend([str(blamed)] * callers)
            return str(blamed)
        raise blamed

    def _answer(self, case: Case, budget: int, reply: Record) -> Answer | None:
        text = self.text(case, reply)
        if not text.ok:
            return Answer(error=text.error or "an earlier stage failed") if text.error or text.blocked else None
        known = {name: reply[name] for name in Answer.model_fields if name in reply}
        # A pipeline's survey has these already, and here they would load the reference in its place.
        if "logits" in reply and "pipeline" not in self.shows:
            known |= self._from_logits(case, budget, reply)
        return Answer(**known | {"text": text["text"]})

    def rules(self, prompt: Record, budget: int, logits: Array) -> tuple[LanguageRequest, LanguageLimits]:
        """To replay its choice of tokens by. Its settings are unknown, so it is held to the checkpoint's."""
        profile = self.reference.profile
        seen = [(profile.placeholder_id or 0) if token < 0 else token for token in prompt["token_ids"]]
        request = LanguageRequest(Prompt(tuple(seen)), logits[:0], greedy(profile.sampling, budget))
        length = self.subject.max_seq_len or profile.max_positions
        return request, LanguageLimits(length, 1, 0, logits.shape[-1], profile.facts.decoder_start)

    def _from_logits(self, case: Case, budget: int, reply: Record) -> dict[str, Any]:
        side, logits = self.reference.side, reply["logits"]
        prompt, token_ids = self.reference.prompt_of(case), reply["token_ids"]
        if not prompt.ok:
            return {}
        request, limits = self.rules(prompt, budget, logits)
        numbers = logit_numbers(request, limits, token_ids, logits)
        if "output_ids" in self.subject.shows_for(case):
            numbers["ends_as_set"] = ends_as_set(request, limits, token_ids, stopped=True)
        letters, spelt = side.run(input_steps.letter_ids), side.run(input_steps.spell, token_ids[:8])
        if case.row.options and letters.ok and spelt.ok:
            numbers["letters"] = letter_logprobs(logits[first_word(spelt["texts"])], letters.fields, case.row.options)
        return numbers
