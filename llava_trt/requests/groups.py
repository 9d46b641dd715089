"""Which requests belong together. A group is held back whole or not at all, and is one piece of evidence."""

from collections.abc import Hashable

from scipy.cluster.hierarchy import DisjointSet

from llava_trt.requests.cases import Case
from llava_trt.requests.questions import Question

Groups = list[list[Case]]
# Fewer groups than this too often hold none of the rare large values, and then no margin can be worked out from them.
FEWEST_GROUPS = 30
FEWEST_FOR_A_BUDGET = FEWEST_GROUPS + 10
"""Calibrating to a budget holds back FEWEST_GROUPS for its check, and learns from the rest."""


def grouped(cases: list[Case], questions: list[Question], by_image: bool) -> Groups:
    """Requests that share an image or else their words, a question's rotations, and the turns of one chat."""
    question_of = {row.index: question.index for question in questions for row in question.rows}
    chats = {case: case.conversation().messages for case in cases if not (questions or case.row.images)}
    asked = set(chats.values())

    def marks_of(case: Case) -> list[Hashable]:
        if messages := chats.get(case):
            return [messages[:end] for end in range(1, len(messages) + 1) if messages[:end] in asked]
        images: list[Hashable] = [image.digest for image in case.row.images if by_image]
        return (images or [case.row.question]) + ([("question", question_of[case.index])] if questions else [])

    sets: DisjointSet = DisjointSet()
    marks = list(map(marks_of, cases))
    for own in marks:
        for mark in own:
            sets.add(mark)
            sets.merge(own[0], mark)
    groups: dict[Hashable, list[Case]] = {}
    for case, own in zip(cases, marks, strict=True):
        groups.setdefault(sets[own[0]], []).append(case)
    return list(groups.values())
