"""What can be compared before the reference makes any forward pass. It gives a first finding in seconds."""

from llava_trt.diagnosis.checks import declared, prompts
from llava_trt.diagnosis.checks.study import Meeting
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.requests.cases import Case


def first_look(subject: Runner, case: Case, max_new_tokens: int, found: Measurements) -> None:
    meeting, facts = Meeting(subject.reference, subject, found), subject.reference.profile.facts
    if "pipeline" in subject.shows:
        declared.compare_configs(meeting)
        declared.compare_settings(meeting)
    elif "input_ids" in subject.shows:
        prompts.compare_shown_tokens(meeting, [case])
    elif "prompt_tokens" in subject.shows and facts.described and (own := subject.reference.prompt_of(case)).ok:
        got = subject.answer(case, case.max_new_tokens or max_new_tokens)
        if got and got.prompt_tokens is not None:
            prompts.compare_counts(meeting, {case: (got.prompt_tokens, len(own["token_ids"]))})
