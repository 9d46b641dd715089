"""The dtype of a subject that does not state it. To assume a rough one would pass faults as its rounding."""

from collections.abc import Sequence

import numpy as np

from llava_trt.diagnosis.checks.study import expected_answer
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.measurements import CHOSEN_TOKENS, Measurements
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import answer_gap
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.survey import TOP, greedy
from llava_trt.diagnosis.reference.baseline import probe_answers
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.errors import validated
from llava_trt.numerics.floor import NOISE_MULTIPLE
from llava_trt.options import DType, LoadOptions, flag_for
from llava_trt.requests.cases import Case

_ROUGHEST: DType = "bfloat16"
# Float32 rounding alone moves the likeliest logits by less than this, and no 16-bit dtype comes so close.
SAME_ODDS = 1e-4
# A logit is 128 to 256 steps of bfloat16 in size, and 1,024 to 2,048 steps of float16.
_SIZES: dict[DType, tuple[int, int]] = {"bfloat16": (64, 384), "float16": (768, 3072)}
_STEPS = 2.0 ** np.arange(-12, 1)
_LEAST_GAPS, _ON_A_GRID = 14, 0.9


def find_precision(
    runner: Runner, cases: Sequence[Case], options: LoadOptions, found: Measurements
) -> tuple[Precision, str | None]:
    """What the user says counts first, then what the subject says, and then what its numbers show.

    With it comes the flag that would give a dtype which had to be assumed.
    """
    subject = runner.subject
    said = {} if "pipeline" in subject.shows else options.model_dump(exclude_none=True)
    known = {name: value for name in Precision.model_fields if (value := said.get(name) or getattr(subject, name))}
    if "dtype" in known:
        known = {"vision_dtype": known["dtype"]} | known
    elif shown := _dtypes_shown(runner, cases):
        found.note(f"No --dtype was given. The engine's odds show that it computes in {shown['dtype']}.")
        known = shown | known
    dtype = known.get("dtype", _ROUGHEST)
    assumed = {"dtype": dtype, "vision_dtype": _ROUGHEST, "embeds_dtype": dtype}
    precision = validated(Precision, assumed | known, "subject's").against(runner.reference.profile)
    found.floor = precision.name
    flag = next((flag_for(name) for name in ("dtype", "vision_dtype") if name not in known), None)
    if flag and runner.reference.dtype == _ROUGHEST:  # No dtype of the engine's would take that rounding away.
        found.note(f"No {flag} was given, so the engine was allowed {_ROUGHEST}'s rounding, which the reference has.")
        return precision, None
    return precision, flag


def _dtypes_shown(subject: Runner, cases: Sequence[Case]) -> dict[str, DType]:
    """Those of `dtype` and `vision_dtype` that the subject's odds establish."""
    if subject.shows.isdisjoint({"odds", "logits"}):
        return {}
    if "requests" not in subject.takes:
        return _by_grid(subject, cases[: len(probes.QUESTIONS)])
    # To agree with a 16-bit reference to the last bit is no sign of float32.
    if subject.reference.dtype != "float32" or not _agrees(subject, probes.about(None)):
        return _by_grid(subject, probes.about(None))
    tower_agrees = not subject.reference.profile.reads_images or _agrees(subject, probes.about(pictures.flat()))
    return {"dtype": "float32", "vision_dtype": "float32"} if tower_agrees else {"dtype": "float32"}


def odds_gap(subject: Runner, cases: Sequence[Case]) -> float:
    """From the reference's odds for the subject's own tokens. Infinite if the two cannot be compared."""
    gaps = []
    for case, own in probe_answers(subject.reference.side, cases).items():
        got = subject.answer(case, probes.NEW_TOKENS)
        expected = got and not got.error and expected_answer(subject, case, probes.NEW_TOKENS, own, ["input_ids"])
        if got and expected and got.prompt_tokens in (None, expected.prompt_tokens):
            gaps.append(answer_gap(expected, got))
    return max((gap for gap in gaps if gap is not None), default=np.inf)


def _agrees(subject: Runner, cases: Sequence[Case]) -> bool:
    return odds_gap(subject, cases) <= SAME_ODDS


def _by_grid(subject: Runner, cases: Sequence[Case]) -> dict[str, DType]:
    """Logits that have been through 16 bits lie whole steps apart, and log-probabilities keep those distances."""
    reference, pairs = subject.reference, []
    for case in cases:
        answer, flow = subject.answer(case, case.max_new_tokens or probes.NEW_TOKENS), Flow(case, reference.side)
        sampling = greedy(reference.profile.sampling, probes.NEW_TOKENS)
        if answer and (own := flow.side.run(language_steps.reply, flow.prompt, flow.embeds, sampling)).ok:
            # Log-probabilities hide the logits' size, so the reference's stands in.
            for top, logits in zip(answer.top, -np.sort(-own["logits"])[:, 1:TOP], strict=False):
                pairs += [(gap, abs(size)) for gap, size in zip(-np.diff(top), logits, strict=False) if gap > 0]
    if len(pairs) < _LEAST_GAPS:
        return {}
    gaps, sizes = np.array(pairs).T
    off_grid = np.abs(gaps[:, None] - np.round(gaps[:, None] / _STEPS) * _STEPS)
    steps = (_STEPS * (off_grid < _STEPS[0] / 32)).max(axis=1)
    if np.mean(steps > 0) < _ON_A_GRID:
        return {}
    # Half of all distances are an even number of steps, and so seem to lie on a coarser grid.
    size = np.quantile(sizes[steps > 0] / steps[steps > 0], 0.75)
    dtype = next((dtype for dtype, (least, most) in _SIZES.items() if least <= size <= most), None)
    return {"dtype": dtype, "vision_dtype": dtype} if dtype else {}


def doubt_assumed_rounding(found: Measurements, flag: str) -> None:
    """What agrees as closely as float32 does needs no assumption. Anything more may be rounding, or a fault.

    Replies alone can never show a dtype, so their pass says what it allowed.
    """
    judged = [(check.error, check.floor) for check in found.checks if check.decisive and check.floor]
    if any(check.name == CHOSEN_TOKENS for check in found.checks):
        found.note(
            f"The engine's replies do not show its dtype, so {_ROUGHEST}'s rounding was allowed. "
            f"If it has a finer one, give {flag}."
        )
    elif found.flips or any(error > NOISE_MULTIPLE * floor.minimum for error, floor in judged):
        what = "whether the small differences are 16-bit rounding or a fault, as the engine's numbers do not show"
        found.skip(f"{what} its dtype (give it with {flag})", essential=True)
