"""The same tokens through the engine's prefill and through its cached decode path, from the reference's embeddings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from llava_trt.diagnosis.checks.experts import median_token
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.phrases import beside
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Curve, Finding
from llava_trt.diagnosis.recording import language_steps as steps
from llava_trt.diagnosis.recording.choosing import replayed_scores
from llava_trt.diagnosis.recording.distances import LogitDistance, from_position, logit_distance
from llava_trt.diagnosis.recording.routes import Values
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import Passage
from llava_trt.diagnosis.reference.floors import Floor
from llava_trt.diagnosis.stages import Stage, in_order, span_of, within_rounding
from llava_trt.numerics.floor import MIN_KL, first_gravest
from llava_trt.numerics.metrics import comparable_steps
from llava_trt.wording import amount, count, number

PATHS: tuple[Stage, ...] = ("prefill", "decode")
POSITION_BINS, SWEEP_BINS = 24, 64
_OVERFLOW_FIX = "This model's activations do not fit float16. Run it in bfloat16 or float32."


@dataclass(frozen=True)
class Reading:
    passage: Passage
    distance: LogitDistance | None
    error: str | None = None

    @property
    def relative(self) -> float:
        return self.distance.relative if self.distance else math.inf

    @property
    def worst_row(self) -> float:
        return self.distance.worst_row if self.distance else math.inf


class _Compared(NamedTuple):
    checks: list[Finding]
    curves: list[Curve]
    furthest: Passage | None = None
    """The passage on which prefill is furthest off, if that is beyond the noise."""


@check("the logits", "shows logits or odds", essential=True, by_span=True)
def logits(study: Study) -> None:
    compared = study.once(_compare)
    study.found.checks += compared.checks
    study.found.curves += compared.curves


def furthest_passage(study: Study) -> Passage | None:
    return study.once(_compare).furthest


def _compare(study: Study) -> _Compared:
    if "logits" not in study.subject.shows or not (passages := _passages(study)):
        return _Compared([], [])
    if "prompt_logits" not in study.subject.shows:
        study.lacks("logits inside the prompt", "shows prompt_logits")
    runs = _run(study, passages)
    checks, furthest = _check_forcing(study, runs), None
    readings = {passage: _read(study, passage, *run) for passage, run in runs.items()}
    rows = [passage for passage in readings if passage not in study.sweep]
    if not rows:
        study.found.skip("the logits, which the engine showed for no prompt", essential=True)
        return _Compared(checks, [])
    with_tower = "vision" in span_of("logits", study.subject.visible)
    floor = study.floors.language(max(passage.length for passage in rows), with_tower=with_tower)
    for path in PATHS:
        if found := [readings[passage][path] for passage in rows if path in readings[passage]]:
            checks.append(_with_span(study, _measure(study, path, "logits", found, floor), furthest is not None))
            if checks[-1].unsettled and path == "prefill":
                furthest = max(found, key=lambda reading: reading.relative).passage
            if usual := median_token(study, path, {reading.passage: reading.distance for reading in found}):
                in_prefill = any(one.unsettled and "prefill" in one.stages for one in checks)
                checks.append(_with_span(study, usual, in_prefill))
        else:
            study.found.skip(f"{path}, as no reply has a second token to compare", "requests" in study.subject.takes)
        if swept := [readings[passage][path] for passage in study.sweep if path in readings[passage]]:
            by_length, passage = _check_sweep(study, path, swept)
            checks.append(by_length)
            if by_length.unsettled and path == "prefill":
                furthest = furthest or passage
    curves = [_curve("KL by position", [readings[passage] for passage in rows], study.floors.samples, POSITION_BINS)]
    if study.sweep:
        floors, in_sweep = (
            filter(None, map(study.floors.of_passage, study.sweep)),
            map(readings.__getitem__, study.sweep),
        )
        curves.append(_curve("KL by position, in the sweep", list(in_sweep), floors, SWEEP_BINS))
    return _Compared(checks, curves, furthest)


def _passages(study: Study) -> list[Passage]:
    """From the reference's embeddings or, where the subject cannot be given those, from as much as it shows."""
    flows = [study.align(flow, "logits").reference for flow in study.language_flows]
    passages = [study.baseline.passage(flow) for flow in flows if flow.prompt.ok and flow.embeds.ok]
    if not (passages := [passage for passage in passages if passage.expected.ok]):
        study.found.skip("the language model, as the two sides could not be given the same embeddings", essential=True)
        return []
    longest = max(passage.length for passage in [*passages, *study.sweep])
    if longest < study.baseline.limit:
        can_sweep = {"pipeline", "inputs_embeds"} <= study.subject.shows and not study.sweep
        study.found.skip(
            f"prefill and decode apart, at lengths above {longest:,} tokens" + " (try --sweep)" * can_sweep
        )
    return [*passages, *study.sweep]


