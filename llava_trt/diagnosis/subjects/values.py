"""What a subject shows, checked and put in the form in which the reference's values are stored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from llava_trt.client.completion import PromptIds
from llava_trt.client.reasoning import rejoined
from llava_trt.diagnosis.recording.failures import Slip
from llava_trt.diagnosis.recording.input_steps import IMAGE, extras_of, some_patches
from llava_trt.diagnosis.recording.routes import PER_IMAGE, Flow
from llava_trt.diagnosis.recording.sides import Unavailable
from llava_trt.diagnosis.recording.survey import TOP, top_logprobs
from llava_trt.diagnosis.reference.baseline import recorded_survey
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.protocol import REPLY_VALUES
from llava_trt.dtypes import Array
from llava_trt.prompt.placeholders import image_spans
from llava_trt.requests.cases import Case
from llava_trt.wording import count, encodable, place

AXES = {
    "rgb": ("height", "width", "3"),
    "input_ids": ("tokens",),
    "image_embeds": ("image rows", "hidden"),
    "text_embeds": ("text tokens", "hidden"),
    "encoder_output": ("tokens", "hidden"),
    "spliced": ("tokens", "hidden"),
    "inputs_embeds": ("tokens", "hidden"),
    "tower_layers": ("1 + layers", "patches", "width"),
    "decoder_layers": ("layers", "positions", "hidden"),
    "prompt_logits": ("positions", "vocabulary"),
    "logits": ("output tokens", "vocabulary"),
    "output_ids": ("output tokens",),
}
_SERVER_VALUES = ("letters", "ran", "spelt", "pieces", "reasoning", "stopped", "steps", "finish", "reply_tokens")
Fields = dict[str, Any]


class Reader:
    """Reads one request's values."""

    def __init__(self, reference: Reference, case: Case) -> None:
        self._reference, self._case = reference, case

    def at(self, point: str, value: Any, positions: Sequence[int]) -> list[Fields]:
        if point in PER_IMAGE:
            images: list[Fields] = [{"values": self._array(point, image)} for image in self._by_image(point, value)]
            if point == "pixel_values":  # No other engine says how it cut an image, so the reference's way stands in.
                for image, known in zip(images, self._reference.layouts(self._case), strict=True):
                    image |= {"layout": known["layout"] if known.ok else None, "borrowed_layout": True}
            return images
        if point == "input_ids":
            return [self.prompt(value)]
        if point == "prompt_odds":
            return [{"positions": list(value), "top": [sorted(top, reverse=True)[:TOP] for top in value.values()]}]
        array = self._array(point, value)
        if point == "prompt_logits":
            if len(array) != len(positions):
                raise self._wrong(
                    point, f"has {count(len(array), 'prompt')}", f"{len(positions)}, one for each position"
                )
            return [{"positions": list(positions), "logits": array}]
        return [{"values": some_patches(array) if point == "tower_layers" else array}]

    def reply(self, reply: Any, budget: int) -> Fields:
        if not isinstance(reply, Mapping) or reply.keys() - {*REPLY_VALUES, *_SERVER_VALUES}:
            raise Slip(f"The subject's reply is {reply!r:.80}. Return a dict with some of: {', '.join(REPLY_VALUES)}.")
        given = {name: value for name, value in reply.items() if value is not None}
        fields = {
            name: given[name] for name in ("prompt_tokens", "letters", "spelt", "pieces", "stopped") if name in given
        }
        if "text" in given:
            fields["text"] = encodable(str(given["text"]))
        if "output_ids" in given:
            fields["token_ids"] = self._token_ids("output_ids", given["output_ids"])
        if "reasoning" in given:
            fields["text"] = rejoined(given["reasoning"], fields["text"], self._uncut(fields.get("token_ids"), budget))
        if "ran" in given:
            fields["ran"] = self.prompt(given["ran"])["token_ids"]
        if "logits" in given:
            logits = self._array("logits", given["logits"])
            # Without the tokens, nothing says what the later rows followed.
            token_ids = fields.setdefault("token_ids", logits[:1].argmax(axis=-1).tolist())
            if "output_ids" in given and len(logits) != len(token_ids):
                raise self._wrong(
                    "logits", f"has {count(len(logits), 'prompt')}", f"{len(token_ids)}, as output_ids has"
                )
            fields |= {"logits": logits[: len(token_ids)], "top": top_logprobs(logits[: len(token_ids)])}
        elif (odds := given.get("odds")) and all(len(top) > 1 for _, top in odds):
            fields["top"] = [sorted(top, reverse=True)[:TOP] for _, top in odds]
            fields["shortfall"] = float(np.nanmax([0, *(max(top) - chosen for chosen, top in odds)]))
        return fields

    def prompt(self, value: Any) -> Fields:
        """An image row may be marked by the placeholder's id, or by any id outside the vocabulary."""
        shown = value if isinstance(value, PromptIds) else PromptIds(tuple(self._token_ids("input_ids", value)))
        profile, marks_images = self._reference.profile, bool(self._case.conversation().images)
        token_ids = [
            IMAGE
            if not 0 <= token < profile.vocab_size or (marks_images and token == profile.placeholder_id)
            else token
            for token in shown.token_ids
        ]
        borrowed = {}
        if (shown.hidden_rows or profile.undescribed) and (expected := self._reference.prompt_of(self._case)).ok:
            if shown.hidden_rows:
                token_ids = with_hidden_rows(token_ids, shown.hidden_rows, expected["token_ids"])
            borrowed = extras_of(expected)  # No other engine says what its positions and masks come from.
        return {"token_ids": token_ids, "spans": list(map(list, image_spans(token_ids, IMAGE))), **borrowed}

    def _uncut(self, token_ids: Sequence[int] | None, budget: int) -> str:
        """The reference's text for these tokens or, where they are not shown, its own reply."""
        if token_ids:
            return self._reference.text_of(token_ids) or ""
        with suppress(Unavailable):
            label = "Recording the reference's reply"
            return recorded_survey(self._reference.side, [self._case], lambda _: budget, label)[self._case].text
        return ""

    def _token_ids(self, name: str, value: Any) -> list[int]:
        array = np.asarray(value)
        if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
            raise self._wrong(name, f"is {array.dtype} of shape {list(array.shape)}", "a list of integers")
        size = self._reference.profile.vocab_size
        if name == "output_ids" and not 0 <= array.min() <= array.max() < size:
            raise self._wrong(name, "holds an id outside the reference's vocabulary", f"ids below {size}")
        return list(map(int, array))

    def _by_image(self, point: str, value: Any) -> Sequence[Any]:
        """One array for all of a request's images is cut where the reference's values end."""
        images = len(self._case.conversation().images)
        if isinstance(value, np.ndarray) and images > 1:
            sizes = [len(image["values"]) for image in Flow(self._case, self._reference.side)[point] if image.ok]
            ends = list(accumulate(sizes))
            return np.split(value, ends[:-1]) if ends[-1:] == [len(value)] else np.array_split(value, images)
        value = [value] if isinstance(value, np.ndarray) else value
        if not isinstance(value, list | tuple) or len(value) != images:
            raise self._wrong(point, "is not a list with an array for each image", f"{images}")
        return value

    def _array(self, name: str, value: Any) -> Array:
        try:
            array = np.asarray(value, np.uint8 if name == "rgb" else np.float32)
        except (TypeError, ValueError):
            raise self._wrong(name, f"is a {type(value).__name__}", "an array of numbers") from None
        axes = AXES.get(name)
        if not array.size or (array.ndim != len(axes) if axes else array.ndim < 2):
            raise self._wrong(name, f"has shape {list(array.shape)}", f"[{', '.join(axes or ('tiles', '...'))}]")
        profile = self._reference.profile
        if axes and axes[-1] == "vocabulary" and array.shape[-1] < min(profile.vocab_size, profile.tokenizer_size):
            raise self._wrong(name, f"has {array.shape[-1]} columns", f"the reference's {profile.vocab_size}")
        return array

    def _wrong(self, name: str, problem: str, wanted: str) -> Slip:
        return Slip(f"The engine's {name} for {place(self._case.index)} {problem}. Give {wanted}.")


def with_hidden_rows(text_ids: Sequence[int], rows: int, expected: Sequence[int]) -> list[int]:
    """Put image rows whose place was not shown where the reference has them, by the text around them."""
    runs, words = list[tuple[int, int]](), list[int]()
    for is_image, group in groupby(expected, IMAGE.__eq__):
        run = list(group)
        runs += [(len(words), len(run))] * is_image
        words += run * (not is_image)
    edits = SequenceMatcher(None, words, text_ids, autojunk=False).get_opcodes()

    def own_place(at: int) -> int:
        tag, start, _, own_start, own_stop = next((edit for edit in edits if edit[2] > at), edits[-1])
        return own_start + at - start if tag == "equal" else own_stop

    token_ids, sizes = list(text_ids), [size for _, size in runs]
    if sum(sizes) != rows:  # How they are spread is then unknown.
        runs = [(runs[-1][0] if runs else 0, rows)]
    for at, size in reversed(runs):
        token_ids[own_place(at) : own_place(at)] = [IMAGE] * size
    return token_ids
