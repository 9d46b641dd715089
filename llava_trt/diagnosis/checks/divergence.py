"""The mean KL that a budget is held to: from end to end, along the reference's replies.

It is estimated from an even sample. The rows that look worst are added, since a sample would miss a rare fault, and
each of those stands only for itself.
"""

import math
from collections.abc import Mapping, Sequence

from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Divergence
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import answer_gap
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.numerics.metrics import comparable_steps, kl_divergence
from llava_trt.progress import progress
from llava_trt.requests.cases import Case, by_kind

ROWS, WORST_ROWS = 32, 8


def mean_kl(study: Study) -> Divergence | None:
    """None if the subject shows no logits."""
    if "logits" not in study.subject.shows:
        return None
    baseline = study.baseline
    longest, *sample = baseline.controls if len(baseline.controls) >= ROWS else baseline.sample(ROWS)
    chosen = [longest, *_worst(study)]
    cases = list(dict.fromkeys([*chosen, *sample]))
    with progress("Measuring the mean KL", 2 * len(cases)) as advance:
        # All of the reference's first, so that two sides that do not fit together change places once.
        expected, values = {}, {}
        for case in cases:
            expected[case] = _expected(study, case)
            advance(1)
        for case in cases:
            if expected[case].ok and (kl := _kl(study, case, expected[case])):
                values[case] = kl
            advance(1)
    if not values:
        return None
    return Divergence(
        mean=max(_estimate(kind, values, chosen) for kind in by_kind(baseline.cases)),
        rows=len(values),
        tokens=sum(map(len, values.values())),
        with_images=sum(case.has_images for case in values),
        missing=sum(case not in values for case in cases if expected[case].ok or case in (longest, *sample)),
    )


def _worst(study: Study) -> list[Case]:
    def gap(case: Case) -> float:
        got = study.answers[case]
        return math.inf if got.error else answer_gap(study.baseline.answers[case], got) or 0

    return sorted(study.answers, key=gap, reverse=True)[:WORST_ROWS]


def _expected(study: Study, case: Case) -> Record:
    """Where the reference cannot run, its traces still hold the logits of each control's reply."""
    flow, token_ids = Flow(case, study.reference.side), list(study.baseline.answers[case].token_ids)
    in_one_pass = flow.side.run(language_steps.prefill_path, flow.prompt, flow.embeds, token_ids)
    return study.baseline.reply(flow) if in_one_pass.unavailable else in_one_pass


def _kl(study: Study, case: Case, expected: Record) -> list[float]:
    """For each token. A model in this process that breaks down on a prompt is infinitely far."""
    token_ids = list(study.baseline.answers[case].token_ids)
    got = study.subject.reply(case, len(token_ids), forced_ids=token_ids)
    if not (got.ok or got.unavailable):
        return [math.inf]
    if not (got.ok and "logits" in got):
        return []
    known = comparable_steps(token_ids, got["token_ids"])
    sides = expected["logits"][-len(token_ids) :], got["logits"]
    return kl_divergence(*(logits[:known, study.columns] for logits in sides)).tolist()


def _estimate(kind: Sequence[Case], values: Mapping[Case, list[float]], chosen: Sequence[Case]) -> float:
    """The mean over all tokens of these rows."""
    certain = [case for case in kind if case in values and case in chosen]
    sampled = [case for case in kind if case in values and case not in chosen]
    weights = dict.fromkeys(certain, 1.0) | {case: (len(kind) - len(certain)) / len(sampled) for case in sampled}
    tokens = sum(weight * len(values[case]) for case, weight in weights.items())
    return sum(weight * sum(values[case]) for case, weight in weights.items()) / tokens if tokens else 0.0
