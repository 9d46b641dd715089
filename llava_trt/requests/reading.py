"""A file of any kind, or one prompt, read and checked before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from llava_trt.engine.model import PromptInput
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.prompt.messages import ImageSource, to_conversation
from llava_trt.requests.benchmarks.data import load_questions, open_table
from llava_trt.requests.cases import prompt_case
from llava_trt.requests.files.records import Record
from llava_trt.requests.logs.reader import Requests, is_benchmark, read_requests
from llava_trt.requests.options import DataOptions
from llava_trt.requests.prompt_size import check_prompt_size, texts_of
from llava_trt.requests.questions import Question, all_rows
from llava_trt.vision.decode import decode_image

# How many rows say what kind of file it is.
FIRST_ROWS = 32


@dataclass(frozen=True)
class Data:
    """It holds either questions or requests."""

    name: str = ""
    questions: list[Question] = field(default_factory=list)
    requests: Requests = field(default_factory=Requests)


def read_data(name: str, settings: DataOptions, options: LoadOptions, needs_questions: str | None = None) -> Data:
    """`needs_questions` names a choice of the caller's that only a benchmark can honour."""
    table = open_table(name, settings.encoding)
    first = list(islice(records := iter(table.records), FIRST_ROWS))
    table = table._replace(records=chain(first, records))
    if not is_benchmark([row for row in first if isinstance(row, Record)]):
        if flag := settings.benchmark_flag or needs_questions:
            raise UserError(f"{flag} needs questions with options, which {name} lacks. Leave it out.")
        return Data(name, requests=read_requests(name, table, settings, options))
    if flag := settings.log_flag:
        raise UserError(f"{flag} applies to open prompts and logs, not to a benchmark. Leave it out.")
    questions = load_questions(name, settings.limit, settings.rotate, options=options, file=settings, table=table)
    for row in all_rows(questions):
        check_prompt_size(f"Question {row.index!r} of {name}", [row.hint, row.question, *row.options.values()])
    return Data(name, questions)


def read_prompt(prompt: PromptInput, images: Sequence[ImageSource], options: LoadOptions) -> Data:
    conversation = to_conversation(prompt, images, max_image_bytes=options.max_image_bytes)
    check_prompt_size("The prompt", texts_of(conversation))
    for file in dict.fromkeys(conversation.images):
        decode_image(file, options.max_image_bytes, options.max_image_pixels)
    return Data(requests=Requests([prompt_case(conversation)]))
