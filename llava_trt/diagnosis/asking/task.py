"""What both sides are asked, read and checked before any model loads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from llava_trt.diagnosis.asking.arguments import Arguments, Location
from llava_trt.diagnosis.asking.cases import Case, Scorer, benchmark_cases, images_in_place, prompt_case
from llava_trt.diagnosis.asking.prompt_size import check_prompt_size, texts_of
from llava_trt.diagnosis.asking.requests import Requests, is_benchmark, read_requests
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.engine.model import PromptInput
from llava_trt.errors import UserError
from llava_trt.multiple_choice.data import load_questions, open_table
from llava_trt.multiple_choice.evaluate import default_style
from llava_trt.multiple_choice.prompts import get_style
from llava_trt.multiple_choice.questions import Question, all_rows
from llava_trt.multiple_choice.records import Record
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import ImageSource, to_conversation
from llava_trt.vision.decode import decode_image

# How many rows say what kind of file it is.
FIRST_ROWS = 32


@dataclass(frozen=True)
class Task:
    data: str
    questions: list[Question]
    prompt: Conversation | None
    style: str | None
    requests: Requests = field(default_factory=Requests)

    def cases(self, reference: Reference, subject: Subject | None) -> list[Case]:
        if subject and "requests" not in subject.takes:
            return subject.own_cases(reference)
        if self.prompt:
            cases = [prompt_case(self.prompt)]
        elif self.requests.cases:
            cases = self.requests.cases
        else:
            style = self.style or default_style(reference.profile.facts.benchmark_prompt, self.data)
            chat_only = subject and not subject.raw_prompts and get_style(style).frame
            cases = benchmark_cases(self.questions, "llava-chat" if chat_only else style)
        if subject is None or "pipeline" in subject.shows:
            return cases

        def adapt(conversation: Conversation) -> Conversation:
            return subject.nearest(images_in_place(conversation, reference.profile.placeholder))

        return [replace(case, adapt=adapt) for case in cases]


def read_task(
    data: Location | None,
    prompt: PromptInput | None,
    images: Sequence[ImageSource],
    scorer: Scorer | None,
    arguments: Arguments,
) -> Task:
    settings, options = arguments.settings, arguments.loading
    for_a_benchmark = _given(
        {
            "--prompt-style": settings.prompt_style,
            "--rotate": settings.rotate,
            "A scorer": scorer,
            "--ray": arguments.cluster.ray,
            "--answers-from": settings.answers_from is not None,
        }
    )
    timed = "image_timeout" in settings.model_fields_set
    for_requests = _given({"--allow-image-host": settings.allow_image_host, "--image-timeout": timed})
    idle = _given({"--limit": settings.limit, "--encoding": settings.encoding}) or for_a_benchmark or for_requests
    if arguments.kind and "requests" not in arguments.kind.takes:
        if flag := idle or ("--data" if data else "--prompt" if prompt else "--image" if len(images) else None):
            raise UserError(f"{flag} cannot apply, as this subject holds its own requests. Leave it out.")
        return Task("", [], None, None)
    if (data is None) == (prompt is None):
        raise UserError("Give either a benchmark with --data, or one prompt with --prompt.")
    if data is not None:
        if len(images):
            raise UserError("--image belongs to --prompt, and a benchmark has its own images. Leave it out.")
        table = open_table(name := os.fspath(data), settings.encoding)
        first = list(islice(records := iter(table.records), FIRST_ROWS))
        table = table._replace(records=chain(first, records))
        if not is_benchmark([row for row in first if isinstance(row, Record)]):
            if for_a_benchmark:
                raise UserError(f"{for_a_benchmark} needs questions with options, which {name} lacks. Leave it out.")
            return Task(name, [], None, None, read_requests(name, table, settings, options))
        if for_requests:
            raise UserError(f"{for_requests} applies to open prompts and logs, not to a benchmark. Leave it out.")
        questions = load_questions(data, settings.limit, settings.rotate, options=options, file=settings, table=table)
        for row in all_rows(questions):
            check_prompt_size(f"Question {row.index!r} of {name}", [row.hint, row.question, *row.options.values()])
        return Task(name, questions, None, settings.prompt_style)
    if idle:
        raise UserError(f"{idle} applies to a benchmark or a file of requests, not to --prompt. Leave it out.")
    max_bytes = options.max_image_bytes
    conversation = to_conversation(prompt or "", images, max_image_bytes=max_bytes)
    check_prompt_size("The prompt", texts_of(conversation))
    for file in dict.fromkeys(conversation.images):
        decode_image(file, max_bytes, options.max_image_pixels)
    return Task("", [], conversation, None)


def _given(flags: dict[str, object]) -> str | None:
    return next((flag for flag, value in flags.items() if value), None)
