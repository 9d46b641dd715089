"""Questions of our own, which tell hidden stages apart: with no image, a featureless one, and a drawing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import answer_gap
from llava_trt.diagnosis.recording.sides import Side, Unavailable
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.reference import pictures
from llava_trt.diagnosis.reference.baseline import recorded_survey
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.reference.floors import Floors
from llava_trt.numerics.floor import NoiseFloor
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.cases import Case, prompt_case
from llava_trt.vision.pixels import ImageFile

QUESTIONS = ("Describe the colours that you see.", "What is the first thing to notice?", "Name three shapes.")
NEW_TOKENS, ESSAY_TOKENS = 4, 40
_MORE_QUESTIONS = (
    "Write a short story that would go with a picture.",
    "Describe it in as much detail as you can.",
    "Explain how a drawing is made, step by step.",
    "Write a poem about colours.",
    "Tell a child what there is to see.",
    "List five things that come to mind, and say why.",
    "Write a letter to a friend about it.",
    "What could happen next? Give reasons.",
    "Write a paragraph for a museum's guide.",
)


def _probe(conversation: Conversation) -> Case:
    return prompt_case(conversation, "probe", NEW_TOKENS)


def _asking(image: ImageFile | None, questions: Sequence[str]) -> list[Case]:
    images = (image,) if image else ()
    return [_probe(Conversation((Message("user", (*images, question)),))) for question in questions]


@cache
def about(image: ImageFile | None) -> list[Case]:
    return _asking(image, QUESTIONS)


@cache
def more_about(image: ImageFile | None) -> list[Case]:
    return _asking(image, _MORE_QUESTIONS)


@cache
def essays() -> list[Case]:
    """Texts that call for long replies."""
    subjects = ("rivers", "a city at night", "bread", "the moon", "trains", "a garden", "winter", "learning to swim")
    tasks = ("Write a story about {}.", "Explain {} to a child, at length.", "Tell me all that you know of {}.")
    texts = [task.format(subject) for task in tasks * 2 for subject in subjects]
    texts[len(texts) // 2 :] = [f"Take your time. {text} Use whole sentences." for text in texts[len(texts) // 2 :]]
    return [prompt_case(Conversation((Message("user", (text,)),)), "probe", ESSAY_TOKENS) for text in texts]


@cache
def crowd() -> list[Case]:
    """Short texts of different lengths, to be sent at once."""
    words = " ".join(QUESTIONS).split()
    return [_probe(Conversation((Message("user", (" ".join(words[:length]),)),))) for length in range(1, 17)]


def standard(reference: Reference) -> list[Case]:
    images = [pictures.flat(), pictures.plain()] if reference.profile.reads_images else []
    return [case for image in (None, *images) for case in about(image)]


def long_text(reference: Reference, tokens: int) -> list[Case]:
    """Empty if the reference cannot make it here."""
    filler = reference.side.run(language_steps.filler, tokens)
    text = reference.text_of(filler["token_ids"]) if filler.ok else None
    return [_probe(Conversation((Message("user", (text.strip(),)),)))] if text else []


def without_images(case: Case) -> Case:
    conversation = case.conversation()
    turns = [
        replace(turn, parts=tuple(part for part in turn.parts if isinstance(part, str)) or ("",))
        for turn in conversation.messages
    ]
    return _probe(replace(conversation, messages=tuple(turns)))


def answers(side: Side, cases: Sequence[Case]) -> dict[Case, Answer]:
    """Empty if the reference would have to run, and cannot."""
    try:
        return recorded_survey(side, cases, lambda _: NEW_TOKENS, "Recording the reference's replies to the probes")
    except Unavailable:
        return {}


def noise_floor(reference: Reference, floors: Floors) -> NoiseFloor:
    """For the gap between two answers' likeliest logits, measured in that same way."""
    cases = standard(reference)
    expected, rough = answers(reference.side, cases), answers(floors.side, cases)
    gaps = [
        math.inf if floors.overflowed(rough[case].error) else answer_gap(expected[case], rough[case]) or 0
        for case in rough
        if case in expected and not expected[case].error
    ]
    return NoiseFloor(max(gaps), floors.logit_noise.minimum) if gaps else floors.logit_noise
