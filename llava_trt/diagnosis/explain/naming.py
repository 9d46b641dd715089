"""The search as a step of a diagnosis: when it runs, and what it adds to the measurements."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from llava_trt.backends.hf.runtime import running
from llava_trt.diagnosis.checks.encoder import place_conditions
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explain import faint
from llava_trt.diagnosis.explain.changes import Change, Changes, Entry, names
from llava_trt.diagnosis.explain.clues import clues_in
from llava_trt.diagnosis.explain.derived.settings import set_in_config
from llava_trt.diagnosis.explain.handout import exhibits
from llava_trt.diagnosis.explain.handout.files import handout
from llava_trt.diagnosis.explain.inquiry import Inquiry
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.explain.proof import Proof, without
from llava_trt.diagnosis.explain.search import OtherResizer
from llava_trt.diagnosis.explore.probes import Probe
from llava_trt.diagnosis.measurements import Accepted, Bug, Reproduction, SearchResult
from llava_trt.diagnosis.recording.sides import Unavailable, torch_model
from llava_trt.progress import progress
from llava_trt.requests.cases import Case, by_kind
from llava_trt.requests.questions import Index

SEARCH = "the search for the bug"
MOST_NEAR = 3
Result = TypeVar("Result")


def name_bugs(study: Study, seconds: float) -> dict[str, str]:
    """Returns the files that report and reproduce what was found."""
    place_conditions(study)
    return _with_observer(study, SEARCH, partial(_search, seconds=seconds)) or {}


def name_faint_bugs(study: Study) -> None:
    _with_observer(study, faint.WHAT, lambda observer, _rows: faint.look(observer))


def _with_observer(study: Study, what: str, work: Callable[[Observer, list[Case]], Result]) -> Result | None:
    side, baseline = study.reference.side, study.baseline
    if study.reference.profile.facts.has_encoder:
        study.found.skip(f"{what}, whose changes are written for models without an encoder")
        return None
    answers_all = "requests" in study.subject.takes and study.answers
    rows = [case for case, answer in study.answers.items() if not answer.error] if answers_all else baseline.cases
    with suppress(Unavailable), side.condition(side.holder.get()) as reference, running(None):
        if not rows or torch_model(reference) is None or not hasattr(reference.pipeline.prompt, "processor"):
            raise Unavailable("")
        observer = Observer(study, reference)
        shortest = (min(kind, key=lambda case: baseline.answers[case].prompt_tokens or 0) for kind in by_kind(rows))
        if not all(map(observer.plain_model_agrees, shortest)):
            study.found.skip(f"{what}, since plain transformers does not give the reference's reply to these prompts")
            return None
        try:
            return work(observer, rows)
        except Exception as error:  # It runs models that we have never seen, and the diagnosis so far must not be lost.
            study.found.search = None
            study.found.skip(f"{what}, which failed ({type(error).__name__}: {error})")
            return None
    study.found.skip(f"{what}, which has to run the reference in transformers")
    return None


def _search(observer: Observer, rows: list[Case], seconds: float) -> dict[str, str]:
    study, start = observer.study, time.monotonic()
    with progress(f"Searching for the bug, for up to about {seconds:.0f} s"):
        inquiry, proof = _inquire(observer, rows, start + seconds)
        if inquiry.found_no_difference and study.found.faults and not study.floors.precision.is_narrow:
            inquiry.observer.look_closer()
            inquiry, proof = _inquire(inquiry.observer, rows, start + seconds)
        bugs = _bugs(inquiry, proof) if proof.needed else []
    if inquiry.observer is not observer:
        observer = inquiry.observer
        study.found.note("The search for the bug resized with torchvision, since that fits the engine.")
    kept = {name for rival in inquiry.search.rivals for name in names(rival)}
    study.found.search = SearchResult(
        bugs=bugs,
        whole=bool(bugs) and proof.whole and len(proof.needed) == len(names(proof.changes)),
        ruled_out=[] if inquiry.out_of_time or inquiry.search.cut_short else sorted(inquiry.search.tried - kept),
        near=_near_misses(inquiry, proof),
        out_of_time=inquiry.out_of_time,
        cut_short=inquiry.search.cut_short,
        requests=observer.requests,
        seconds=round(time.monotonic() - start, 1),
    )
    if accepted := tuple(
        one for one in proof.changes if one.entry.name in study.ignored and one.entry.name in proof.needed
    ):
        study.found.search.accepted = _accept(observer, accepted, rows)
    for bug in bugs:
        changes = accepted if bug.name in names(accepted) else proof.changes
        bug.conditions = _conditions_of(inquiry, changes, bug.name)
    return handout(inquiry, proof, bugs) if bugs else {}


def _inquire(observer: Observer, rows: list[Case], deadline: float) -> tuple[Inquiry, Proof]:
    inquiry = Inquiry(observer, rows, deadline - time.monotonic())
    try:
        return inquiry, inquiry.run()
    except OtherResizer:
        other = observer.with_other_resizer
        assert other
        other.requests = observer.requests
        return _inquire(other, rows, deadline)


def _conditions_of(inquiry: Inquiry, changes: Changes, name: str) -> list[str]:
    """Those whose failing request the changes reproduce, and would not without this bug."""
    asked, changed = {probe: seen for seen, probe in inquiry.probes.items()}, inquiry.changed

    def shows_it(probe: Probe) -> bool:
        seen = asked.get(probe) or inquiry.observer.observe(probe.case(0))
        clues = [clue for clue in clues_in(seen, "file") if clue.facet != "text"]
        fails_without = any(not changed.miss(without(changes, name), clue).passes for clue in clues)
        return fails_without and changed.reproduces(changes, seen)

    return [condition for condition, probe in inquiry.study.triggers.items() if shows_it(probe)]


def _near_misses(inquiry: Inquiry, proof: Proof) -> list[str]:
    unproved = [change for change in proof.changes or inquiry.search.best if change.entry.name not in proof.needed]
    sentences = [
        f"An engine that {one.description()} fits the first few requests, but was not shown to fit the others."
        for one in unproved
    ]
    for change, share in sorted(inquiry.search.near.items(), key=lambda pair: -pair[1]):
        sentences.append(f"An engine that {change.description()} explains {share:.0%} of a difference, but not all.")
    return sentences[:MOST_NEAR]


def _accept(observer: Observer, changes: Changes, rows: list[Case]) -> Accepted:
    """The reference takes these bugs on, and every row is judged again."""
    accepted = Accepted(names=names(changes), differing=[], deviating=[])
    with progress("Comparing again, with the bugs that you accept", len(rows)) as advance:
        for seen in map(observer.observe, rows):
            if not (holds := observer.changed.reproduces(changes, seen)):
                accepted.deviating.append(seen.case.index)
            if not observer.same_answer(changes, seen, holds):
                accepted.differing.append(seen.case.index)
            advance(1)
    return accepted


def _bugs(inquiry: Inquiry, proof: Proof) -> list[Bug]:
    observer, study = inquiry.observer, inquiry.study
    unused = proof.rows if len(proof.rows) > 2 else proof.rows | proof.probes
    same = [seen for seen in unused if observer.same_answer(proof.changes, seen, unused[seen])]
    reproduces = Reproduction(rows=len(same), of=len(unused), within_rounding=sum(unused.values()))
    flips = {flip.index for flip in study.found.flips}
    used = [seen for seen in map(observer.observe, inquiry.used) if observer.same_answer(proof.changes, seen)]
    explained = [seen for seen in same + used if seen.case in study.answers and seen.case.index in flips]
    bugs = []
    for name, needed in proof.needed.items():
        own, fewer = [change for change in proof.changes if change.entry.name == name], without(proof.changes, name)
        rivals = proof.rivals_of(name)
        bugs.append(
            Bug(
                name=name,
                stages=tuple(dict.fromkeys(stage for change in own + rivals for stage in change.entry.stages)),
                fix=" ".join(filter(None, [own[0].fix(), _in_own_terms(study, own[0].entry)])),
                reproduces=reproduces,
                probes=sum(proof.probes.values()),
                flips=[
                    seen.case.index
                    for seen in explained
                    if not fewer or not observer.same_answer(fewer, seen) or name == next(iter(proof.needed))
                ],
                **exhibits.in_words(proof, name, Change.description),
                restored=_restored(observer, proof, name, explained),
                **exhibits.side_by_side(observer, fewer, proof.changes, needed[-1].seen),
            )
        )
    _share_flips(bugs)
    return bugs


def _restored(observer: Observer, proof: Proof, name: str, explained: list[Observation]) -> list[Index] | None:
    """Transformers keeps the other bugs. None if the count depends on which of their possible values is true."""

    def comes_back(rest: Changes, seen: Observation) -> bool:
        case = seen.case
        own = observer.study.baseline.answers[case].text
        return not rest or case.outcome(observer.changed.reply(rest, seen)) == case.outcome(own)

    rests = {without(changes, name) for changes in (proof.changes, *proof.rivals) if name in names(changes)}
    first, *others = ([seen.case.index for seen in explained if comes_back(rest, seen)] for rest in rests)
    return first if all(other == first for other in others) else None


def _share_flips(bugs: list[Bug]) -> None:
    """The first bug keeps only those that no other accounts for."""
    others = {index for bug in bugs[1:] for index in bug.flips}
    bugs[0].flips = [index for index in bugs[0].flips if index not in others]


def _in_own_terms(study: Study, entry: Entry) -> str:
    topic = "config" if entry.apply is set_in_config else entry.stages[0]
    return "" if "pipeline" in study.subject.shows else study.advice(entry.name, study.advice(topic, ""))