def _run(study: Study, passages: Sequence[Passage]) -> dict[Passage, tuple[Record | None, Record]]:
    """One prefill over the prompt and the tokens, if the subject shows that; and the tokens one by one."""
    subject, runs = study.subject, {}
    for passage in passages:
        given, prefilled = _given(study, passage), None
        if "prompt_logits" in subject.shows:
            (prefilled,) = subject.show("prompt_logits", passage.case, given, **passage.in_one_pass)
        decoded = subject.reply(passage.case, len(passage.token_ids), given, forced_ids=passage.token_ids)
        if not decoded.unavailable and (not decoded.ok or "token_ids" in decoded):
            placed = from_position(decoded, passage.last) if decoded.ok else decoded
            runs[passage] = None if prefilled and prefilled.unavailable else prefilled, placed
    return runs


def _given(study: Study, passage: Passage) -> Values:
    if "inputs_embeds" in study.subject.takes:
        return passage.given
    return study.align(next(flow for flow in study.flows if flow.case is passage.case), "logits").given


def _followed(study: Study, passage: Passage, decoded: Record) -> tuple[Record, int]:
    """The reference's logits along the engine's own tokens, and how many steps they cover."""
    tokens = decoded["token_ids"]
    shared = comparable_steps(passage.token_ids, tokens)
    if shared < len(tokens):
        forced = study.reference.side.run(steps.prefill_path, passage.prompt, passage.embeds, tokens)
        if forced.ok:
            return forced, len(tokens)
    return passage.expected, shared


def _read(study: Study, passage: Passage, prefilled: Record | None, decoded: Record) -> dict[Stage, Reading]:
    """The first token's logits come from the prefill, whichever request they were part of."""
    readings: dict[Stage, Reading] = {}
    parts = [] if prefilled is None else [(prefilled, range(passage.length))]
    if decoded.ok:
        parts.append((decoded, range(passage.last + 1)))
        expected, known = _followed(study, passage, decoded)
        later = range(passage.last + 1, passage.last + known)
        if distance := logit_distance(expected, [(decoded, later)], study.columns):
            readings["decode"] = Reading(passage, distance)
    else:
        readings["decode"] = Reading(passage, None, decoded.error)
    first = decoded if prefilled is None else prefilled
    distance = logit_distance(passage.expected, parts, study.columns) if first.ok else None
    return readings | {"prefill": Reading(passage, distance, first.error)}


def _measure(study: Study, path: Stage, name: str, readings: Sequence[Reading], floor: Floor) -> Finding:
    worst = max(readings, key=lambda reading: reading.relative)
    distances = [reading.distance for reading in readings if reading.distance]
    figures, fix = {}, None
    if distances:
        kl = fmean(value for distance in distances for value in distance.kl)
        figures = {"mean KL": kl, "top-1 agreement": fmean(distance.top1 for distance in distances)}
    if worst.error:
        evidence = f"For {worst.passage.name}, {path} raised {worst.error}."
    elif math.isinf(worst.relative):
        evidence = f"For {worst.passage.name}, {path} gives NaN or infinite logits."
    else:
        evidence = (
            f"{path.capitalize()} logits are off by up to {amount(worst.relative)} "
            f"{beside(worst.relative, floor.relative.value)}, with a mean KL of {number(figures['mean KL'])}."
        )
    if not floor.relative.usable:
        evidence += " transformers overflows at this precision too."
        fix = study.advice("overflow", _OVERFLOW_FIX)
    judged = floor.applied(worst.relative, max(reading.worst_row for reading in readings))
    return Finding(stage=path, name=name, evidence=evidence, figures=figures, fix=fix, **judged)


def _hidden(study: Study) -> list[Stage]:
    span = study.subject.span_of("logits", study.subject.visible)
    return [stage for stage in span if stage not in study.found.absent]


