"""Controls, which test the comparison itself: the reference against plain transformers, and the subject's repeat."""

from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import PLAIN_CONTROL, REFERENCE_CONTROL, SUBJECT_CONTROL
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import logit_gap, own_gap, reply_distance
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.survey import top_logprobs
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import Baseline
from llava_trt.wording import amount, number


def second_run(baseline: Baseline, flow: Flow) -> tuple[str, Record]:
    """By transformers' own `generate` where that can take the request, and otherwise stage by stage again."""
    plain = baseline.side.run(language_steps.plain_generate, flow.case, baseline.budget(flow.case))
    if plain.ok and "logits" in plain:
        return PLAIN_CONTROL, plain
    again = Flow(flow.case, baseline.side.under("again"))
    return REFERENCE_CONTROL, again.side.run(
        language_steps.reply, again.prompt, again.embeds, baseline.sampling(flow.case)
    )


@check("the reference")
def reference(study: Study) -> None:
    flow, answers = study.flows[0], study.baseline.answers
    gap = max(
        logit_gap(answers[one.case].top, top_logprobs(study.baseline.reply(one)["logits"])) for one in study.flows
    )
    evidence = f"Stage by stage, the reference's likeliest logits are {number(gap)} away from those of its answers."
    study.found.add(None, REFERENCE_CONTROL, evidence, error=gap, floor=study.floors.logit_noise)
    name, second = second_run(study.baseline, flow)
    if name != PLAIN_CONTROL:
        study.found.skip("the reference against transformers' plain generate, which could not run this request here")
    if not (distance := reply_distance(study.baseline.reply(flow), second)):
        study.found.skip(f"the {name}")
        return
    run = "transformers' plain generate" if name == PLAIN_CONTROL else "A second run of the reference"
    evidence = f"{run} {_moved(distance.relative)} the reference gives stage by stage."
    floor = study.floors.language(study.baseline.passage(flow).length).relative
    study.found.add(None, name, evidence, error=distance.relative, floor=floor)


@check("a second run of the engine", "takes requests", "shows logits or odds")
def repeat(study: Study) -> None:
    flow, subjects = study.flows[0], (study.subject, study.subject.under("again"))
    budget = study.baseline.budget(flow.case)
    earlier, alone = study.answers.get(flow.case), study.alone(flow.case)
    if earlier and alone and own_gap(earlier, alone) == 0:
        study.found.add(None, SUBJECT_CONTROL, "Asked twice, the engine gives the same odds.", error=0)
        return
    if distance := reply_distance(subjects[0].reply(flow.case, budget), subjects[1].reply(flow.case, budget)):
        floor = study.floors.language(study.baseline.passage(flow).length).relative
        evidence = f"A second run of the engine {_moved(distance.relative)} the first gave."
        study.found.add(None, SUBJECT_CONTROL, evidence, error=distance.relative, floor=floor)
        return
    first, second = (subject.answer(flow.case, budget) for subject in subjects)
    if first and second and (gap := own_gap(first, second)) is not None:
        evidence = f"Asked twice, the engine's likeliest logits differ by {number(gap)}."
        study.found.add(None, SUBJECT_CONTROL, evidence, error=gap, floor=study.floors.logit_noise)
    else:
        study.found.skip(f"the {SUBJECT_CONTROL}")


def _moved(relative: float) -> str:
    return f"gives logits {amount(relative)} away from those that" if relative else "gives the logits that"
