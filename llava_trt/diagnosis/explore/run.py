"""Exploring, as a step of a diagnosis or as the whole of one that has no reference."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explore import rules
from llava_trt.diagnosis.explore.asking import Asker, Refused, Spent
from llava_trt.diagnosis.explore.conditions import PICTURE, TEXT, Condition
from llava_trt.diagnosis.explore.explorer import Explorer
from llava_trt.diagnosis.explore.oracle import TransformersOracle
from llava_trt.diagnosis.explore.requests import Request
from llava_trt.diagnosis.explore.trials import Bench, Trial
from llava_trt.diagnosis.measurements import AGAINST_ITSELF, Flip, Measurements, Said, Tried
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.diagnosis.verdict import judge
from llava_trt.numerics.floor import FAULT_MULTIPLE
from llava_trt.progress import progress
from llava_trt.requests.cases import Case
from llava_trt.wording import listed, place

MOST_REQUESTS, MOST_IN_A_SWEEP = 400, 2000
AS_LOGGED = "your requests' stop strings and streams"
# How far rounding moves a logit of a trained model, where there is no reference to measure it on.
ROUNDING = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.06}
ROUNDED_ACTIVATIONS = 0.15
_FAMILIES = {
    "picture": "pictures of other formats and sizes",
    "conversation": "conversations of other shapes",
    "length": "prompts and replies longer than these",
    "state": "repeats, cancellations and other sequences of requests",
    "reply": "streaming, stop strings and sampling at a temperature above 0",
}


def most_requests(settings: DiagnoseOptions) -> int:
    return (MOST_IN_A_SWEEP if settings.sweep else MOST_REQUESTS) if settings.explore is None else settings.explore


def explore_alone(
    subject: Subject, dtype: str | None, settings: DiagnoseOptions, found: Measurements, only: Collection[str] | None
) -> dict[str, str]:
    """The engine is held against itself. Gives the files of the requests that fail."""
    found.floor = dtype = dtype or subject.dtype or "bfloat16"
    noise = ROUNDED_ACTIVATIONS if subject.rounds_activations else ROUNDING[dtype]
    explorer = Explorer(Bench(Asker(subject, None, most_requests(settings)), None, noise), found, settings.sweep, only)
    explorer.run()
    close(explorer, found, only)
    by_name = {one.name: one for one in found.conditions}
    for base in filter(None, map(by_name.get, (TEXT, PICTURE))):  # A model without a tower refuses a picture.
        if base.status == "refused" and (base.name == TEXT or not base.detail.startswith("HTTP 4")):
            found.skip(f"{base.name}, on which the engine failed ({base.detail})", essential=True)
    unjudged = _unjudged(found, PICTURE in by_name and by_name[PICTURE].status != "refused")
    if only is None and (missing := [family for family in unjudged if family != "conversation"]):
        found.skip(f"any condition of {listed(missing, joiner='or')} (the report's table says why)", essential=True)
    found.skip("whether it answers as transformers does, which needs --reference")
    return explorer.files


def explore(study: Study, settings: DiagnoseOptions, only: Collection[str] | None) -> dict[str, str]:
    """Gives the files of the requests that fail."""
    files = _explore(study, settings, only)
    list_unexplored(study.found, study.reference.profile.reads_images)
    return files


def list_unexplored(found: Measurements, has_pictures: bool) -> None:
    for family in _unjudged(found, has_pictures):
        found.skip(f"{_FAMILIES[family]}, which were not explored")


def _unjudged(found: Measurements, has_pictures: bool) -> list[str]:
    judged = {one.family for one in found.conditions if one.status in ("agrees", "differs") and not one.general}
    return [family for family in _FAMILIES if family not in judged and (has_pictures or family != "picture")]


def _explore(study: Study, settings: DiagnoseOptions, only: Collection[str] | None) -> dict[str, str]:
    subject, found, most = study.subject.subject, study.found, most_requests(settings)
    logged = [case for case, said in study.answers.items() if (case.stop or case.stream) and not said.error]
    if "requests" not in subject.takes or not (most or logged):
        _doubt_what_was_not_repeated(found, only)
        return {}
    noise = max(study.floors.top_deviation.value, ROUNDED_ACTIVATIONS * subject.rounds_activations)
    if found.blames("language", "prefill", "decode"):  # Its rounding need not be the reference's.
        noise = max(noise, ROUNDING[study.floors.precision.dtype])
    bench = Bench(Asker(subject, study.subject, math.inf), TransformersOracle(study), noise)
    explorer = Explorer(bench, found, settings.sweep, only if most else ())
    failing = None
    with suppress(Spent):
        failing = _as_logged(study, bench, logged)
    bench.asker.sent, bench.asker.most = 0, most  # Those were the user's.
    if failing:
        explorer.cut_down(*failing)
    if most:
        explorer.run()
        with suppress(Spent, Refused):
            _shrink_a_flip(study, explorer)
    close(explorer, found, only)
    study.triggers = explorer.triggers
    return explorer.files


def close(explorer: Explorer, found: Measurements, only: Collection[str] | None) -> None:
    found.explored = explorer.bench.asker.sent
    if outage := explorer.bench.asker.outage:
        found.lapsed = True
        found.skip(f"the rest of the conditions, as the engine stopped answering ({outage})", essential=True)
    _doubt_what_was_not_repeated(found, only)


def _doubt_what_was_not_repeated(found: Measurements, only: Collection[str] | None) -> None:
    judged = {one.name for one in found.conditions if one.status in ("agrees", "differs")}
    for name in (name for name in only or () if name not in judged):
        found.skip(f"{name}, which differed before and could not be tried now", essential=True)


def _as_logged(study: Study, bench: Bench, cases: list[Case]) -> tuple[Trial, Tried] | None:
    """Each reply must be the engine's own whole one, cut at the first stop string. Gives one that surely is not."""
    found, takes, failed, refusal = study.found, study.subject.takes, list[tuple[Case, str, Trial]](), ""
    condition = Condition(
        AS_LOGGED,
        "your data",
        ("detokenize", "sampling"),
        Request(()),
        rule=rules.stops,
        twin=lambda request: replace(request, settings={}),
    )
    if cases and "settings" not in takes:
        found.skip(f"{AS_LOGGED}, which the engine cannot be asked for")
    if not cases or "settings" not in takes:
        return None
    with progress("Asking with each request's stop strings and stream", len(cases)) as advance:
        for case in cases:
            settings = {"stop": list(case.stop) or None, "stream": (case.stream and "streams" in takes) or None}
            request = Request.of(case, study.baseline.budget(case)).setting(**settings)
            try:
                text = bench.asker.ask(request).reply.text if request.settings else None
                if text is not None and text.strip() != case.stopped(study.answers[case].text).strip():
                    failed += [(case, text, trial) for trial in [bench.run(condition, request)] if trial.fails]
            except Refused as error:
                refusal = str(error)
            advance(1)
    # A close call may tip one reply. It does not give the same wrong text twice, with a right one between.
    sure = [trial for _, text, trial in failed if trial.heard and trial.heard.reply.text == text]
    tried = Tried(
        name=AS_LOGGED, family="your data", status="refused" if refusal else "agrees", detail=refusal or AGAINST_ITSELF
    )
    found.conditions.append(tried)
    if refusal:
        found.skip(f"some of {AS_LOGGED}, as the engine refused ({refusal})", essential=True)
    for case, text, trial in failed:
        tried.status, tried.settled, tried.span, tried.detail = "differs", bool(sure), trial.span, trial.evidence
        tried.rows.append(case.index)
        if all(flip.index != case.index for flip in found.flips):
            texts = {"reference": case.stopped(study.baseline.answers[case].text), "engine": text}
            sides = {side: Said(text=said, choice=case.choice(said)) for side, said in texts.items()}
            about = {"question": case.row.question, "options": case.row.options, "answer": case.row.answer}
            found.flips.append(Flip.model_validate({"index": case.index, "margin": None, **about, **sides}))
    return (sure[0], tried) if sure else None


def _shrink_a_flip(study: Study, explorer: Explorer) -> None:
    """For a fault that no request of our own shows."""
    judged = judge(study.found)
    causes = [cause for cause in judged.causes if not cause.conditions]
    close_calls = {flip.index for flip in judged.near_ties}
    cases = [case for case in study.flipped if case.index not in close_calls and not case.conversation().raw]
    for case in cases[:2] if causes else ():
        request, name = Request.of(case, min(study.baseline.budget(case), 32)), f"your {place(case.index)}"
        stages = tuple(dict.fromkeys(stage for cause in causes for stage in cause.stages))
        condition = Condition(name.replace("your the", "your"), "your data", stages, request, replayed=True)
        if ((trial := explorer.bench.run(condition, request)).multiple or 0) > FAULT_MULTIPLE:
            tried = Tried(name=condition.name, family="your data", status="differs", general=True)
            explorer.cut_down(trial, tried)
            study.found.conditions.append(tried)
            return
