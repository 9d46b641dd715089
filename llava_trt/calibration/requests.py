"""The requests that calibration learns from, and those that are held back to check it."""

import logging
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from random import Random

from scipy.cluster.hierarchy import DisjointSet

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

OWN_REPLY_TOKENS = 128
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
    given = options.model_dump(
        include=set(DiagnoseOptions.model_fields),
    )
    settings = DiagnoseOptions(**given)
    arguments = Arguments(None, None, {}, None, settings, LoadOptions(), CheckpointOptions(), ClusterOptions())
    return read_task(options.calibrate, None, (), None, arguments)


def choose_requests(task: Task | None, own_style: str, max_new_tokens: int) -> Requests:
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
    cases = [replace(case, max_new_tokens=case.max_new_tokens or max_new_tokens) for case in cases]
    groups = _groups(cases, by_image=True)
    if len(groups) < _HELD_BACK_EVERY:
        groups = _groups(cases, by_image=False)
    if len(groups) < _HELD_BACK_EVERY:
        raise UserError(
            f"Calibrating needs at least {_HELD_BACK_EVERY} different images or prompts, as some are held back for a "
            f"check, and --calibrate gives {len(groups)}. Give more: about 100 is enough."
        )
    Random(0).shuffle(groups)
    held_back = groups[::_HELD_BACK_EVERY]
    del groups[::_HELD_BACK_EVERY]
    return Requests(_in_turns(groups), _in_turns(held_back), task is None)


def _groups(cases: list[Case], by_image: bool) -> list[list[Case]]:
    """Requests that share an image, or else a question, which must not be on both sides."""
    sets: DisjointSet = DisjointSet()
    marks = [[image.digest for image in case.row.images if by_image] or [case.row.question] for case in cases]
    for own in marks:
        for mark in own:
            sets.add(mark)
            sets.merge(own[0], mark)
    groups: dict[str, list[Case]] = {}
    for case, own in zip(cases, marks, strict=True):
        groups.setdefault(sets[own[0]], []).append(case)
    return list(groups.values())


def _in_turns(groups: list[list[Case]]) -> list[Case]:
    """A new image teaches more than another question about the last."""
    return [case for turn in zip_longest(*groups) for case in turn if case][:_MOST_REQUESTS]
