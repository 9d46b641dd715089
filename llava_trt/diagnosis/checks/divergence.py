"""The mean KL that a budget is held to: from end to end, along the reference's replies to an even sample of rows.

The rows that are followed stage by stage would not do, since most of them are chosen for having flipped.
"""

import math
from statistics import fmean

from llava_trt.diagnosis.asking.cases import spread
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Divergence
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.numerics.metrics import comparable_steps, kl_divergence
from llava_trt.progress import progress

ROWS = 32


def mean_kl(study: Study) -> Divergence | None:
    """None if the subject shows no logits. A reply that it fails to give counts as infinitely far."""
    if "logits" not in study.subject.shows:
        return None
    baseline, side, expected, values = study.baseline, study.reference.side, {}, list[list[float]]()
    cases = spread(baseline.cases, max(ROWS, len(baseline.controls)))
    with progress("Measuring the mean KL", 2 * len(cases)) as advance:
        # All of the reference's first, so that two sides that do not fit together change places once.
        for case in cases:
            flow, token_ids = Flow(case, side), list(baseline.answers[case].token_ids)
            expected[case] = side.run(language_steps.prefill_path, flow.prompt, flow.embeds, token_ids)
            advance(1)
        for case in (case for case in cases if expected[case].ok):
            token_ids = list(baseline.answers[case].token_ids)
            got = study.subject.reply(case, len(token_ids), forced_ids=token_ids)
            if got.error or got.blocked:
                values.append([math.inf])
            elif got.ok and "logits" in got:
                known = comparable_steps(token_ids, got["token_ids"])
                sides = expected[case]["logits"][-len(token_ids) :], got["logits"]
                values.append(kl_divergence(*(logits[:known, study.columns] for logits in sides)).tolist())
            advance(1)
    tokens = [value for row in values for value in row]
    return Divergence(mean=fmean(tokens), rows=len(values), tokens=len(tokens)) if tokens else None
