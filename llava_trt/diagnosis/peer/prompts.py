"""Two engines' prompts, where neither says which of its tokens stand for an image's rows."""

from itertools import groupby

from llava_trt.client.completion import IMAGE, PromptIds
from llava_trt.diagnosis.subjects.values import with_hidden_rows
from llava_trt.requests.cases import Case

_LEAST_ROWS = 4
"""No template repeats a token so often, and no picture makes fewer rows."""


def marked(case: Case, prompt: PromptIds, other: PromptIds | None = None) -> list[int] | None:
    """With IMAGE for each row. Rows that are hidden go where `other` has them; None if it hides them too."""
    if prompt.hidden_rows:
        known = other and marked(case, other)
        return with_hidden_rows(prompt.token_ids, prompt.hidden_rows, known) if known else None
    runs = [(token, len(list(run))) for token, run in groupby(prompt.token_ids)]
    token, longest = max(runs, key=lambda run: run[1], default=(IMAGE, 0))
    placeholder = token if case.has_images and longest >= _LEAST_ROWS else IMAGE
    return [IMAGE if one == placeholder or one < 0 else one for one in prompt.token_ids]


def side_by_side(case: Case, wanted: PromptIds, got: PromptIds) -> tuple[list[int], list[int]]:
    """If both hide their rows, those stand at the end."""
    one, two = (
        marked(case, own, other) or [*own.token_ids, *[IMAGE] * own.hidden_rows]
        for own, other in ((wanted, got), (got, wanted))
    )
    return one, two
