"""The requests that calibration learns from, and those that are held back to check it."""

import logging
from dataclasses import dataclass
from itertools import product, zip_longest
from random import Random

from llava_trt.calibration.options import CalibrationOptions
from llava_trt.cluster.options import ClusterOptions
from llava_trt.diagnosis.asking.arguments import Arguments
from llava_trt.diagnosis.asking.cases import Case, benchmark_cases, prompt_case
from llava_trt.diagnosis.asking.settings import DiagnoseOptions
from llava_trt.diagnosis.asking.task import Task, read_task
from llava_trt.errors import UserError
from llava_trt.multiple_choice.evaluate import default_style
from llava_trt.options import CheckpointOptions, LoadOptions
from llava_trt.prompt.conversation import Conversation, Message

logger = logging.getLogger(__name__)

REPLY_TOKENS, OWN_REPLY_TOKENS = 64, 128
_MOST_REQUESTS, _HELD_BACK_EVERY = 256, 4
_FORMS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "List five facts about {}, with numbers.",
    "Write a quiz question about {} with options A to D, and answer it.",
    "Describe a photograph that shows {}.",
    "Write a Python function that has to do with {}.",
)
_TOPICS = (
    *("the weather", "a city at night", "how plants grow", "a family dinner", "ancient Egypt", "electric circuits"),
    *("a football match", "money and banks", "wild animals", "a map of Europe", "fractions", "an old painting"),
)


@dataclass(frozen=True)
class Requests:
    """Each list is in order of use, and may be longer than calibration needs."""

    taught: list[Case]
    held_back: list[Case]
    own_text: bool
    """The model writes the text, at random."""


def read_data(options: CalibrationOptions) -> Task | None:
    if options.calibrate is None:
        return None
    given = options.model_dump(include=set(DiagnoseOptions.model_fields), exclude_defaults=True)
    settings = DiagnoseOptions(**given, max_new_tokens=REPLY_TOKENS)
    arguments = Arguments(None, None, {}, None, settings, LoadOptions(), CheckpointOptions(), ClusterOptions())
    return read_task(options.calibrate, None, (), None, arguments)


def choose_requests(task: Task | None, own_style: str) -> Requests:
    if task is None:
        logger.warning("With no --calibrate, the model writes its own calibration text. No image is measured.")
        prompts = [Conversation((Message("user", (form.format(topic),)),)) for form, topic in product(_FORMS, _TOPICS)]
        cases = [prompt_case(prompt, number, OWN_REPLY_TOKENS) for number, prompt in enumerate(prompts)]
    else:
        cases = task.requests.cases or benchmark_cases(
            task.questions, task.style or default_style(own_style, task.data)
        )
        for note in task.requests.notes:
            logger.info("%s", note)
    # An image is on one side only, as is a question with its rotations.
    kin: dict[object, list[Case]] = {}
    for case in cases:
        kin.setdefault(tuple(image.digest for image in case.row.images) or case.row.question, []).append(case)
    groups = list(kin.values())
    if len(groups) < _HELD_BACK_EVERY:
        raise UserError(
            f"Calibrating needs at least {_HELD_BACK_EVERY} different images or prompts, as some are held back for a "
            f"check, and --calibrate gives {len(groups)}. Give more: about 100 is enough."
        )
    Random(0).shuffle(groups)
    held_back = groups[::_HELD_BACK_EVERY]
    del groups[::_HELD_BACK_EVERY]
    return Requests(_in_turns(groups), _in_turns(held_back), task is None)


def _in_turns(groups: list[list[Case]]) -> list[Case]:
    """A new image teaches more than another question about the last."""
    return [case for turn in zip_longest(*groups) for case in turn if case][:_MOST_REQUESTS]
