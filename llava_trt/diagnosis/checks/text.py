"""What follows the logits, replayed on identical inputs: the sampler, the detokeniser and the scorer."""

import math

from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.recording import language_steps as steps
from llava_trt.diagnosis.recording.distances import lead_at, logit_gap, margins, parting
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import Baseline, probe_answers
from llava_trt.diagnosis.stages import Span
from llava_trt.language.request import Capability
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.floor import NoiseFloor
from llava_trt.requests.cases import Case
from llava_trt.wording import count, number, place, quoted

REPLAYED_REPLIES, PENALISED_TOKENS = 256, 16
# A sampler may apply its penalties in 16 bits.
SCORE_ROUNDING = 1e-4


def _floor(study: Study) -> NoiseFloor:
    return NoiseFloor(study.floors.logit_noise.measured, SCORE_ROUNDING)


def _plain_settings(study: Study) -> bool:
    """Whether the checkpoint's settings leave the likeliest token to be chosen."""
    sampling = study.baseline.sampling(study.baseline.cases[0])
    return sampling == Sampling(max_new_tokens=sampling.max_new_tokens, eos_token_ids=sampling.eos_token_ids)


def _with_probes(study: Study) -> dict[Case, Answer]:
    """A row's reply may be one letter. The probes, which such a subject has been asked already, are longer."""
    asked = "logits" not in study.subject.shows and "requests" in study.subject.takes
    cases = probes.standard(study.reference.profile.reads_images) if asked else []
    return study.answers | {case: answer for case in cases if (answer := study.alone(case))}


@check("the sampler", "shows logits or odds")
def sampler(study: Study) -> None:
    whole = "logits" in study.subject.shows
    if whole and "output_ids" in study.subject.visible:
        _check_endings(study)
    floor = _floor(study) if whole else NoiseFloor(0, SCORE_ROUNDING)
    shortfalls = {case: answer.shortfall for case, answer in _with_probes(study).items() if answer.top}
    # The replay shares its rules with our own engines, so it counts only where it also reproduces transformers.
    trusted = all(floor.judge(study.baseline.answers[case].shortfall) == "noise" for case in study.baseline.cases)
    if whole and "output_ids" not in study.subject.shows:
        study.lacks("the chosen tokens", "shows output_ids")
    elif not (whole or _plain_settings(study)):
        study.found.skip("the sampler's penalties, which the likeliest few logits are not enough to replay")
    elif not (shortfalls and trusted):
        reason = "the engine gave no logits" if trusted else "transformers applies a setting that the replay lacks"
        study.found.skip(f"the sampler, as {reason}", essential=whole or not trusted)
    else:
        wrong, worst = sum(floor.judge(gap) != "noise" for gap in shortfalls.values()), max(shortfalls.values())
        evidence = f"In {count(len(shortfalls), 'reply', 'replies')}, each token is the one that its logits call for."
        if wrong:
            evidence = f"In {count(wrong, 'reply', 'replies')}, the engine emits a token that its own logits and the "
            evidence += "settings rule out" + (
                "." if math.isinf(worst) else f", up to {number(worst)} behind the best."
            )
            evidence += _dropped_first_token(study)
        study.found.add("sampling", "token choice", evidence, error=worst, floor=floor)


def _dropped_first_token(study: Study) -> str:
    forced = study.reference.profile.sampling.forced_bos_token_id
    due = [got for case, got in study.answers.items() if study.baseline.answers[case].token_ids[:1] == (forced,)]
    if not (dropped := sum(got.token_ids[:1] not in ((), (forced,)) for got in due)):
        return ""
    return f" It leaves out the forced first token (forced_bos_token_id={forced}) in {dropped} of {len(due)}."


