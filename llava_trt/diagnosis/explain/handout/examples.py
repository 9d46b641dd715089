"""Requests on which the script shows each proved change: our own where one does, and else the user's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice

from llava_trt.diagnosis.explain.changed import ChangedReference
from llava_trt.diagnosis.explain.changes import Change, Changes
from llava_trt.diagnosis.explain.clues import clues_in
from llava_trt.diagnosis.explain.inquiry import MOST_REQUESTS, Inquiry
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.explain.proof import Proof, calls_for
from llava_trt.diagnosis.explore import probes

STALE = "stale-image"
MOST_ROWS, MOST_EARLIER = 12, 8


@dataclass
class Examples:
    changed: ChangedReference
    changes: Changes
    """What the script applies."""
    earlier: list[bytes] = field(default_factory=list)
    """The pictures that the engine was sent before, if the bug needs them."""
    showing: dict[Change, Observation] = field(default_factory=dict)
    """By the change as it was proved."""

    @property
    def requests(self) -> list[Observation]:
        return list(dict.fromkeys(self.showing.values()))


def own_examples(inquiry: Inquiry, proof: Proof) -> Examples:
    observer, asks = inquiry.observer, "requests" in inquiry.study.subject.takes
    # With our own pictures sent one by one, the one that a cache keeps is the first.
    applied = {change: change.but(nth=0) if change.entry.name == STALE else change for change in proof.changes}
    examples, pair = Examples(observer.changed, tuple(applied.values())), list[Observation]()
    if STALE in proof.needed and asks and observer.requests + 2 <= MOST_REQUESTS:
        pair = [observer.observe(probe.case(0)) for probe in probes.SAME_SIZE]
        examples.earlier = [pair[0].case.conversation().images[0].data]
    if any(change.entry.name == STALE for change in proof.changes):
        examples.changed = observer.changed_after(examples.earlier)
    # The later a probe was asked, the more kinds of bug it can show at once.
    asked = [seen for seen, probe in reversed(inquiry.probes.items()) if probe.frame is None]
    wanted = {change: own for change, own in applied.items() if change.entry.name in proof.needed}
    _find(examples, wanted, chain(pair[1:], asked, _more_of_our_own(inquiry, proof) if asks else ()))
    examples.changes = tuple(own for change, own in applied.items() if is_public(change, examples))
    return examples


def is_public(change: Change, own: Examples) -> bool:
    """Text that one of our own requests calls for cannot be the user's."""
    return not change.entry.quotes or change in own.showing


def users_examples(inquiry: Inquiry, proof: Proof, own: Examples) -> Examples:
    """For the changes that our own requests do not show."""
    observer, examples = inquiry.observer, Examples(inquiry.changed, proof.changes)
    left = [change for change in proof.changes if change.entry.name in proof.needed and change not in own.showing]
    flipped = [seen for seen, passed in proof.rows.items() if passed and seen.case in inquiry.study.flipped]
    candidates = [
        *flipped[:MOST_ROWS],
        *(clue.seen for clue in [*chain(*proof.needed.values()), *inquiry.search.telling]),
    ]
    _find(examples, {change: change for change in left}, dict.fromkeys(candidates))
    if any(change.entry.name == STALE for change in proof.changes):
        examples.earlier = _earlier_pictures(observer, examples.requests)
    return examples


def _more_of_our_own(inquiry: Inquiry, proof: Proof) -> Iterator[Observation]:
    """The search stops asking once it has the bug, and never asks in the shape of the user's requests."""
    observer, asked = inquiry.observer, {seen.case.digest for seen in inquiry.probes}
    yield from (observer.observe(case) for (probe, _), case in observer.twins.items() if probe.frame is None)
    cases = list(map(probes.stand_in, [*(clues[-1].seen.case for clues in proof.needed.values()), inquiry.used[0]]))
    if any(case.conversation().images for case in cases):
        cases += [probe.case(0) for probe in probes.disguises(inquiry.study.subject.drops_alpha)]
    cases += [probe.case(0) for probe in inquiry.ladder() if probe.frame is None]
    for case in cases:
        if case.digest not in asked and observer.requests < MOST_REQUESTS:
            asked.add(case.digest)
            yield observer.observe(case)


def _find(examples: Examples, wanted: dict[Change, Change], candidates: Iterable[Observation]) -> None:
    """`wanted` leads from each proved change to the one that the script applies."""
    changed, changes = examples.changed, examples.changes

    @cache
    def printed(changes: Changes, seen: Observation) -> tuple[str, int, float]:
        return changed.reply(changes, seen), *changed.opening(changes, seen)

    def shows(seen: Observation, change: Change) -> bool:
        fewer = tuple(other for other in changes if other != change)
        clues = (clue for clue in clues_in(seen, "file") if changed.miss(changes, clue).passes)
        needed = any(calls_for(changed, changes, fewer, clue) for clue in clues)
        return needed and all(printed(changes, seen) != printed(others, seen) for others in (fewer, ()))

    # The next candidate may cost a request, so it is not drawn unless it is needed.
    candidates = iter(candidates)
    while (left := [change for change in wanted if change not in examples.showing]) and (
        seen := next(candidates, None)
    ):
        examples.showing |= {change: seen for change in left if shows(seen, wanted[change])}


def _earlier_pictures(observer: Observer, requests: list[Observation]) -> list[bytes]:
    """The first few of all, and the first few of each size that the requests hold, in the order they were sent."""
    with observer.changed.run(()) as run:
        sizes = {run.open(image.data).size for seen in requests for image in seen.case.conversation().images}
        kept = set(range(min(MOST_EARLIER, len(run.earlier)))) if requests else set()
        for size in sizes:
            kept.update(islice((at for at, old in enumerate(run.earlier) if run.open(old).size == size), MOST_EARLIER))
        return [run.earlier[at] for at in sorted(kept)]
