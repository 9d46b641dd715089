"""Bugs that are smaller than 16-bit rounding.

A bug moves the odds in a direction of its own, and rounding mostly does not.
So the subject's deviation is regressed on the effect of a slight change to transformers. A request is one sample.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from llava_trt.diagnosis.explain.catalogue import language, replies
from llava_trt.diagnosis.explain.changed import ChangedReference
from llava_trt.diagnosis.explain.changes import Change, Changes, Entry
from llava_trt.diagnosis.explain.clues import Clue
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.measurements import Bug, Reproduction, SearchResult
from llava_trt.dtypes import Array
from llava_trt.progress import progress
from llava_trt.wording import count

WHAT = "bugs that are smaller than rounding"
LEAST_SLOPE = 0.4
"""Healthy kernels have a slight direction too, so a smaller share of a nudge is no finding."""
FALSE_ALARM, WORSE = 0.001, 0.05
LEAST_REQUESTS = 16


@dataclass(frozen=True)
class Nudge:
    """One number of the model, times `ratio`."""

    start: Change
    """With the model's own value."""
    ratio: float

    def change(self, times: float = 1, digits: int = 7) -> Change:
        name = self.start.entry.fit[0]
        return self.start.but(**{name: float(f"{self.start.parameters[name] * self.ratio**times:.{digits}g}")})


def _nudges(entries: Sequence[Entry]) -> Iterator[Nudge]:
    scales = {language.scale_rope: 1.01, language.scale_attention: 1.02, language.scale_logits: 1.02}
    scales[replies.report_at_temperature] = 1.02
    for entry in entries:
        if entry.apply in scales:
            yield Nudge(Change(entry, ((entry.fit[0], 1.0),)), scales[entry.apply])
        elif entry.about and entry.fit and entry.stages == ("language",):
            key, own = entry.about
            yield Nudge(Change(entry, (("key", key), ("value", own))), 10 if entry.name == "norm-epsilon" else 1.1)


class _Regression:
    """Rounded weights have a direction of their own, so the rounded reference's deviation is taken off first."""

    def __init__(self, changed: ChangedReference, pairs: Sequence[tuple[Observation, Observation]]) -> None:
        self._changed, self._pairs = changed, pairs

    def left(self, changes: Changes) -> Array:
        """For each request, the squared difference that remains."""
        return np.array([np.square(rest).sum() for rest in self._rests(changes)])

    def slope(self, change: Change) -> tuple[float, float]:
        """How many times the change's effect the subject shows, and the standard error of that."""
        pairs = [(plain, plain - rest) for plain, rest in zip(self._rests(()), self._rests((change,)), strict=True)]
        products, squares = np.array([(plain @ effect, effect @ effect) for plain, effect in pairs]).T
        if not squares.any():
            return 0, np.inf
        slope = products.sum() / squares.sum()
        return slope, np.std(products - slope * squares, ddof=1) * np.sqrt(len(pairs)) / squares.sum()

    def _rests(self, changes: Changes) -> Iterator[Array]:
        for seen, rough in self._pairs:
            assert rough.answer
            weights = np.exp(np.concatenate(rough.answer.top) / 2)
            rest = self._changed.distance(changes, Clue(seen, "odds", "words")).residual[: len(weights)]
            yield (rest - self._changed.distance((), Clue(rough, "odds", "words")).residual) * weights


def look(observer: Observer) -> None:
    """Half of the requests choose a change, and the others test it."""
    found, start = observer.study.found, time.monotonic()
    with observer.changed.run(()) as run:
        config = run.decoder.config
    if getattr(config, "num_experts_per_tok", None):
        return found.skip(f"{WHAT}, since any nudge makes a mixture of experts choose other experts")
    with progress("Looking beneath the rounding", len(probes.essays())) as advance:
        observations = []
        for seen in map(observer.observe, probes.essays()):
            observations += [(seen, rough) for rough in [observer.rounded(seen)] if rough]
            advance(1)
            if not observations:
                break
    if len(observations) < LEAST_REQUESTS:
        return found.skip(f"{WHAT}, which need log-probabilities")
    with progress("Nudging transformers"):
        choosing, fresh, whole = (
            _Regression(observer.changed, some) for some in (observations[::2], observations[1::2], observations)
        )
        slopes = {nudge: choosing.slope(nudge.change())[0] for nudge in _nudges(observer.every_entry)}
        fitted = {nudge: nudge.change(slope, 3) for nudge, slope in slopes.items() if abs(slope) > LEAST_SLOPE}
        nudge = min(fitted, key=lambda nudge: choosing.left((fitted[nudge],)).sum(), default=None)
        slope, error = fresh.slope(nudge.change(np.sign(slopes[nudge]))) if nudge else (0, np.inf)
        tested = len(observations[1::2])
        if nudge is None or slope - stats.t.isf(FALSE_ALARM, tested - 1) * error < LEAST_SLOPE:
            return found.note("Slight changes to the decoder's RoPE, norms and scales were tried, and none was shown.")
        best = fitted[nudge]
        closer = int((fresh.left((best,)) < fresh.left(())).sum())
        others = [
            one for one in fitted.values() if one != best and not _is_worse(whole.left((one,)), whole.left((best,)))
        ]
    rivals = {one.entry.name: one.description() for one in others if one.entry.name != best.entry.name}
    stages = tuple(dict.fromkeys(stage for one in [best, *others] for stage in one.entry.stages))
    evidence = (
        f"The engine's odds are within rounding, but on {count(tested, 'fresh prompt')} they lean one way, "
        f"by {slope / error:.0f} times what chance would give. The value is an estimate."
    )
    found.add(stages[0], WHAT, evidence, error=1, span=stages)
    bug = Bug(
        name=best.entry.name,
        stages=stages,
        description=best.description(),
        fix=best.fix(),
        reproduces=Reproduction(rows=closer, of=tested, within_rounding=closer),
        rivals=rivals,
        also=[one.description() for one in others if one.entry.name == best.entry.name],
        faint=True,
        probes=0,
        flips=[],
        tokens=[],
        crops=[],
    )
    seconds = round(time.monotonic() - start, 1)
    found.search = SearchResult(
        bugs=[bug], whole=True, ruled_out=[], out_of_time=False, requests=observer.requests, seconds=seconds
    )
    return None


def _is_worse(left: Array, than: Array) -> bool:
    return not np.allclose(left, than, rtol=0.01) and stats.ttest_rel(left, than, alternative="greater").pvalue < WORSE
