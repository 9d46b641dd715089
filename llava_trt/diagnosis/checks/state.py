"""The subject against itself: with extra outputs, among neighbours in a batch, and with warm caches."""

import math
from typing import Any

from llava_trt.diagnosis.checks import controls, language, odds
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.measurements import blames
from llava_trt.diagnosis.recording import state_steps
from llava_trt.diagnosis.recording.distances import own_gap
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.stages import Stage
from llava_trt.numerics.floor import NoiseFloor
from llava_trt.requests.cases import Case, spread
from llava_trt.wording import amount, count, listed, number, place

EXTRA_OUTPUTS = "extra outputs"
PROBED_ROWS = 2
ASKED_AGAIN = 8
_BATCH_FIX = "Run one request at a time for now, and look at padding, masks and positions in mixed batches."
_CACHE_FIX = "Turn the prefix cache off for now, and make its key cover the image."


@check("whether asking for logits changes the tokens", "shows pipeline", "shows logits")
def extra_outputs(study: Study) -> None:
    side, flows = study.pipeline.side, study.pipeline_flows[:PROBED_ROWS]
    runs = [side.run(state_steps.instrumented, flow.prompt, flow.embeds) for flow in flows]
    if not (runs := [run for run in runs if run.ok]):
        study.found.skip("whether asking for logits changes the tokens")
    elif changes := [change for run in runs for change in run["changes"]]:
        change = max(changes, key=lambda change: change["margin"])
        stage: Stage = "sampling" if not change["logits_moved"] else "decode" if change["step"] else "prefill"
        evidence = (
            f"Asking for {change['output']} changes token {change['step'] + 1} of the reply, "
            f"across a margin of {number(change['margin'])} in the logits."
        )
        fix = "Build the engine without gathering logits for all tokens, or with a release in which that works."
        _add(study, stage, EXTRA_OUTPUTS, evidence, change["margin"] / 2, study.floors.logit_noise, fix=fix)
    else:
        study.found.add(None, EXTRA_OUTPUTS, f"Asking for {listed(runs[0]['outputs'])} changes no token.", error=0)


@check("each batch size in turn", "shows pipeline", "shows logits")
def batches(study: Study) -> None:
    largest, flows = study.pipeline.profile.max_batch_size, study.language_flows[: state_steps.DISTINCT_REQUESTS]
    if largest == 1 or not flows:
        study.found.skip("batches" + ", as this engine runs one request at a time" * (largest == 1))
        return
    every_size = bool(study.sweep)
    sizes = [size for size in range(2, largest) if every_size and (size <= 9 or size.bit_count() == 1)] + [largest]
    study.found.skip(f"batches above {largest}" if every_size or largest == 2 else f"batch sizes other than {largest}")
    prompts, embeds = [flow.prompt for flow in flows], [flow.embeds for flow in flows]
    run = study.pipeline.side.run(state_steps.batched, prompts, embeds, sizes)
    errors = (
        {f"in a batch of {size}": error for size, error in zip(sizes, run["errors"], strict=True)} if run.ok else {}
    )
    _add_state(study, "batches", run, errors, "the same request alone", study.advice("batches", _BATCH_FIX))


@check("runs that bypass the prefix cache", "shows pipeline", "shows logits")
def caches(study: Study) -> None:
    if not (flows := study.pipeline_flows):
        study.found.skip("runs that bypass the prefix cache")
        return
    inputs = {"": (flows[0].prompt, flows[0].embeds)}
    inputs |= {f" of {passage.last + 1} tokens": passage.inputs[:2] for passage in study.sweep[1::2] + study.sweep[-1:]}
    runs = {length: study.pipeline.side.run(state_steps.cached, *pair, bool(length)) for length, pair in inputs.items()}
    errors = {
        f"for {name}{length}": run["errors"][name] for length, run in runs.items() if run.ok for name in run["errors"]
    }
    _add_state(study, "caches", runs[""], errors, "a run that bypasses the cache", study.advice("caches", _CACHE_FIX))


