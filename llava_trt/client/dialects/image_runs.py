"""Token ids with images, for a server that expands each image's placeholder by itself."""

from collections.abc import Sequence
from itertools import groupby

from llava_trt.client.completion import IMAGE, PromptIds
from llava_trt.client.dialects.base import Unsupported
from llava_trt.prompt.placeholders import image_spans


def text_around_images(token_ids: Sequence[int], markups: Sequence[Sequence[int]]) -> list[list[int]]:
    """The ids before, between and after the images. `markups` has the tokens that the server adds for each image.

    Those are left out where they adjoin the image. What lies between one image's tiles is the server's to write.
    """
    spans = [(start, stop) for start, stop in image_spans(token_ids, IMAGE)]
    if spans and len(markups) == 1:
        spans = [(spans[0][0], spans[-1][1])]
    if len(spans) != len(markups):
        raise Unsupported(f"the prompt has {len(spans)} runs of image rows for {len(markups)} image(s)")
    edges = [0, *(edge for span in spans for edge in span), len(token_ids)]
    texts = [list(token_ids[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    for before, after, markup in zip(texts, texts[1:], map(list, markups), strict=False):
        closing = next(size for size in range(len(markup), -1, -1) if after[:size] == markup[len(markup) - size :])
        opening = next(size for size in range(min(len(before), len(markup)), -1, -1) if _ends_in(before, markup, size))
        del after[:closing], before[len(before) - opening :]
    return texts


def _ends_in(text: list[int], markup: list[int], size: int) -> bool:
    return any(text[len(text) - size :] == markup[at : at + size] for at in range(len(markup) - size + 1))


def joined(texts: Sequence[Sequence[int]], placeholder: int) -> list[int]:
    return [token for text in texts for token in (placeholder, *text)][1:]


def expanded(token_ids: Sequence[int], placeholder: int, images: int, prompt_tokens: int) -> PromptIds:
    """The prompt that was run, from ids that were recorded with one placeholder for each image."""
    places = [at for at, token in enumerate(token_ids) if token == placeholder][:images]
    rows = prompt_tokens - len(token_ids) + len(places)
    if not places or rows % len(places):  # The images' shares are unequal, and so unknown.
        return PromptIds(tuple(token for at, token in enumerate(token_ids) if at not in places), rows)
    runs = ([token] * (rows // len(places) if at in places else 1) for at, token in enumerate(token_ids))
    return PromptIds(tuple(token for run in runs for token in run))


def placeholder_in(token_ids: Sequence[int]) -> int:
    """In a short prompt with an image, the id with the longest run."""
    return max((len(list(run)), token) for token, run in groupby(token_ids))[1]