def _with_span(study: Study, found: Finding, prefill_drifts: bool) -> Finding:
    """Whatever the subject hides before its language model is judged with the prefill."""
    hidden = _hidden(study)
    if not found.unsettled:
        found.span = in_order([*found.stages, *(within_rounding(tuple(hidden)) if found.stage == "prefill" else ())])
    elif hidden != ["language"] and (found.stage == "prefill" or prefill_drifts):
        found.stage, found.span = "language", in_order([*hidden, *PATHS])
    return found


def _check_sweep(study: Study, path: Stage, readings: Sequence[Reading]) -> tuple[Finding, Passage]:
    """Each length has its own floor. The shortest length with the gravest result speaks for the sweep."""
    checks = []
    for reading in readings:
        floor = study.floors.language(reading.passage.length, study.floors.of_passage(reading.passage))
        checks.append(_measure(study, path, "logits by length", [reading], floor))
    gravest = first_gravest([found.judgement for found in checks])
    at = len(checks) - 1 if gravest is None else gravest
    found, passage = checks[at], readings[at].passage
    if found.judgement == "noise":
        found.evidence = (
            f"{path.capitalize()} agrees at {count(len(checks), 'length')}, up to {passage.length:,} tokens."
        )
    else:
        found.evidence = f"At {passage.length:,} tokens, {found.evidence[0].lower()}{found.evidence[1:]}"
    if at and found.judgement != "noise":
        found.evidence += f" At {readings[at - 1].passage.length:,} they agree."
        found.fix = found.fix or "Look at what changes with length: RoPE, masks, chunked prefill and cache blocks."
    return found, passage


def _check_forcing(study: Study, runs: dict[Passage, tuple[Record | None, Record]]) -> list[Finding]:
    decoded = {passage: run[1]["token_ids"] for passage, run in runs.items() if run[1].ok}
    if "forced_ids" not in study.subject.takes or not decoded:
        return []
    dropped = [passage for passage, tokens in decoded.items() if tokens != passage.token_ids]
    evidence = "Forced tokens come out as they were given."
    if dropped:
        evidence = f"Forced to emit {dropped[0].token_ids[:6]}, the engine emits {decoded[dropped[0]][:6]}."
    return [
        Finding(stage="sampling", name="forced tokens", evidence=evidence, error=len(dropped), decisive=bool(dropped))
    ]


@check("the chosen tokens", "shows output_ids", unless="shows logits or odds", by_span=True)
def tokens(study: Study) -> None:
    """With no logits to compare, the engine's tokens are put through the reference."""
    runs = _run(study, _passages(study))
    study.found.checks += _check_forcing(study, runs)
    if "forced_ids" in study.subject.takes or not runs:
        return
    shortfalls = []
    for passage, (_, decoded) in runs.items():
        if decoded.ok:
            expected, known = _followed(study, passage, decoded)
            rows = expected["logits"][expected["positions"].index(passage.last) :][:known]
            chosen, rules = decoded["token_ids"][: len(rows)], study.subject.rules
            scores = replayed_scores(*rules(passage.prompt, len(passage.token_ids), rows), chosen, rows)
            shortfalls += [float(row.max() - row[token]) for row, token in zip(scores, chosen, strict=True)]
    worst = max(shortfalls, default=math.inf)
    evidence = (
        f"Of {count(len(shortfalls), 'greedy token')}, the worst lies {number(worst)} below the reference's best."
    )
    found = study.found.add("language", "tokens", evidence, error=worst / 2, floor=study.floors.logit_noise)
    if found.unsettled:
        found.span = in_order([*_hidden(study), *PATHS, "sampling"])


def _curve(title: str, readings: Sequence[dict[Stage, Reading]], floors: Iterable[LogitDistance], bins: int) -> Curve:
    width = -(-max(paths["prefill"].passage.length for paths in readings) // bins)

    def binned(distances: Iterable[LogitDistance | None], least: float = 0) -> list[tuple[int, float]]:
        groups = defaultdict(list)
        for distance in filter(None, distances):
            for position, kl in zip(distance.positions, distance.kl, strict=True):
                groups[position // width * width].append(kl)
        return [(position, max(fmean(groups[position]), least)) for position in sorted(groups)]

    series = {str(path): binned(paths[path].distance for paths in readings if path in paths) for path in PATHS}
    floor = binned(floors, MIN_KL)
    return Curve(title=title, x_label="position", y_label="mean KL", series=series, floor=floor)
