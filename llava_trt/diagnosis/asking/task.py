"""What is to be diagnosed on: a benchmark or one prompt, read and checked before any model loads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llava_trt.diagnosis.asking.arguments import Arguments, Location
from llava_trt.diagnosis.asking.cases import Case, Scorer, benchmark_cases, images_in_place, prompt_case
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.engine.model import PromptInput
from llava_trt.errors import UserError
from llava_trt.multiple_choice.data import load_questions
from llava_trt.multiple_choice.evaluate import default_style
from llava_trt.multiple_choice.prompts import get_style
from llava_trt.multiple_choice.questions import Question
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import ImageSource, to_conversation
from llava_trt.vision.decode import decode_image


@dataclass(frozen=True)
class Task:
    """A benchmark, or one prompt."""

    data: str
    questions: list[Question]
    prompt: Conversation | None
    style: str | None

    def cases(self, reference: Reference, subject: Subject | None) -> list[Case]:
        if subject and "requests" not in subject.takes:
            return subject.own_cases(reference)
        if self.prompt:
            cases = [prompt_case(self.prompt)]
        else:
            style = self.style or default_style(reference.facts.benchmark_prompt, self.data)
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
    for_a_benchmark: dict[str, object] = {"--limit": settings.limit, "--prompt-style": settings.prompt_style}
    for_a_benchmark |= {"--rotate": settings.rotate, "A scorer": scorer, "--ray": arguments.cluster.ray}
    idle = next((flag for flag, value in for_a_benchmark.items() if value), None)
    if arguments.kind and "requests" not in arguments.kind.takes:
        if flag := idle or ("--data" if data else "--prompt" if prompt else "--image" if len(images) else None):
            raise UserError(f"{flag} cannot apply, as this subject holds its own requests. Leave it out.")
        return Task("", [], None, None)
    if (data is None) == (prompt is None):
        raise UserError("Give either a benchmark with --data, or one prompt with --prompt.")
    if data is not None:
        if len(images):
            raise UserError("--image belongs to --prompt, and a benchmark has its own images. Leave it out.")
        questions = load_questions(data, settings.limit, settings.rotate, options=options)
        return Task(os.fspath(data), questions, None, settings.prompt_style)
    if idle:
        raise UserError(f"{idle} applies to a benchmark, not to --prompt. Leave it out.")
    max_bytes = options.max_image_bytes
    conversation = to_conversation(prompt or "", images, max_image_bytes=max_bytes)
    for file in dict.fromkeys(conversation.images):
        decode_image(file, max_bytes, options.max_image_pixels)
    return Task("", [], conversation, None)
