"""Each side's prompt embeddings through each side's language model."""

from statistics import fmean

from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.route import CONTROL_ROWS, route_obstacle
from llava_trt.diagnosis.checks.study import Study, shown_before
from llava_trt.diagnosis.measurements import Pairing, SideName
from llava_trt.diagnosis.recording import language_steps as steps
from llava_trt.diagnosis.recording.distances import LogitDistance, reply_distance
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.traces import Record

# The engine's two first, as it is the side that is loaded.
PAIRINGS: tuple[tuple[SideName, SideName], ...] = (
    ("engine", "engine"),
    ("reference", "engine"),
    ("engine", "reference"),
    ("reference", "reference"),
)
Points = tuple[str, ...]
_HANDED_OVER: Points = ("input_ids", "inputs_embeds")
_BY_FEATURES = "The engine takes no whole prompt. It was given image features, and made the text rows itself."


@check("injection")
def injection(study: Study) -> None:
    """KL and top-1 cover each reply up to its first token that differs: later logits answer another question."""
    subject, columns = study.subject, study.columns
    flows, handed = study.flows, _HANDED_OVER
    if "inputs_embeds" not in subject.visible:
        flows, handed = [flow for flow in flows if flow.case.has_images], ("image_embeds",)
        if not (flows and "image_embeds" in subject.takes and subject.subject.places_features):
            return study.lacks("each side's embeddings in the other's language model", "visible inputs_embeds")
    for source, target in PAIRINGS:
        verb = "takes" if target == "engine" else "shows"
        what = f"the {source}'s embeddings in the {target}'s language model"
        if source != target and handed[-1] not in getattr(subject, verb):
            study.lacks(what, f"{verb} {handed[-1]}")
            continue
        rows, flips, distances, obstacle = 0, 0, list[LogitDistance](), None
        for flow in flows:
            reply, text = _run(study, flow, source, target, handed)
            if text.unavailable:
                obstacle = text.obstacle
                continue
            rows += 1
            flips += not study.agrees(flow.case, text)
            distances += filter(None, [reply_distance(study.baseline.reply(flow), reply, columns)])
        if rows and (source, target) == ("reference", "engine"):
            obstacle = route_obstacle(study, handed, [flow.case for flow in flows[:CONTROL_ROWS]])
            rows *= obstacle is None
        if not rows:
            study.found.skip(f"{what}, as {obstacle}")
            continue
        kl = [value for distance in distances for value in distance.kl]
        agreeing = sum(distance.top1 * len(distance.kl) for distance in distances)
        figures = {"kl": fmean(kl), "top1_agreement": agreeing / len(kl)} if kl else {}
        study.found.injection.insert(0, Pairing(embeds=source, language=target, rows=rows, flips=flips, **figures))
        if source != target and handed != _HANDED_OVER:
            study.found.note(_BY_FEATURES)
    return None


def _run(study: Study, flow: Flow, source: SideName, target: SideName, handed: Points) -> tuple[Record, Record]:
    """The reply, and its text."""
    case, side = flow.case, study.reference.side
    if target == "engine":
        given = flow.at(handed if source == "reference" else ())
        reply = study.subject.reply(case, study.baseline.budget(case), given)
        return reply, study.subject.text(case, reply)
    if source == "reference":
        return study.baseline.reply(flow), Record({"text": study.baseline.answers[case].text})
    flow = Flow(case, side, shown_before(study.subject, case, _HANDED_OVER, {}))
    sampling = study.baseline.sampling(case)
    reply = side.run(steps.reply, flow.prompt, flow.embeds, sampling)
    return reply, side.run(steps.detokenize, reply, sampling.stop)
