"""What it takes to prove a set of changes, on requests that the search did not use."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from scipy import stats

from llava_trt.diagnosis.explain.changed import ChangedReference
from llava_trt.diagnosis.explain.changes import Change, Changes, names
from llava_trt.diagnosis.explain.clues import ALIKE, Clue
from llava_trt.diagnosis.explain.observations import Observation

SHARE = 0.9
"""Of the unused prompts, this share must be reproduced."""
SETTLED, DOUBT = 29, 0.05
"""So many successes in a row show SHARE with 95% confidence. Once it is settled, only changed answers are tried."""


@dataclass
class Proof:
    changes: Changes = ()
    rows: dict[Observation, bool] = field(default_factory=dict)
    """The user's unused rows, and whether all that the subject shows of each is reproduced, up to rounding."""
    probes: dict[Observation, bool] = field(default_factory=dict)
    needed: dict[str, list[Clue]] = field(default_factory=dict)
    """For each name that is proved, unused clues that call for it."""
    rivals: list[Changes] = field(default_factory=list)
    """Other sets that reproduce those as well."""

    used_rows_hold: bool = False

    @property
    def whole(self) -> bool:
        return mostly(self.rows.values()) if self.rows else self.used_rows_hold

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


def mostly(results: Iterable[bool]) -> bool:
    results = list(results)
    return bool(results) and sum(results) >= SHARE * len(results)


def is_settled(results: Collection[bool]) -> bool:
    """Either way."""
    passed, chance = sum(results), stats.binom(len(results), SHARE)
    return len(results) >= SETTLED and min(chance.sf(passed - 1), chance.cdf(passed)) <= DOUBT


def without(changes: Changes, name: str) -> Changes:
    return tuple(change for change in changes if change.entry.name != name)


def calls_for(changed: ChangedReference, changes: Changes, fewer: Changes, clue: Clue) -> bool:
    """Whether the clue is clearly further off with fewer changes."""
    miss = changed.miss(fewer, clue)
    return bool(miss.gap) or miss.size > max(1, clue.shrink * changed.miss(changes, clue).size)


def is_as_good(changed: ChangedReference, rival: Changes, best: Changes, clues: Collection[Clue]) -> bool:
    """The odds of several requests tell two changes apart by less than the rounding of each."""
    odds = [clue for clue in clues if clue.has_odds]
    excess = sum(changed.miss(rival, clue).size ** 2 - changed.miss(best, clue).size ** 2 for clue in odds)
    return all(changed.miss(rival, clue).passes for clue in clues) and excess <= len(odds) * ALIKE**2
