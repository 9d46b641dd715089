"""What both sides of a diagnosis are asked."""

import os
from collections.abc import Sequence
from dataclasses import replace

from llava_trt.diagnosis.arguments import Arguments, Location
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.engine.model import PromptInput
from llava_trt.errors import UserError
from llava_trt.options import flag_for
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import ImageSource
from llava_trt.requests.benchmarks.prompts import default_style, get_style
from llava_trt.requests.cases import Case, Scorer, benchmark_cases, images_in_place
from llava_trt.requests.options import DataOptions, first_given
from llava_trt.requests.reading import Data, read_data, read_prompt


def read_task(
    data: Location | None,
    prompt: PromptInput | None,
    images: Sequence[ImageSource],
    scorer: Scorer | None,
    arguments: Arguments,
) -> Data:
    settings, needs_questions = arguments.settings, first_given({"A scorer": scorer, "--ray": arguments.cluster.ray})
    idle = first_given({"--limit": settings.limit, "--encoding": settings.encoding})
    idle = idle or settings.benchmark_flag or needs_questions or settings.log_flag
    if arguments.kind and arguments.kind.holds_replies:
        idle = settings.benchmark_flag or needs_questions
        _refuse_what_needs_an_engine(settings)
    if arguments.kind and "requests" not in arguments.kind.takes:
        if flag := idle or first_given({"--data": data, "--prompt": prompt, "--image": len(images)}):
            raise UserError(f"{flag} cannot apply, as this subject holds its own requests. Leave it out.")
        return Data()
    if data is not None and prompt is not None:
        raise UserError("Give either a benchmark with --data, or one prompt with --prompt.")
    if arguments.alone and (data is not None or prompt is not None):
        raise UserError("Your requests need a reference to be compared with. Name the checkpoint with --reference.")
    if data is None and prompt is None:
        budget = {"--allow-flips": settings.allow_flips is not None, "--allow-kl": settings.allow_kl is not None}
        if flag := idle or first_given(budget | {"--image": len(images)}):
            raise UserError(f"{flag} needs requests of yours. Give --data or --prompt, or leave it out.")
        return Data()
    if data is not None:
        if len(images):
            raise UserError("--image belongs to --prompt, and a benchmark has its own images. Leave it out.")
        return read_data(os.fspath(data), settings, arguments.loading, needs_questions)
    if idle:
        raise UserError(f"{idle} applies to a benchmark or a file of requests, not to --prompt. Leave it out.")
    return read_prompt(prompt or "", images, arguments.loading)


def _refuse_what_needs_an_engine(settings: DiagnoseOptions) -> None:
    given = set(settings.model_dump(exclude_defaults=True)) - {*DataOptions.model_fields, "reference_dtype"}
    given -= {name for name in ("explore", "search_seconds") if not getattr(settings, name)}
    if given:
        raise UserError(
            f"{flag_for(min(given))} cannot apply to a log, whose replies are only replayed. Leave it out, or "
            "diagnose the engine itself with the log as --data."
        )


def cases_of(data: Data, style: str | None, reference: Reference, subject: Subject | None) -> list[Case]:
    """Worded as the reference's family has it, and in the nearest form that the subject takes."""
    if subject and "requests" not in subject.takes:
        return subject.own_cases(reference)
    if not (data.questions or data.requests.cases):
        cases = probes.in_place_of_data(reference.profile.reads_images)
    elif not (cases := data.requests.cases):
        style = style or default_style(reference.profile.facts.benchmark_prompt, data.name)
        chat_only = subject and not subject.raw_prompts and get_style(style).frame
        cases = benchmark_cases(data.questions, "llava-chat" if chat_only else style)
    if subject is None or "pipeline" in subject.shows:
        return cases

    def adapt(conversation: Conversation) -> Conversation:
        return subject.nearest(images_in_place(conversation, reference.profile.placeholder))

    return [replace(case, adapt=adapt) for case in cases]
