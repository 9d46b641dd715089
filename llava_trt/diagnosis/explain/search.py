"""The search for sets of changes that reproduce one clue after another."""

import heapq
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations

import numpy as np

from llava_trt.diagnosis.explain.changes import Change, Changes, Entry, Scene, names
from llava_trt.diagnosis.explain.clues import ALIKE, BROKEN, FAR, Clue, Miss
from llava_trt.diagnosis.explain.fitting import fitted
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.dtypes import Array

MOST_BUGS, MOST_CHANGES = 3, 6
SOLVED = 0.6
"""The most of the tolerance that a change may leave, so that other requests will still lie within all of it."""
KEPT = 12
FITTED, PAIRED = 4, 6
NEAR = 0.5
"""A change that takes away this share of a difference is worth a mention."""
PROMISING, CLOSE = 0.7, 0.25
MOST_PASSES, MOST_ROUNDS = 600, 24
"""For one clue."""
_BEFORE = {
    "input_ids": {"image", "preprocess", "prompt", "vision"},
    "pixel_values": {"image", "preprocess"},
    "image_embeds": {"image", "preprocess", "vision", "projector", "splice"},
}


class OutOfTime(Exception):
    pass


class OtherResizer(Exception):
    """Some changes reproduce a clue only if transformers resizes with torchvision."""


