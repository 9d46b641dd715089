"""The order of a diagnosis, which is that of the cost."""

import logging
from contextlib import suppress

from llava_trt.diagnosis.arguments import Arguments
from llava_trt.diagnosis.checks.dtype import doubt_assumed_rounding, find_precision
from llava_trt.diagnosis.checks.examine import all_checks, close_study, examine
from llava_trt.diagnosis.checks.first_look import first_look
from llava_trt.diagnosis.checks.picture_settings import with_same_settings
from llava_trt.diagnosis.explain.costs import count_reproduced, count_restored
from llava_trt.diagnosis.explain.quantised import explain_quantising
from llava_trt.diagnosis.explore import run as exploring
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.opening import Opened
from llava_trt.diagnosis.reference.baseline import CONTROLS
from llava_trt.diagnosis.stages import TABLE, Stage
from llava_trt.diagnosis.verdict import judge
from llava_trt.errors import UserError
from llava_trt.requests.cases import Scorer, spread
from llava_trt.requests.reading import Data
from llava_trt.wording import listed

logger = logging.getLogger(__name__)

SAMPLE, MANY = 2, 24
"""Of more than MANY prompts, SAMPLE are examined first."""


def expected_work(data: Data) -> int:
    """Roughly, in replies: each side's to every prompt, and for each round its checks and its controls."""
    prompts = len(data.requests.cases) or sum(len(question.rows) for question in data.questions)
    return 2 * prompts + (sum(map(len, all_checks().values())) + CONTROLS[-1]) * (1 + (prompts > MANY))


class Rounds:
    """Each round measures afresh, on more prompts than the last. What both ask of a model is computed once."""

    def __init__(self, start: Measurements) -> None:
        self._start, self._rounds, self._told = start, list[Measurements](), set[Stage | None]()

    def next(self) -> Measurements:
        self._rounds.append(self._start.model_copy(deep=True))
        return self._rounds[-1]

    def announce(self) -> None:
        for check in self._rounds[-1].faults:
            if check.stage not in self._told:
                self._told.add(check.stage)
                where = listed((TABLE[stage].name for stage in check.stages), len(TABLE), "or")
                logger.info("Found so far, in %s: %s", where, check.evidence)

    def doubt_what_vanished(self) -> None:
        """A fault that comes and goes is no pass."""
        *earlier, last = self._rounds
        if not last.faults and (faults := [check for found in earlier for check in found.faults]):
            last.skip(f"a fault that showed at first and not later ({faults[0].evidence.rstrip('.')})", essential=True)

    def so_far(self) -> Measurements:
        """The last round that compared answers, with the faults that only the others have met."""
        found = next((found for found in reversed(self._rounds) if found.rows), None) or self.next()
        for other in reversed(self._rounds):
            known = {stage for check in found.faults for stage in check.stages}
            found.checks += [check for check in other.faults if known.isdisjoint(check.stages)]
        return interrupted(found)


def interrupted(found: Measurements) -> Measurements:
    found.interrupted = True
    found.skip("the rest of the diagnosis, which was interrupted", essential=True)
    return found


def run(
    opened: Opened, data: Data, arguments: Arguments, scorer: Scorer | None, rounds: Rounds, only: list[str] | None
) -> tuple[Measurements, dict[str, str]]:
    """Gives the measurements, and the files that reproduce a bug. `only` names the conditions to explore."""
    (subject, cases, start), settings = opened, arguments.settings

    first_look(subject, cases[0], settings.max_new_tokens, rounds.next())
    rounds.announce()

    precision, assumed = find_precision(subject, cases, arguments.loading, start)
    subject = with_same_settings(subject, cases, settings.resizer, start)
    if len(cases) > MANY and "requests" in subject.takes:
        plainly = settings.model_copy(update={"sweep": False, "allow_kl": None})
        with suppress(UserError):  # It may be the sample's alone. If it is not, the whole data raises it again.
            sample, early = spread(cases, SAMPLE), rounds.next()
            examine(subject, sample, [], precision, plainly, scorer, early, rounds.announce, briefly=True)

    found = rounds.next()
    study = examine(subject, cases, data.questions, precision, settings, scorer, found, rounds.announce)
    rounds.doubt_what_vanished()
    narrow = subject.reference.dtype != "float32"
    if narrow and found.earlier and not settings.reference_dtype:
        found.skip("the earlier faults in float32, which does not fit now (or give --reference-dtype)", essential=True)
    if assumed:
        doubt_assumed_rounding(found, assumed)

    judged = judge(found)
    count_restored(study, judged)
    close_study(study)
    known = {"language"} if explain_quantising(study, data, settings) else set()
    unknown = judge(found).unexplained or any(cause.stage not in known for cause in judged.causes)
    study.ignored, study.resizer_is_open = settings.ignore, not (settings.resizer or "pipeline" in subject.shows)
    files = exploring.explore(study, settings, only)
    searches = settings.search_seconds and (unknown or (study.triggers and not known))
    looks_beneath = settings.sweep and precision.is_narrow and not judged.causes
    if narrow and (searches or looks_beneath):
        found.skip("the search for the bug, which needs the reference in float32 to tell bugs from its rounding")
    elif searches:
        from llava_trt.diagnosis.explain.naming import name_bugs  # It imports torch, which traces can do without.

        files |= name_bugs(study, settings.search_seconds)
    elif looks_beneath and precision.dtype != "float32":
        from llava_trt.diagnosis.explain.naming import name_faint_bugs

        name_faint_bugs(study)
    count_reproduced(study, judged.causes)
    return found, files
