"""Which clues the search is given, and the proof of its result on prompts that it did not use."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from llava_trt.diagnosis.bugs import probes
from llava_trt.diagnosis.bugs.entries import Change, Changes, Level, names
from llava_trt.diagnosis.bugs.search import SHRINK, OutOfTime, Search
from llava_trt.diagnosis.bugs.sightings import Sighting
from llava_trt.diagnosis.bugs.trials import Clue, Facet, Trials, clues_in
from llava_trt.diagnosis.bugs.witness import Witness
from llava_trt.requests.cases import Case, spread

SHARE = 0.9
"""Of the unused prompts, this share must be reproduced."""
LEAST_NEEDED = 2
"""On this many of them, the subject must not be reproduced without the bug."""
SEARCH_ROWS, PROOF_ROWS = 4, 256
SETTLED = 29
"""So many successes in a row show SHARE with 95% confidence. After them, only changed answers are tried."""
SEARCH_SHARE = 0.7
"""Of the time. The rest is kept for the proof."""
MOST_UNSOLVED, MOST_RETRIES, MOST_REQUESTS = 2, 3, 32


@dataclass
class Proof:
    changes: Changes = ()
    rows: dict[Sighting, bool] = field(default_factory=dict)
    """The user's unused rows, and whether all that the subject shows of each is reproduced, up to rounding."""
    probes: dict[Sighting, bool] = field(default_factory=dict)
    needed: dict[str, list[Clue]] = field(default_factory=dict)
    """For each name that is proved, unused clues that call for it."""
    rivals: list[Changes] = field(default_factory=list)
    """Other sets that reproduce those as well."""

    used_rows_hold: bool = False

    @property
    def whole(self) -> bool:
        return _mostly(self.rows.values()) if self.rows else self.used_rows_hold

    def rivals_of(self, name: str) -> list[Change]:
        """The changes of other kinds that can take this bug's place."""
        stages = next(change.entry.stages for change in self.changes if change.entry.name == name)
        return [
            change
            for rival in self.rivals
            if name not in names(rival)
            for change in rival
            if change.entry.name not in names(self.changes)
            # Two ways to the same tokens are one bug.
            and not change.entry.stages == stages == ("prompt",)
        ]


def _mostly(results: Iterable[bool]) -> bool:
    results = list(results)
    return bool(results) and sum(results) >= SHARE * len(results)


def without(changes: Changes, name: str) -> Changes:
    return tuple(change for change in changes if change.entry.name != name)


def calls_for(trials: Trials, changes: Changes, fewer: Changes, clue: Clue) -> bool:
    """Whether the clue is clearly further off with fewer changes."""
    miss = trials.miss(fewer, clue)
    return bool(miss.gap) or miss.size > max(1, SHRINK * trials.miss(changes, clue).size)