class Search:
    def __init__(self, observer: Observer, deadline: float, spare: float) -> None:
        """Once a clue is reproduced, the search for rivals may take `spare` seconds."""
        self.changed, self.entries, self.deadline, self._spare = observer.changed, observer.entries, deadline, spare
        self._observer = observer
        self.near: dict[Change, float] = {}
        """For the clues that were not reproduced, the change that came closest, and how much it took away."""
        self.rivals: list[Changes] = [()]
        """The sets that reproduce every clue so far, the simplest first."""
        self.clues: list[Clue] = []
        self.telling: list[Clue] = []
        """Those that called for a change."""
        self.tried: set[str] = set()
        self.cut_short = False
        """A change was taken before all its rivals had been tried."""
        self._misses: dict[Changes, Miss] = {}
        """Of the candidates for the clue in hand."""

    @property
    def best(self) -> Changes:
        return self.rivals[0]

    def holds(self, clue: Clue) -> bool:
        """Whether a set in hand reproduces it. If so, the sets that do not are dropped."""
        if survivors := [changes for changes in self.rivals if self._passes(changes, clue)]:
            self.rivals = survivors
            self.clues.append(clue)
        return bool(survivors)

    def solve(self, clue: Clue) -> bool:
        """Add or revise changes until the clue is reproduced too."""
        start, self._misses = self.miss(self.best, clue), {}
        bar = SOLVED if start.gap else min(SOLVED, start.size / clue.shrink)
        self._doubt_resizer(self.best, clue)
        try:
            return any(self._settles(candidates, clue, bar) for candidates in self._rounds(clue))
        finally:
            added = {one: miss for one, miss in self._misses.items() if one[:-1] == self.best and not miss.gap}
            if clue not in self.clues and added and start.size < FAR and not start.gap:
                closest = min(added, key=lambda changes: added[changes].size)
                if (share := 1 - added[closest].size / start.size) >= NEAR:
                    self.near[closest[-1]] = share

    def _settles(self, candidates: Iterable[Changes], clue: Clue, bar: float) -> bool:
        solved, until = dict[Changes, float](), math.inf
        try:
            for one in filter(self._keeps_plainest, candidates):
                miss = self.miss(one, clue)
                if miss.rank >= self.miss(self.best, clue).rank or self._keeps_earlier(one):
                    self._misses[one] = miss
                    if not miss.gap and miss.size <= bar:
                        solved[one], until = miss.size, min(until, time.monotonic() + self._spare)
                    elif not solved and miss.size < CLOSE * self.miss(self.best, clue).size:
                        self._doubt_resizer(one, clue)
                if time.monotonic() > until:
                    raise OutOfTime
        except OutOfTime:
            if not solved:
                raise
            self.cut_short = True
        if solved:
            self.clues.append(clue)
            self.telling.append(clue)
            least = min(solved.values())
            closest = [one for one in solved if not clue.has_odds or solved[one] <= math.hypot(least, ALIKE)]
            as_good = {self._pruned(one): one not in closest for one in solved if solved[one] <= 2 * least + bar / 4}
            self.rivals = _varied(sorted(as_good, key=lambda one: (len(one), as_good[one], *self._complexity(one))))
        return bool(solved)

    def _doubt_resizer(self, changes: Changes, clue: Clue) -> None:
        sees_pixels = clue.seen.case.has_images and (clue.has_odds or clue.facet == "image_embeds")
        if sees_pixels and (other := self._observer.with_other_resizer):
            miss, own = other.changed.miss(changes, clue), self.miss(changes, clue)
            if not miss.gap and miss.size <= min(SOLVED, own.size / clue.shrink):
                raise OtherResizer

    def _complexity(self, changes: Changes) -> tuple[int, list[int]]:
        """A setting comes first, as it gives the exact fix."""
        places = [self.entries.index(change.entry) for change in changes]
        return sum(change.entry.about is None for change in changes), places

    def miss(self, changes: Changes, clue: Clue) -> Miss:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        return self.changed.miss(changes, clue)

    def _passes(self, changes: Changes, clue: Clue) -> bool:
        return not self.changed.gap(changes, clue) and self.miss(changes, clue).passes

    def _keeps_plainest(self, changes: Changes) -> bool:
        """Most wrong guesses fall here, and those of the decoder before the tower has to run."""
        pictured = [clue.seen for clue in self.clues if clue.seen.case.has_images]
        return all(
            self._passes(changes, clue) for clue in self.clues if clue.seen in pictured[:1] or clue.seen not in pictured
        )

    def _keeps_earlier(self, changes: Changes) -> bool:
        return all(self._passes(changes, clue) for clue in self.clues)

    def _pruned(self, changes: Changes) -> Changes:
        """It takes a few passes at most, so it runs even when the time is up."""
        for change in changes:
            fewer = _without(changes, change)
            if all(self.changed.miss(fewer, clue).passes for clue in reversed(self.clues)):
                return self._pruned(fewer)
        return changes

    def _rounds(self, clue: Clue) -> Iterator[Iterable[Changes]]:
        """Ever less likely candidates."""
        entries, near_misses = [entry for entry in self.entries if _bears_on(entry, clue)], self._misses
        reached = self.miss(self.best, clue)
        if (
            clue.facet == "input_ids"
            and reached is not BROKEN
            and self.changed.has_shown_image_rows(self.best, clue.seen)
        ):
            entries = [entry for entry in entries if "prompt" in entry.stages]
        # A change to the decoder's weights would have spoilt the words before.
        spoils = clue.level != "words" and any(one.facet == "odds" for one in self.clues)
        rare = [entry for entry in entries if entry.tier and not (spoils and entry.level == "words")]
        entries = [entry for entry in entries if not entry.tier]
        near = [entry for entry in entries if _is_near(entry, clue) or (entry.stacks and reached.gap)]
        far = [entry for entry in entries if entry not in near]
        expanded = list[Changes]()

        def unexpanded() -> Changes | None:
            """Sets that miss by the very same amount are the same to this clue."""
            done = {self.miss(changes, clue).rank for changes in [self.best, *expanded]}
            left = [one for one, miss in near_misses.items() if miss.rank not in done and miss is not BROKEN]
            return min(left, key=lambda changes: near_misses[changes].rank, default=None)

        yield self._extended(self.best, near, clue)
        for change in self.best:
            alike = [one for one in [*far, *rare] if one.tier < 2 and change.entry.stages[0] in one.stages]
            own = [*near, *alike]
            yield self._extended(_without(self.best, change), own, clue)
        yield self._fits(near_misses, clue, 1)
        for rival in _varied(self.rivals)[1:3]:
            yield self._extended(rival, near, clue)
        yield self._extended(self.best, far, clue)
        yield self._extended(self.best, [entry for entry in rare if entry.tier == 1], clue)
        yield self._fits(near_misses, clue)
        yield self._pairs(near_misses, clue)
        while (closest := unexpanded()) is not None and _promising(near_misses[closest], reached):
            reached = near_misses[closest]
            expanded.append(closest)
            yield self._extended(closest, near, clue)
        singles = [entry for entry in rare if entry.tier == 2]
        yield self._extended(self.best, singles, clue)
        yield self._fits({one: miss for one, miss in near_misses.items() if one and one[-1].entry in singles}, clue)
        last_pass = self.changed.passes + MOST_PASSES
        # Removing one of two bugs can leave the distance as large as before, or larger.
        yield self._extended(self.best, near, clue, slack=1)
        expanded.clear()
        for _ in range(MOST_ROUNDS):
            if self.changed.passes > last_pass or (closest := unexpanded()) is None:
                return
            expanded.append(closest)
            yield self._extended(closest, near, clue)
            if len(expanded) <= 3:
                yield self._extended(closest, far, clue)
                yield self._fits({one: miss for one, miss in near_misses.items() if one[:-1] == closest}, clue)

    def _extended(self, changes: Changes, entries: list[Entry], clue: Clue, slack: int = 0) -> Iterator[Changes]:
        """With one more change. Each entry gets one pass, and further passes go to those that explain most."""
        named = names(changes)
        queue = [
            (-1.0, entry.about is None, at, self._guesses(changes, entry, clue, slack))
            for at, entry in enumerate(entries if len(changes) < MOST_CHANGES else ())
            if (entry.stacks if entry.name in named else len(named) < MOST_BUGS)
        ]
        heapq.heapify(queue)
        while queue:
            least, is_other, at, guesses = heapq.heappop(queue)
            passes = self.changed.passes
            for more in guesses:
                yield more
                if self.changed.passes > passes:
                    left = self._unexplained(more, clue) if more in self._misses else math.inf
                    heapq.heappush(queue, (left if least < 0 else min(least, left), is_other, at, guesses))
                    break

    def _guesses(self, changes: Changes, entry: Entry, clue: Clue, slack: int) -> Iterator[Changes]:
        """While the prompt's length is off, only a change that helps with that is tried."""
        gap, guesses = self.changed.gap(changes, clue), []
        with suppress(Exception), self.changed.run(changes) as run:  # An entry may not suit this model.
            guesses = list(entry.guesses(Scene(run, clue.seen)))
        self.tried |= {entry.name} if guesses else set()
        for guess in guesses:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            more = (*changes, Change(entry, tuple(guess.items())))
            if more[-1] not in changes and self.changed.gap(more, clue) <= max(gap - 1, 0) + slack:
                yield more

    def _unexplained(self, changes: Changes, clue: Clue) -> float:
        """What would be left of the difference if the last change's effect had its best size."""
        before, after = self.miss(changes[:-1], clue), self._misses[changes]
        if before.gap or len(before.residual) != len(after.residual) or len(after.residual) < 2:
            return after.size
        effect = before.residual - after.residual
        along = effect * (effect @ before.residual) / (effect @ effect or 1)
        return Miss(0, before.residual - along).size

    def _by_evidence(self, near_misses: dict[Changes, Miss], clue: Clue) -> list[Changes]:
        """Each entry's best guess, first those that would explain most of the difference."""
        best: dict[Entry, Changes] = {}
        measured = [one for one, miss in near_misses.items() if one and not miss.gap]
        for changes in sorted(measured, key=partial(self._unexplained, clue=clue)):
            best.setdefault(changes[-1].entry, changes)
        return list(best.values())

    def _pairs(self, near_misses: dict[Changes, Miss], clue: Clue) -> Iterator[Changes]:
        singles = [one[-1] for one in self._by_evidence(near_misses, clue) if one[:-1] == self.best][:PAIRED]
        pairs = ((*self.best, *pair) for pair in combinations(singles, 2))
        return (changes for changes in pairs if len(names(changes)) == len(names(self.best)) + 2 <= MOST_BUGS)

    def _fits(self, near_misses: dict[Changes, Miss], clue: Clue, most: int = FITTED) -> Iterator[Changes]:
        """The likeliest guesses are tuned, and so is each change in hand."""
        closest = [changes for changes in self._by_evidence(near_misses, clue) if _can_fit(changes[-1])]
        in_hand = [(*_without(self.best, change), change) for change in self.best if _can_fit(change)]
        for *rest, change in [*in_hand, *closest[:most]]:
            yield from ((*rest, fit) for fit in fitted(change, partial(self._residual, tuple(rest), clue)))

    def _residual(self, rest: Changes, clue: Clue, change: Change) -> Array:
        """One flat image cannot tell a mean from a deviation, so the clues that called for a change count too."""
        return np.concatenate([self.miss((*rest, change), one).residual for one in [*self.telling, clue]])


