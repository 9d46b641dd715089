"""A check declares what it needs. What a subject lacks is listed as not checked, with what would enable it.

Checks run in any order. One that needs another's findings calls it, and each runs once.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Finding
from llava_trt.diagnosis.stages import LINKS
from llava_trt.wording import listed

Comparison = Callable[[Study], None]
_REASONS = {
    "shows": "which the engine does not show",
    "takes": "as the engine cannot be given {}",
    "visible": "as the engine does not show its {}, and cannot be given any",
}
_WORDS = {
    "shows pipeline": "which need a model that is loaded in this process",
    "shows logits or odds": "as the engine gives no log-probabilities",
    "visible output_ids": "as the engine does not say which tokens it chose, and cannot be given tokens to decode",
    "takes requests": "as the engine cannot be asked anything new",
}


@dataclass(frozen=True)
class Check:
    what: str
    run: Comparison
    needs: tuple[str, ...]
    """Each is like "shows logits or odds" or "takes requests". What is shown or taken is "visible"."""
    unless: str | None
    """With this ability, another check covers the same ground better."""
    essential: bool
    """Without this check, nothing passes."""
    by_span: bool
    """It blames whatever lies between two visible points, so requests that show other points are checked apart."""

    def __call__(self, study: Study) -> list[Finding]:
        """Its findings."""
        return study.once(self._findings)

    def _findings(self, study: Study) -> list[Finding]:
        claimed, before = study.claimed, len(study.found.checks)
        for part in study.parts() if self.by_span else [study]:
            if self.unless and has(part, self.unless):
                continue
            if lacking := next((need for need in self.needs if not has(part, need)), None):
                part.lacks(self.what, lacking, self.essential)
            else:
                self.run(part)
        own = [at for at in range(before, len(study.found.checks)) if at not in claimed]
        claimed.update(own)
        return [study.found.checks[at] for at in own]


def check(
    what: str, *needs: str, unless: str | None = None, essential: bool = False, by_span: bool = False
) -> Callable[[Comparison], Check]:
    return lambda run: Check(what, run, needs, unless, essential, by_span)


def has(study: Study, need: str) -> bool:
    verb, _, names = need.partition(" ")
    return not getattr(study.subject, verb).isdisjoint(names.split(" or "))


def list_gaps(study: Study) -> None:
    by_need = defaultdict(list)
    for what, need, essential in study.lacking:
        if not essential and has(study, need) and any(part is not study for part in study.parts()):
            continue  # Only some requests lack it, and the subject lists those.
        hint = study.subject.subject.hints.get(need.replace("visible", "takes"))
        verb, _, names = need.partition(" ")
        reason = _WORDS.get(need) or _REASONS[verb].format(LINKS[names].noun if names in LINKS else names)
        by_need[reason + (f" ({hint})" if hint else ""), essential].append(what)
    for (reason, essential), whats in by_need.items():
        study.found.skip(f"{listed(dict.fromkeys(whats))}, {reason}", essential)