class Inquiry:
    def __init__(self, witness: Witness, rows: list[Case], seconds: float) -> None:
        self.witness, self.study, self.trials = witness, witness.study, witness.trials
        self._deadline = time.monotonic() + seconds
        self.search = Search(self.trials, time.monotonic() + SEARCH_SHARE * seconds)
        flipped = [case for case in self.study.flipped if case in rows]
        most = min(SEARCH_ROWS, max(len(rows) // 3, 1))
        chosen = spread(flipped, min(len(flipped) // 2, most // 2)) + spread(rows, most)
        self.used = list(dict.fromkeys(chosen))[:most]
        self._unused = Random(0).sample(others := [case for case in rows if case not in self.used], len(others))
        self.probes: dict[Sighting, probes.Probe] = {}
        self._unsolved: list[Clue] = []
        self._first_twin = 1
        self.out_of_time = False

    def run(self) -> Proof:
        try:
            self._explore()
        except OutOfTime:
            self.out_of_time = True
        self.search.deadline = self._deadline
        return self._prove() if self.search.best else Proof()

    def _explore(self) -> None:
        rows, search = [self.witness.sighting(case) for case in self.used], self.search

        def rows_hold() -> bool:
            clues = [clue for seen in rows for clue in clues_in(seen, "file")]
            return bool(search.best) and all(search.miss(search.best, clue).passes for clue in clues)

        asks = "requests" in self.study.subject.takes
        checked: Changes = ()
        for probe in self.ladder() if asks else ():
            self._ask(probe)
            if search.best != checked:
                checked = search.best
                if len({frozenset(names(rival)) for rival in search.rivals}) == 1 and rows_hold():
                    break
            if any(clue.facet == "odds" for clue in self._unsolved) and not rows[0].shown:
                break  # Every later probe holds this fault too.
        for seen in rows:
            self._take(seen, "file")
        if asks and self.study.reference.profile.reads_images and self.study.at_fault("image") and not self._unsolved:
            for probe in probes.disguises(self.study.subject.drops_alpha):
                self._ask(probe)

    def ladder(self) -> Iterator[probes.Probe]:
        yield from probes.WORDS
        if (frame := self.used[0].conversation()).messages[1:]:  # Its turns have joints that one turn lacks.
            yield probes.Probe("words", frame=frame)
        if any(case.conversation().images for case in self.used):
            square, strip = (
                len(self.trials.prepared((), Sighting(probes.with_images(tiled)[0].case(0), 1)).token_ids)
                for tiled in (False, True)
            )
            yield from probes.with_images(tiled=2 * strip < square)

    def _ask(self, probe: probes.Probe) -> None:
        self.probes[seen := self.witness.sighting(probe.case(0))] = probe
        self._take(seen, probe.level)

    def _take(self, seen: Sighting, level: Level) -> bool:
        """After a clue that is not reproduced, only the text can still be: it follows from the tokens alone."""
        stuck = False
        for clue in clues_in(seen, level):
            if (stuck and clue.facet != "text") or self.search.holds(clue):
                continue
            hopeless = sum(other.facet == clue.facet for other in self._unsolved) >= MOST_UNSOLVED
            if hopeless or not self.search.solve(clue):
                self._unsolved.append(clue)
                stuck = True
        return not stuck

    def _prove(self) -> Proof:
        proof = self._test()
        for _ in range(MOST_RETRIES):  # A row that fails may show one more bug, or a better value. It is then used.
            if self._narrow(proof):
                proof = self._test()
                continue
            failed = next((seen for seen, passed in proof.rows.items() if not passed and self._far_off(seen)), None)
            if failed is None or any(clue.facet != "text" for clue in self._unsolved):
                break
            with suppress(OutOfTime):
                if self._take(failed, "file"):
                    self.used.append(failed.case)
                    self._unused.remove(failed.case)
                    proof = self._test()
                    continue
            break
        return proof

    def _narrow(self, proof: Proof) -> bool:
        """Tokens only bound a value such as a penalty. Twins that narrow it are then used, and others take over."""
        search, failed = self.search, [seen for seen, passed in proof.probes.items() if not passed]
        clues = [clue for seen in failed for clue in clues_in(seen, "file") if clue.facet == "choices"]
        bounded = any(clue.facet == "choices" for clue in search.telling)
        if self._unsolved or not bounded or self.witness.requests + len(proof.probes) > MOST_REQUESTS:
            return False
        with suppress(OutOfTime):
            for clue in clues:
                if not (search.holds(clue) or search.solve(clue)):
                    break
        if search.best == proof.changes:
            return False
        self._first_twin += probes.TWINS
        return True

    def _far_off(self, seen: Sighting) -> bool:
        """Just over rounding, no change could shrink the difference enough to count."""
        misses = (self.trials.miss(self.search.best, clue) for clue in clues_in(seen, "file"))
        return any(miss.gap or miss.size > SHRINK for miss in misses)

    def _test(self) -> Proof:
        search, proof = self.search, Proof(self.search.best)
        results: dict[Clue, bool] = {}

        def test(seen: Sighting, facets: Iterable[Facet] | None = None) -> bool:
            clues = [clue for clue in clues_in(seen, "file") if facets is None or clue.facet in facets]
            results.update({clue: self.trials.miss(proof.changes, clue).passes for clue in clues})
            return bool(clues) and all(results[clue] for clue in clues)

        for seen in dict.fromkeys(clue.seen for clue in search.telling if clue.seen in self.probes):
            held = [clue.facet for clue in search.clues if clue.seen is seen]
            for version in range(self._first_twin, self._first_twin + probes.TWINS):
                twin = self.witness.sighting(self._twin(self.probes[seen], version))
                proof.probes[twin] = test(twin, held)
        for case in self._unused[:PROOF_ROWS]:
            if time.monotonic() > self._deadline and len(proof.rows) > LEAST_NEEDED:
                break
            if len(proof.rows) >= SETTLED and all(proof.rows.values()) and case not in self.study.flipped:
                continue
            seen = self.witness.sighting(case)
            proof.rows[seen] = test(seen)
            if seen.answer:  # The report needs this reply, and by then its logits would have left the cache.
                self.trials.reply(proof.changes, seen)
        used = [clue for case in self.used for clue in clues_in(self.witness.sighting(case), "file")]
        proof.used_rows_hold = not proof.rows and all(self.trials.miss(proof.changes, clue).passes for clue in used)
        for name in names(proof.changes):
            if needed := self._needed(proof, name, self._witnesses(proof, name, results)):
                proof.needed[name] = needed
        clues = [clue for needed in proof.needed.values() for clue in needed]
        others = search.rivals[1:]
        proof.rivals = [one for one in others if all(self.trials.miss(one, clue).passes for clue in clues)]
        return proof

    def _twin(self, probe: probes.Probe, version: int) -> Case:
        return self.witness.twins.setdefault((probe, version), probe.case(version))

    def _witnesses(self, proof: Proof, name: str, results: dict[Clue, bool]) -> list[Clue]:
        """The unused clues that can speak for a bug: the rows', or if another fault hides them, the probes' alone."""
        fewer = without(proof.changes, name)
        facet = next((clue.facet for clue in self.search.clues if not self.trials.miss(fewer, clue).passes), None)
        of_rows, of_probes = (
            [clue for clue in results if clue.facet == facet and clue.seen in sightings]
            for sightings in (proof.rows, proof.probes)
        )
        if _mostly(results[clue] for clue in of_rows + of_probes):
            return [clue for clue in of_probes + of_rows if results[clue]]
        # Tokens alone are weak evidence, so for them the rows must agree.
        exact = facet != "choices" and all(clue.facet != "odds" or _has_odds(clue) for clue in of_probes)
        return of_probes if exact and all(results[clue] for clue in of_probes) else []

    def _needed(self, proof: Proof, name: str, clues: list[Clue]) -> list[Clue]:
        fewer, needed = without(proof.changes, name), list[Clue]()
        least = LEAST_NEEDED + 2 * any(clue.facet in ("odds", "choices") and not _has_odds(clue) for clue in clues)
        for clue in clues:
            if calls_for(self.trials, proof.changes, fewer, clue):
                needed.append(clue)
            if len(needed) == least + 2:
                break
        return needed if len(needed) >= least else []


def _has_odds(clue: Clue) -> bool:
    return bool(clue.seen.answer and clue.seen.answer.top)