def _can_fit(change: Change) -> bool:
    return bool(change.entry.fit and change.parameters[change.entry.fit[0]])


def _promising(miss: Miss, before: Miss) -> bool:
    return miss.gap < before.gap or miss.rank < PROMISING * before.rank


def _is_near(entry: Entry, clue: Clue) -> bool:
    """Any setting of the image processor can alter a picture's detail, and costs no pass where it does not."""
    alters_detail = bool(entry.about) and entry.stages == ("preprocess",) and clue.level in ("detail", "shape")
    return entry.level == clue.level or alters_detail


def _bears_on(entry: Entry, clue: Clue) -> bool:
    if clue.facet in _BEFORE:
        return entry.stages[0] in _BEFORE[clue.facet]
    if clue.facet == "odds":
        return entry.level not in ("choices", "text")
    if clue.facet == "choices" and clue.seen.answer and not clue.seen.answer.top:
        return entry.level != "text"
    return entry.level == clue.facet


def _without(changes: Changes, change: Change) -> Changes:
    return tuple(other for other in changes if other != change)


def _varied(rivals: list[Changes]) -> list[Changes]:
    """The first few, with the first of each set of names ahead of the others."""
    firsts = {frozenset(names(changes)): changes for changes in reversed(rivals)}.values()
    return sorted(rivals, key=lambda changes: changes not in firsts)[:KEPT]