@check("penalties", "shows pipeline")
def processed_logits(study: Study) -> None:
    engine, flows = study.pipeline, study.pipeline_flows
    found = next((found for found in sampler(study) if found.name == "token choice"), None)
    if Capability.PROCESSED_LOGITS not in engine.profile.capabilities:
        study.found.skip("processed logits, which this engine does not give")
    if not (found and flows):
        return
    flow = max(flows, key=lambda flow: study.answers[flow.case].shortfall)
    sampling = study.baseline.sampling(flow.case, engine.profile.sampling)
    any_will_do = found.judgement == "noise" and "inputs_embeds" in study.subject.takes
    inputs = study.baseline.brief(flow).inputs[:2] if any_will_do else (flow.prompt, flow.embeds)
    if any_will_do:
        sampling = sampling.override(max_new_tokens=min(study.baseline.budget(flow.case), PENALISED_TOKENS))
    run = engine.side.run(steps.sampler, *inputs, sampling)
    if run.ok and run["gap"] is not None:
        evidence = f"Its processed logits lie {number(run['gap'])} from a replay of its settings."
        found = study.found.add("sampling", "processed logits", evidence, error=run["gap"], floor=_floor(study))
    if run.ok and found.judgement != "noise" and run["penalty"] not in (None, sampling.repetition_penalty):
        found.evidence = (
            f"The engine acts as if it applied repetition penalty {run['penalty']:g}, "
            f"though its settings say {sampling.repetition_penalty:g}."
        )
        found.fix = "Find where the runtime sets its own repetition penalty, and pass the request's value instead."


@check("the chosen tokens", "shows odds", unless="shows logits")
def choices(study: Study) -> None:
    """The reference's odds and yet another reply: the fault lies after the logits."""
    noise, answers = study.floors.logit_noise, _with_probes(study)
    expected = study.baseline.answers | probe_answers(
        study.reference.side, [c for c in answers if c not in study.answers]
    )
    findings = []
    for case, got in answers.items():
        if (own := expected.get(case)) is None or not (own.top and got.top) or _alike(case, own.text, got.text):
            continue
        at = parting(own, got)
        if (
            own.token_ids == got.token_ids
            or got.shortfall
            or noise.judge(logit_gap(own.top[: at + 1], got.top)) != "noise"
        ):
            continue
        margin = margins(own, got, study.reference.text_of).margin or 0
        sure = all(noise.judge(lead_at(own, step) / 2) == "fault" for step in range(len(own.top)))
        same_steps = len(own.top) == len(got.top) and noise.judge(logit_gap(own.top, got.top)) == "noise"
        if not (got.token_ids or same_steps) and "\ufffd" in own.text + got.text:
            continue  # A broken character hides where the tokens part, and the odds may differ there.
        span: Span = ("sampling",) if got.token_ids else ("sampling", "detokenize")
        if sure and same_steps and not got.token_ids and _plain_settings(study):
            span = ("detokenize",)
        # The runner-up's distance holds whichever token the engine chose.
        findings.append((min(margin, lead_at(own, at)) / 2 if not got.token_ids else margin / 2, span, case, own, got))
    if findings:
        error, span, case, own, got = max(findings, key=lambda finding: finding[0])
        evidence = f"For {place(case.index)}, the engine has the reference's odds, and yet says {quoted(got.text)} "
        evidence += f"where the reference says {quoted(own.text)}."
        if noise.judge(error) == "fault":
            study.found.add(span[0], "same odds", evidence, error=error, floor=noise, span=span)


def _alike(case: Case, expected: str, got: str) -> bool:
    """A reply that is cut short may end inside a character, and one that continues a turn may keep its space."""
    if case.conversation().continue_final:
        expected, got = expected.lstrip(), got.lstrip()
    return expected.rstrip("\ufffd") == got.rstrip("\ufffd")


def _check_endings(study: Study) -> None:
    wrong = [case for case, answer in study.answers.items() if not answer.ends_as_set]
    evidence = "Each reply ends at its end token or its length limit."
    if wrong:
        evidence = (
            f"In {count(len(wrong), 'prompt')}, such as {wrong[0].index}, the reply ends early or passes an end token."
        )
    study.found.add("sampling", "end of reply", evidence, error=len(wrong))