@check("rows among the others against the same rows alone", "takes requests", "shows logits or odds")
def rows_alone(study: Study) -> None:
    """This also sees a cache of image features."""
    gaps: dict[Case, float] = {}
    # A row's reply may be too short to meet another's in a batch.
    crowd = probes.crowd() if study.subject.subject.concurrency > 1 else []
    replies = zip(crowd, study.subject.survey(crowd, study.baseline.budget), strict=True)
    answers = study.answers | {case: answer for case, answer in replies if answer}
    for case in dict.fromkeys([*(flow.case for flow in study.flows), *spread(study.flipped, ASKED_AGAIN), *crowd]):
        together, alone = answers.get(case), study.alone(case)
        if together and alone and not alone.error:
            gap = math.inf if together.error and "pipeline" in study.subject.shows else own_gap(alone, together)
            gaps |= {} if gap is None else {case: gap}
    if gaps:
        case = max(gaps, key=gaps.__getitem__)
        error = answers[case].error
        change = f"raised {error}" if error else f"has logits up to {number(gaps[case])} away"
        evidence = f"Among the others and with caches on, {place(case.index)} {change}, against its run alone."
        if not gaps[case]:
            evidence = f"Alone, {count(len(gaps), 'prompt')} gave the same logits as among the others."
        _add(study, "batching", "rows alone", evidence, gaps[case], study.floors.logit_noise)


def _add_state(study: Study, name: str, run: Record, errors: dict[str, float], baseline: str, fix: str) -> None:
    if not run.ok:
        flows, budget = study.language_flows[: state_steps.DISTINCT_REQUESTS], study.baseline.budget
        given = [(flow.case, flow.at(("input_ids", "inputs_embeds"))) for flow in flows]
        if all(study.subject.reply(case, budget(case), values).ok for case, values in given):
            study.found.add("batching", name, f"With {name}, the engine raised {run.error}.", error=1, fix=fix)
        else:
            study.found.skip(f"{name}, as the engine fails on single requests")
        return
    passages = [*map(study.baseline.passage, study.flows), *study.sweep]
    floor = study.floors.language(max(passage.length for passage in passages)).relative
    faulty = [case for case, error in errors.items() if floor.judge(error) == "fault"]
    case = faulty[0] if faulty else max(errors, key=errors.__getitem__)
    evidence = f"The logits {case} are {amount(errors[case])} away from {baseline}."
    if not errors[case]:
        evidence = f"With {name}, the logits equal those of {baseline}."
    _add(study, "batching", name, evidence, errors[case], floor, fix=fix)


def _add(study: Study, stage: Stage, name: str, evidence: str, error: float, floor: NoiseFloor, **fields: Any) -> None:
    """A difference that something else could also cause is neither passed nor blamed."""
    rival = None
    if floor.judge(error) != "noise":
        rival = _other_reason(study, name)
        if study.subject.subject.rounds_activations and (rounded := study.floors.rounded_activations()):
            # Rounding to 8 bits turns the last digit of a sum into a visible change.
            size = rounded.largest_change if floor is study.floors.logit_noise else rounded.relative
            floor = NoiseFloor(size, floor.value)
            rival = rival or ("rounding activations to 8 bits" if floor.judge(error) == "noise" else None)
        elif study.subject.subject.rounds_activations:
            rival = rival or "rounding activations to 8 bits"
    if rival:
        study.found.skip(f"{name}, where a difference cannot be told from the effect of {rival}")
        study.found.add(stage, name, evidence, error=1, decisive=False)
        study.found.unvouched.append(stage)
    else:
        study.found.add(stage, name, evidence, error=error, floor=floor, **fields)


def _other_reason(study: Study, name: str) -> str | None:
    if any(found.unsettled for found in controls.repeat(study)):
        return "the engine's own unsteadiness"
    # A warm cache changes what is prefilled, so a fault of prefill alone shows there a second time.
    others = [language.logits, language.tokens, odds.odds, *[extra_outputs] * (name != EXTRA_OUTPUTS)]
    faults = [found for one in others for found in one(study) if found.is_fault]
    in_prefill = blames(faults, "prefill") and not any(found.stages == ("decode",) for found in faults)
    return "the fault in the language model" if in_prefill and name != "batches" else None
