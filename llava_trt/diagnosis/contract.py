"""The contract test for a plug-in's author: does the subject do what it declares?

A subject that ignored a given value would get its engine blamed for another stage's fault. The engine's own accuracy
is not judged here, so a quantised or faulty engine passes.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from llava_trt.diagnosis.arguments import Location, sort_arguments
from llava_trt.diagnosis.explore import pictures
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.failures import Slip
from llava_trt.diagnosis.recording.routes import PER_IMAGE, Flow, Values
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.stages import INPUT_POINTS, upstream
from llava_trt.diagnosis.subjects.protocol import INNER_VALUES, REPLY_VALUES, Subject
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.diagnosis.task import read_task
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.cases import Case, prompt_case

STEPS, SIDE = 3, 224
# Two of one length, so that either's values fit with the other's.
QUESTIONS = ("Describe picture 1", "Describe picture 2")
_MADE_LIKE = {"tower_layers": "tower_output"}
_REPLY_FIELDS = {"output_ids": "token_ids", "odds": "top"}


class _Breach(Exception):
    """Its message is for the author."""


def check_subject(subject: Subject, reference: Model | Location, **options: Any) -> list[str]:
    """A sentence for each way in which `subject` breaks the protocol, on a few requests of our own. Empty if none.

    `reference` is the checkpoint that it runs. `options` are those of `diagnose`, such as `tiling`.
    """
    if not isinstance(subject, Subject) or "requests" not in subject.takes:
        raise UserError("check_subject needs an instance of a llava_trt.Subject that takes 'requests'.")
    arguments = sort_arguments(subject, None, reference, None, options)
    with ExitStack() as stack:
        runner = Opener(arguments, read_task(None, QUESTIONS[0], (), None, arguments), stack).open().subject
        return _Contract(runner).breaches()


class _Contract:
    def __init__(self, subject: Runner) -> None:
        self._subject, side = subject, subject.reference.side
        reads_images = subject.reference.profile.reads_images
        drawing, square = ((image,) * reads_images for image in (pictures.at_size(SIDE), pictures.flat()))
        asked = [(drawing, QUESTIONS[0]), (square, QUESTIONS[0]), (drawing, QUESTIONS[1])]
        self._first, other_image, self._other_text = (
            Flow(prompt_case(Conversation((Message("user", (*images, text)),)), f"request {at}"), side)
            for at, (images, text) in enumerate(asked, 1)
        )
        self._other_image = other_image if reads_images else self._other_text
        self._absent = set() if reads_images else {*PER_IMAGE, "tower_layers"}
        self._forced = list(side.sure(language_steps.filler, STEPS)["token_ids"])
        self._case = self._first.case

    def breaches(self) -> list[str]:
        shows, takes = (abilities - self._absent for abilities in (self._subject.shows, self._subject.takes))
        names = [name for name in (*INPUT_POINTS, *INNER_VALUES) if name in shows] + ["reply"]
        found = list(self._each([(self._is_shown, name) for name in names]))
        if found:  # The rest would repeat these.
            return found
        pairs = [(point, name) for point in INPUT_POINTS if point in takes for name in names if _follows(name, point)]
        rules = (self._answers_each_query, self._emits_forced_ids, self._detokenizes, self._keeps_positions)
        return list(self._each([*((self._uses, *pair) for pair in pairs), *((rule,) for rule in rules)]))

    def _each(self, rules: Sequence[tuple[Any, ...]]) -> Iterator[str]:
        for rule, *details in rules:
            try:
                rule(*details)
            except (_Breach, Slip) as breach:
                yield str(breach)

    def _get(self, name: str, given: Values | None = None, again: bool = False, **details: Any) -> Record:
        subject = self._subject.under("again") if again else self._subject
        case = details.pop("case", self._case)
        if name == "reply":
            record = subject.reply(case, STEPS, given, **details)
        else:
            if name in INNER_VALUES and name not in _MADE_LIKE:
                details.setdefault("positions", [0, self._last(given)])
            (record,) = subject.show(name, case, given, **details)
        if not record.ok:
            call = "reply" if name == "reply" else f"show({name!r})"
            outcome = f"raises {record.error}" if record.error else "returns None"
            raise _Breach(f"{call} {outcome}" + (f", when it is given {', '.join(given)}." if given else "."))
        return record

    def _last(self, given: Values | None = None) -> int:
        """The last position that the subject's prompt is sure to have."""
        prompts = [self._first.prompt, *(self._get("input_ids") for _ in self._subject.shows & {"input_ids"})]
        return min(len(prompt["token_ids"]) for prompt in (prompts if given else prompts[-1:])) - 1

    def _is_shown(self, name: str) -> None:
        record, shows = self._get(name), self._subject.shows
        if name == "pixel_values":
            shape, wanted = record["values"].shape, self._first[name][0]["values"].shape
            if len(shape) != len(wanted) or shape[1] != wanted[1]:
                raise _Breach(f"Its pixel_values have shape {list(shape)}. Order the axes as in {list(wanted)}.")
        if name == "decoder_layers" and record["values"].shape[1] != 2:
            raise _Breach("Its decoder_layers do not have one row for each of query.positions.")
        if name != "reply":
            return
        promised = shows.intersection(REPLY_VALUES) - ({"odds"} if "logits" in shows else set())
        if missing := sorted(value for value in promised if _REPLY_FIELDS.get(value, value) not in record):
            raise _Breach(f"Its reply has no {missing[0]}. Add that, or take it out of `shows`.")
        if any(len(record[field]) > STEPS for field in ("token_ids", "top") if field in record):
            raise _Breach("Its reply is longer than query.max_new_tokens.")
        if {"prompt_tokens", "input_ids"} <= shows and record["prompt_tokens"] != self._last() + 1:
            raise _Breach("Its prompt_tokens is not the length of its input_ids. Give an id for each image row too.")

    def _uses(self, point: str, name: str) -> None:
        """With only the value at `point` taken from another request, `name` must change."""
        other = self._other_text if point in ("input_ids", "text_embeds") else self._other_image
        # Tokens and image rows come from one side, as the two may cut other tiles.
        beside = () if point == "rgb" else (at for at in INPUT_POINTS if not _follows(at, point))
        same = self._first.at([point, *(at for at in beside if at in self._subject.takes - self._absent)])
        changed = same | other.at([point])
        before = self._get(name, same)
        if _gap(before, self._get(name, changed)) > 2 * _gap(before, self._get(name, same, again=True)):
            return
        if not _gap(self._get(name), self._get(name, case=other.case)):
            raise _Breach(f"Cannot tell whether its {name} uses a given {point}, as two requests give the same {name}.")
        raise _Breach(f"Its {name} ignores query.given[{point!r}]. Use that, or take it out of `takes`.")

    def _answers_each_query(self) -> None:
        cases: list[Case] = [self._case, self._other_image.case, self._case]
        try:
            answers = list(self._subject.survey(cases, lambda _: STEPS))
        except ValueError:
            raise _Breach("replies does not yield once for each query.") from None
        if bad := [answer.error if answer else "None" for answer in answers if not answer or answer.error]:
            raise _Breach(f"replies yields {bad[0]} for a request that reply answers.")

    def _emits_forced_ids(self) -> None:
        if "forced_ids" not in self._subject.takes:
            return
        reply = self._get("reply", forced_ids=self._forced)
        if "token_ids" not in reply or reply["token_ids"] != self._forced:
            raise _Breach("Its output_ids are not query.forced_ids. Emit those, or take forced_ids out of `takes`.")

    def _detokenizes(self) -> None:
        if "output_ids" not in self._subject.takes:
            return
        short, long = (self._subject.text(self._case, Record({"token_ids": self._forced * n})) for n in (1, 2))
        if not (short.ok and long.ok and len(short["text"]) < len(long["text"])):
            raise _Breach("show('text') does not decode query.given['output_ids'].")

    def _keeps_positions(self) -> None:
        """Position p is the row that chooses token p + 1, in the prompt followed by the forced tokens."""
        if not {"prompt_logits", "logits", "input_ids"} <= self._subject.shows:
            return
        reply, last = self._get("reply"), self._last()
        near = [last - 1, last, last + 1]
        rows = self._get("prompt_logits", positions=near, forced_ids=[*reply["token_ids"][:1], *self._forced])["logits"]
        if np.abs(rows - reply["logits"][0]).max(axis=-1).argmin() != 1:
            raise _Breach("Its prompt_logits at the prompt's last position are not its reply's first logits.")


def _follows(name: str, point: str) -> bool:
    """Whether other values at `point` must change `name`. Token ids depend on an image's size alone."""
    like = _MADE_LIKE.get(name, name if name in INPUT_POINTS else "logits")
    return point in upstream(like)[0][:-1] and not (name in ("input_ids", "text_embeds") and point in PER_IMAGE)


def _gap(first: Record, second: Record) -> float:
    """The largest change in its numbers. Where it has none, whether anything changed."""
    for field in ("values", "logits", "top"):
        if field in first and field in second:
            # A reply's later rows follow its own tokens, which may part by chance.
            rows = slice(1) if "positions" not in first and field != "values" else slice(None)
            ours, theirs = (np.asarray(record[field][rows], float) for record in (first, second))
            return float(np.abs(ours - theirs).max()) if ours.shape == theirs.shape else math.inf
    return float(first.digest != second.digest)
