"""Which clues the search is given, and the proof of its result on prompts that it did not use."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from random import Random

from llava_trt.diagnosis.explain.changes import Changes, names
from llava_trt.diagnosis.explain.clues import Clue, Facet, clues_in
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.explain.proof import Proof, calls_for, is_as_good, is_settled, mostly, without
from llava_trt.diagnosis.explain.search import OutOfTime, Search
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.explore.probes import Level
from llava_trt.diagnosis.recording.distances import own_gap
from llava_trt.requests.cases import Case, spread

LEAST_NEEDED = 2
"""On this many of them, the subject must not be reproduced without the bug."""
SEARCH_ROWS, PROOF_ROWS = 4, 256
SEARCH_SHARE = 0.7
"""Of the time. The rest is kept for the proof."""
SPARE_SHARE = 0.1
"""Of the time, for rivals, and for further bugs once those in hand give the subject's changed answers."""
MOST_UNSOLVED, MOST_RETRIES, MOST_REQUESTS = 2, 3, 32


class Inquiry:
    def __init__(self, observer: Observer, rows: list[Case], seconds: float) -> None:
        self.observer, self.study, self.changed = observer, observer.study, observer.changed
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self.search = Search(observer, time.monotonic() + SEARCH_SHARE * seconds, SPARE_SHARE * seconds)
        flipped = [case for case in self.study.flipped if case in rows]
        most = min(SEARCH_ROWS, max(len(rows) // 3, 1))
        chosen = spread(flipped, min(len(flipped) // 2, most // 2)) + spread(rows, most)
        self.used = list(dict.fromkeys(chosen))[:most]
        self._unused = Random(0).sample(others := [case for case in rows if case not in self.used], len(others))
        self.probes: dict[Observation, probes.Probe] = {}
        self._unsolved: list[Clue] = []
        self._first_twin = 1
        self.out_of_time = False

    @property
    def found_no_difference(self) -> bool:
        return not (self.search.best or self._unsolved or self.out_of_time)

    def run(self) -> Proof:
        try:
            self._explore()
        except OutOfTime:
            self.out_of_time = True
        self.search.deadline = self._deadline
        return self._prove() if self.search.best else Proof()

    def _explore(self) -> None:
        rows, search = list(map(self.observer.observe, self.used)), self.search
        asks = "requests" in self.study.subject.takes
        checked: Changes = ()
        for probe in self.ladder() if asks else ():
            self._ask(probe)
            if search.best != checked:
                checked = search.best
                if (
                    len({frozenset(names(rival)) for rival in search.rivals}) == 1
                    and search.best
                    and all(map(self._holds, rows))
                ):
                    break
            if any(clue.facet == "odds" for clue in self._unsolved) and not rows[0].shown:
                break  # Every later probe holds this fault too.
        for seen in rows:
            self._take(self._reproducible(seen), "file")
        if (
            asks
            and self.study.reference.profile.reads_images
            and self.study.found.blames("image")
            and not self._unsolved
        ):
            for probe in probes.disguises(self.study.subject.drops_alpha):
                self._ask(probe)
        for probe in () if self._unsolved else self.study.triggers.values():
            self._ask(probe)

    def ladder(self) -> Iterator[probes.Probe]:
        yield from probes.WORDS
        if (frame := self.used[0].conversation()).messages[1:]:  # Its turns have joints that one turn lacks.
            yield probes.Probe("words", frame=frame)
        if any(case.conversation().images for case in self.used):
            square, strip = (
                len(self.changed.prepared((), Observation(probes.with_images(tiled)[0].case(0), 1)).token_ids)
                for tiled in (False, True)
            )
            yield from probes.with_images(tiled=2 * strip < square)
            if self.study.floors.precision.is_narrow:
                yield probes.fine_detail(self.study.reference.profile.tile_size)

    def _reproducible(self, seen: Observation) -> Observation:
        """No change decodes a JPEG file as another library does. If that matters, a PNG copy takes the row's place."""
        if not ("requests" in self.study.subject.takes and seen.answer) or self._holds(seen):
            return seen
        if (copy := probes.with_png_files(seen.case, seen.budget)).conversation() == seen.case.conversation():
            return seen
        other = self.observer.observe(copy)
        gap = other.answer and own_gap(seen.answer, other.answer)
        return other if gap and gap > self.study.floors.top_deviation.value else seen

    def _holds(self, seen: Observation) -> bool:
        return all(self.search.miss(self.search.best, clue).passes for clue in clues_in(seen, "file"))

    def _hurry_if_answers_are_explained(self, in_hand: Observation) -> None:
        best, rows = self.search.best, list(map(self.observer.observe, self.used))
        rows += [in_hand] * (in_hand.case in self.study.flipped)
        has_flips = any(case in self.study.flipped for case in self.used)
        if best and has_flips and all(self.observer.same_answer(best, seen) or self._holds(seen) for seen in rows):
            self.search.deadline = min(self.search.deadline, time.monotonic() + SPARE_SHARE * self._seconds)

    def _ask(self, probe: probes.Probe) -> None:
        self.probes[seen := self.observer.observe(probe.case(0))] = probe
        self._take(seen, probe.level)

    def _take(self, seen: Observation, level: Level) -> bool:
        """After a clue that is not reproduced, only the text can still be: it follows from the tokens alone."""
        stuck = False
        for clue in clues_in(seen, level):
            if (stuck and clue.facet != "text") or self.search.holds(clue):
                continue
            self._hurry_if_answers_are_explained(seen)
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
            failed = next((seen for seen, passed in proof.rows.items() if not passed and self._could_tell(seen)), None)
            if failed is None or any(clue.facet != "text" for clue in self._unsolved):
                break
            try:
                self._take(self._reproducible(failed), "file")
            except OutOfTime:
                self.out_of_time = True
            self.search.deadline = self._deadline
            if self.search.best == proof.changes:
                break
            self.used.append(failed.case)
            self._unused.remove(failed.case)
            proof = self._test()
        return proof

    def _narrow(self, proof: Proof) -> bool:
        """Tokens only bound a value such as a penalty. Twins that narrow it are then used, and others take over."""
        search, failed = self.search, [seen for seen, passed in proof.probes.items() if not passed]
        clues = [clue for seen in failed for clue in clues_in(seen, "file") if clue.facet == "choices"]
        bounded = any(clue.facet == "choices" for clue in search.telling)
        if self._unsolved or not bounded or self.observer.requests + len(proof.probes) > MOST_REQUESTS:
            return False
        with suppress(OutOfTime):
            for clue in clues:
                if not (search.holds(clue) or search.solve(clue)):
                    break
        if search.best == proof.changes:
            return False
        self._first_twin += probes.TWINS
        return True

    def _could_tell(self, seen: Observation) -> bool:
        """Just over rounding, no new change could shrink the difference enough to count, though a rival may fit."""
        changed, (best, *rivals), clues = self.changed, self.search.rivals, clues_in(seen, "file")
        if any((miss := changed.miss(best, clue)).gap or miss.size > clue.shrink for clue in clues):
            return True
        fitting = (rival for rival in rivals if changed.reproduces(rival, seen))
        return any(calls_for(changed, rival, best, clue) for rival in fitting for clue in clues)

    def _test(self) -> Proof:
        search, proof = self.search, Proof(self.search.best)
        results: dict[Clue, bool] = {}

        def test(seen: Observation, facets: Iterable[Facet] | None = None) -> bool:
            clues = [clue for clue in clues_in(seen, "file") if facets is None or clue.facet in facets]
            results.update({clue: self.changed.miss(proof.changes, clue).passes for clue in clues})
            return bool(clues) and all(results[clue] for clue in clues)

        for seen in dict.fromkeys(clue.seen for clue in search.telling if clue.seen in self.probes):
            held = [clue.facet for clue in search.clues if clue.seen is seen]
            for version in range(self._first_twin, self._first_twin + probes.TWINS):
                twin = self.observer.observe(self._twin(self.probes[seen], version))
                proof.probes[twin] = test(twin, held)
        answers, settled = list[bool](), False
        for case in self._unused[:PROOF_ROWS]:
            if time.monotonic() > self._deadline and len(proof.rows) > LEAST_NEEDED:
                break
            if not settled or case in self.study.flipped:
                seen = self.observer.observe(case)
                proof.rows[seen] = test(seen)
                answers.append(self.observer.same_answer(proof.changes, seen, proof.rows[seen]))
                settled = settled or (is_settled(answers) and is_settled(proof.rows.values()))
        used = [clue for case in self.used for clue in clues_in(self.observer.observe(case), "file")]
        proof.used_rows_hold = not proof.rows and all(self.changed.miss(proof.changes, clue).passes for clue in used)
        for name in names(proof.changes):
            if needed := self._needed(proof, name, self._speaking_for(proof, name, results)):
                proof.needed[name] = needed
        clues = [clue for needed in proof.needed.values() for clue in needed]
        proof.rivals = [one for one in search.rivals[1:] if is_as_good(self.changed, one, proof.changes, clues)]
        return proof

    def _twin(self, probe: probes.Probe, version: int) -> Case:
        return self.observer.twins.setdefault((probe, version), probe.case(version))

    def _speaking_for(self, proof: Proof, name: str, results: dict[Clue, bool]) -> list[Clue]:
        """The unused clues that can speak for a bug: the rows', or if another fault hides them, the probes' alone."""
        fewer = without(proof.changes, name)
        facet = next((clue.facet for clue in self.search.clues if not self.changed.miss(fewer, clue).passes), None)
        of_rows, of_probes = (
            [clue for clue in results if clue.facet == facet and clue.seen in observations]
            for observations in (proof.rows, proof.probes)
        )
        if mostly(results[clue] for clue in of_rows + of_probes):
            return [clue for clue in of_probes + of_rows if results[clue]]
        # Tokens alone are weak evidence, so for them the rows must agree.
        exact = facet != "choices" and all(clue.facet != "odds" or _has_odds(clue) for clue in of_probes)
        return of_probes if exact and all(results[clue] for clue in of_probes) else []

    def _needed(self, proof: Proof, name: str, clues: list[Clue]) -> list[Clue]:
        fewer, needed = without(proof.changes, name), list[Clue]()
        least = LEAST_NEEDED + 2 * any(clue.facet in ("odds", "choices") and not _has_odds(clue) for clue in clues)
        for clue in clues:
            if calls_for(self.changed, proof.changes, fewer, clue):
                needed.append(clue)
            if len(needed) == least + 2:
                break
        return needed if len(needed) >= least else []


def _has_odds(clue: Clue) -> bool:
    return bool(clue.seen.answer and clue.seen.answer.top)
