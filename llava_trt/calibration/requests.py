"""The requests that calibration learns from, and those that are held back to check it."""

import logging
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from random import Random

from llava_trt.calibration.options import CalibrationOptions
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.benchmarks.prompts import default_style
from llava_trt.requests.cases import Case, benchmark_cases, prompt_case
from llava_trt.requests.groups import FEWEST_FOR_A_BUDGET, FEWEST_GROUPS, Groups, grouped
from llava_trt.requests.options import DataOptions
from llava_trt.requests.reading import read_data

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
    *("the human heart", "a train journey", "baking bread", "the planets", "a school timetable", "musical instruments"),
)


Numbered = list[tuple[int, Case]]
"""Requests in order of use, each with the number of its group. There may be more than calibration needs."""


@dataclass(frozen=True)
class Requests:
    taught: Numbered
    held_back: Numbered
    data: str | None
    """With none, the model writes the text, at random."""

    def worded(self, own_style: str) -> "Requests":
        """With the model's way to put a benchmark's questions, unless the user chose one."""
        style = default_style(own_style, self.data or "")
        taught, held_back = (
            [(group, replace(case, style=case.style or style)) for group, case in side]
            for side in (self.taught, self.held_back)
        )
        return Requests(taught, held_back, self.data)


def choose_requests(options: CalibrationOptions) -> Requests:
    """This needs no model, so that too little data is refused before one is fetched."""
    settings = DataOptions(**options.model_dump(include=set(DataOptions.model_fields)))
    task = None if options.calibrate is None else read_data(options.calibrate, settings, LoadOptions())
    if task is None:
        logger.warning("With no --calibrate, the model writes its own calibration text. No image is measured.")
        prompts = [Conversation((Message("user", (form.format(topic),)),)) for form, topic in product(_FORMS, _TOPICS)]
        cases = [prompt_case(prompt, number, OWN_REPLY_TOKENS) for number, prompt in enumerate(prompts)]
    else:
        cases = task.requests.cases or benchmark_cases(task.questions, options.prompt_style or "")
        for note in task.requests.notes:
            logger.info("%s", note)
    cases = [replace(case, max_new_tokens=case.max_new_tokens or options.max_new_tokens) for case in cases]
    questions = task.questions if task else []
    groups = grouped(cases, questions, by_image=True)
    if options.max_kl:
        taught, held_back = _split_for_a_budget(groups)
    else:
        taught, held_back = _split(groups if len(groups) >= _HELD_BACK_EVERY else grouped(cases, questions, False))
    for group in held_back:  # A picture's first question need not be a typical one.
        Random(group[0].index).shuffle(group)
    return Requests(_in_turns(taught), _in_turns(held_back), options.calibrate)


def _split(groups: Groups) -> tuple[Groups, Groups]:
    if len(groups) < _HELD_BACK_EVERY:
        raise UserError(
            f"Calibrating needs at least {_HELD_BACK_EVERY} different images or prompts, as some are held back for a "
            f"check, and --calibrate gives {len(groups)}. Give more: about 100 is enough."
        )
    Random(0).shuffle(groups)
    return [group for place, group in enumerate(groups) if place % _HELD_BACK_EVERY], groups[::_HELD_BACK_EVERY]


def _split_for_a_budget(groups: Groups) -> tuple[Groups, Groups]:
    if len(groups) < FEWEST_FOR_A_BUDGET:
        raise UserError(
            f"--max-kl needs at least {FEWEST_FOR_A_BUDGET} different pictures or questions, as {FEWEST_GROUPS} are "
            f"held back to check the budget, and --calibrate gives {len(groups)}. Requests that share a picture, a "
            f"question or a chat count as one. Give at least {FEWEST_FOR_A_BUDGET - len(groups)} more, or replace "
            "--max-kl with --weights int8 or int4, which promises no KL."
        )
    Random(0).shuffle(groups)
    held = max(FEWEST_GROUPS, len(groups) // 2)
    return groups[held:], groups[:held]


def _in_turns(groups: Groups) -> Numbered:
    """A new image teaches more than another question about the last."""
    turns = zip_longest(*groups)
    return [(group, case) for turn in turns for group, case in enumerate(turn) if case][:_MOST_REQUESTS]