def known_texts(baseline: Baseline) -> dict[tuple[int, ...], str]:
    """Token ids, and the text that the reference makes of them."""
    texts = {}
    awkward = baseline.side.run(steps.awkward_tokens)
    if (decoded := baseline.side.run(steps.detokenize, awkward)).ok:
        texts[tuple(awkward["token_ids"])] = decoded["text"]
    return texts | {baseline.answers[case].token_ids: baseline.answers[case].text for case in baseline.cases}


@check("the text of each token", "shows text", "visible output_ids")
def detokenizer(study: Study) -> None:
    problems, total = _replayed(study) if "output_ids" in study.subject.takes else _own_replies(study)
    if not total:
        study.found.skip("the text, as no reply came with its tokens")
        return
    texts = count(total, "text")
    evidence = f"In {len(problems)} of {texts} made from the same tokens, {problems[0]}." if problems else ""
    study.found.add("detokenize", "text", evidence or f"The same tokens give the same {texts}.", error=len(problems))


def _replayed(study: Study) -> tuple[list[str], int]:
    """The subject is given the reference's tokens."""
    texts, settings = known_texts(study.baseline), study.reference.profile.sampling
    awkward, *replies = texts
    # Replies that have the reference's tokens and another text are sure to be replayed.
    unlike = {
        answer.token_ids for answer in study.answers.values() if texts.get(answer.token_ids, answer.text) != answer.text
    }
    replies = sorted(replies, key=lambda token_ids: token_ids not in unlike)[:REPLAYED_REPLIES]
    problems = []
    for token_ids in [awkward, *replies]:
        given, sampling = Record({"token_ids": token_ids}), Sampling() if token_ids is awkward else settings
        got = study.subject.text(study.flows[0].case, given, sampling)
        if (got.error and not got.unavailable) or (got.ok and got["text"] != texts[token_ids]):
            result = f"raises {got.error}" if got.error else f"streams {quoted(got['text'])}"
            problems.append(f"the engine {result} where the reference has {quoted(texts[token_ids])}")
    return problems, 1 + len(replies)


def _own_replies(study: Study) -> tuple[list[str], int]:
    """The reference is given the subject's."""
    answers = [(case, answer) for case, answer in _with_probes(study).items() if answer.token_ids]
    texts = [
        (case, answer.text, study.reference.text_of(answer.token_ids)) for case, answer in answers[-REPLAYED_REPLIES:]
    ]
    pairs = [(case, got, expected) for case, got, expected in texts if expected is not None]
    wrong = [(got, expected) for case, got, expected in pairs if not _alike(case, expected, got)]
    return [f"the engine has {quoted(got)} where the reference has {quoted(own)}" for got, own in wrong], len(pairs)


@check("the scorer")
def scorer(study: Study) -> None:
    answers, scorer, found = study.answers, study.scorer, study.found
    sides = (study.baseline.answers, answers)
    replies = [(case, side[case].text) for side in sides for case in answers if case.row.options]
    if not replies:
        found.absent.append("scoring")
        return
    wrong = [(case, text) for case, text in replies if case.choice(text, scorer) != case.choice(text)]
    unparsed = [sum(case.choice(side[case].text) is None for case in answers) for side in sides]
    evidence = "The same replies get the same letters."
    if any(unparsed):
        evidence += (
            f" No letter is found in {unparsed[0]} of the reference's replies, and {unparsed[1]} of the engine's."
        )
    if wrong:
        case, text = wrong[0]
        evidence = (
            f"The scorer reads {len(wrong)} of {len(replies)} replies differently: in {place(case.index)} it takes "
            f"{quoted(text)} for {case.choice(text, scorer) or 'no letter'}, not {case.choice(text) or 'none'}."
        )
    found.add("scoring", "letters", evidence, error=len(wrong))
