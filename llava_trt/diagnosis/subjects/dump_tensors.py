"""One request's dumped tensors, from the layouts in which runtimes leave them to the reference's.

Other values, or another number of rows, are findings. A layout that could be taken for one is refused.
"""

from pathlib import Path

import numpy as np

from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.input_steps import IMAGE
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.dump_files import Request, read_tensor
from llava_trt.dtypes import Array
from llava_trt.errors import UserError
from llava_trt.requests.cases import Case
from llava_trt.wording import count

OF_IMAGES = ("pixel_values", "image_embeds")
_IDS = ("input_ids", "output_ids")


def stored_dtype(name: str, path: Path) -> str:
    """The precision that a file keeps. This reads it, so a bad one is refused before any model loads."""
    values = read_tensor(path)
    dtype = values.dtype.name
    if not (values.dtype.kind in "iu" if name in _IDS else dtype in ("float16", "bfloat16", "float32", "float64")):
        raise UserError(f"{path} holds {dtype}. Save it as {'int32 or int64' if name in _IDS else 'float32'}.")
    if not values.size:
        raise UserError(f"{path} is empty, with shape {list(values.shape)}. Save it again, or leave it out.")
    return dtype if dtype.endswith("float16") else "float32"


class Tensors:
    """Making one checks every file. They are read again when asked for, as a dump may be larger than memory."""

    def __init__(self, request: Request, case: Case, reference: Reference, most_tokens: int | None) -> None:
        self.request, self._reference, self._flow = request, reference, Flow(case, reference.side)
        self._images, files = len(case.conversation().images), request.files
        expected = reference.prompt_of(case)
        if not expected.ok:
            reference.side.holder.get()  # If it cannot run here, this says why.
            reason = (expected.error or self._image_error()).partition(": ")[2]
            raise UserError(f"The reference cannot take the request in {request.folder}: {reason}.")
        if not self._images and (idle := [files[name] for name in OF_IMAGES if name in files]):
            raise UserError(f"{idle[0]} belongs to an image, and its request.json has none. List the images there.")
        self._prompt = self._checked_prompt(expected["token_ids"])
        self._output_ids = self._reply(most_tokens) if "output_ids" in files else None
        self.reply_length = len(self._output_ids or [0])
        for name in (*OF_IMAGES, "logits"):
            self.read(name)

    def read(self, name: str) -> Array | list[int] | None:
        if name not in self.request.files:
            return None
        if name in _IDS:
            return self._prompt if name == "input_ids" else self._output_ids
        return getattr(self, f"_{name}")()

    def _image_error(self) -> str:
        return next(record.error for point in ("rgb", "pixel_values") for record in self._flow[point] if record.error)

    def _checked_prompt(self, expected: list[int]) -> list[int]:
        """The dump's own token ids or, if it has none, the reference's."""
        files, own = self.request.files, expected
        if "input_ids" in files:
            own = self._portable(self._squeezed("input_ids", "tokens"))
            if own.count(IMAGE) == self._images < expected.count(IMAGE):
                raise self._wrong("input_ids", "has one id for each image", "an id for each of its rows")
        self._length = len(self._inputs_embeds()) if "inputs_embeds" in files else len(own)
        if "input_ids" in files and self._length != len(own):
            raise self._wrong("inputs_embeds", f"has {count(self._length, 'row')}", f"{len(own)}, as input_ids has")
        return own

    def _portable(self, token_ids: Array) -> list[int]:
        """TensorRT-LLM numbers an image's rows on from the vocabulary's end, and LLaVA's own code uses -200."""
        profile = self._reference.profile
        marks = (token_ids < 0) | (token_ids >= profile.vocab_size)
        if self._images:
            marks |= token_ids == profile.placeholder_id
        return [IMAGE if mark else token for mark, token in zip(marks, token_ids.tolist(), strict=True)]

    def _reply(self, most_tokens: int | None) -> list[int]:
        """Runtimes return the prompt before the reply, and pad it after its end token."""
        stored, profile = self._squeezed("output_ids", "output tokens"), self._reference.profile
        token_ids, marked, length = stored.tolist(), self._portable(stored), len(self._prompt)
        if marked[:length] == self._prompt:
            token_ids, marked = token_ids[length:], marked[length:]
        elif marked[:3] == self._prompt[:3] and (len(marked) > length / 2 or IMAGE in marked):
            raise self._wrong("output_ids", "seems to start with a prompt", "the reply alone, or input_ids too")
        self._stored_length = len(token_ids)
        ends = [at + 1 for at, token in enumerate(token_ids) if token in profile.sampling.eos_token_ids]
        if ends and not self._reference.text_of([token for token in token_ids[ends[0] :] if token >= 0]):
            token_ids = token_ids[: ends[0]]
        if not token_ids:
            raise self._wrong("output_ids", "holds the prompt and no reply", "at least one new token")
        if not 0 <= min(token_ids) <= max(token_ids) < profile.vocab_size:
            raise self._wrong("output_ids", "has an id outside the vocabulary", f"ids below {profile.vocab_size}")
        if self._length + len(token_ids[:most_tokens]) > profile.max_positions:
            raise self._wrong("output_ids", "runs past the model's context", "fewer, with --max-new-tokens")
        self._whole_length = len(token_ids)
        return token_ids[:most_tokens]

    def _logits(self) -> Array:
        values, profile = self._squeezed("logits", "output tokens", "vocabulary"), self._reference.profile
        rows = count(len(values), "row")
        if values.shape[1] < min(profile.vocab_size, profile.tokenizer_size):
            raise self._wrong("logits", f"has {values.shape[1]:,} columns", f"{profile.vocab_size:,}, one for each id")
        if self._output_ids is None and abs(len(values) - self._length) <= self._length // 10 < len(values) - 1:
            raise self._wrong("logits", f"has {rows}, about as many as the prompt", "the reply's, and output_ids")
        if self._output_ids and not self._whole_length <= len(values) <= self._stored_length:
            raise self._wrong("logits", f"has {rows}", f"{self._whole_length}, one for each token of the reply")
        return values[: self.reply_length]

    def _pixel_values(self) -> Array:
        values, expected = self._stored("pixel_values"), self._flow["pixel_values"][0]["values"].shape
        # Tiles of another size are a finding. A model that takes flat patches has only one size.
        fits = values.shape[-3:][:1] == (3,) if len(expected) == 4 else values.shape[-1:] == expected[-1:]
        if not fits or values.ndim < len(expected) - 1:
            wanted = "[tiles, 3, height, width]" if len(expected) == 4 else f"[patches, {expected[-1]}]"
            raise self._wrong("pixel_values", f"has shape {list(values.shape)}", wanted)
        tiles = values.reshape(-1, *values.shape[1 - len(expected) :])
        # In a batch of images, those with fewer tiles are filled up with zeros.
        padded = values.ndim > 4 and values.shape[-5] > 1
        return self._for_each_image("pixel_values", tiles[tiles.any(axis=(1, 2, 3))] if padded else tiles)

    def _image_embeds(self) -> Array:
        values = self._of_hidden_size("image_embeds", self._stored("image_embeds"), "image rows")
        tiles, per_tile = values.size // values.shape[-1] // values.shape[-2], self._reference.profile.rows_per_tile
        if tiles > self._images and values.shape[-2] == per_tile and self._joins_tiles(per_tile):
            problem = f"has shape {list(values.shape)}, a grid for each tile"
            raise self._wrong("image_embeds", problem, "the rows once the tiles are joined, as the prompt holds them")
        return self._for_each_image("image_embeds", values.reshape(-1, values.shape[-1]))

    def _joins_tiles(self, per_tile: int | None) -> bool:
        """LLaVA-NeXT drops the rows of padding, and adds one to each line."""
        tiles = sum(len(pixels["values"]) for pixels in self._flow["pixel_values"])
        return self._reference.prompt_of(self._flow.case)["token_ids"].count(IMAGE) != tiles * (per_tile or 0)

    def _inputs_embeds(self) -> Array:
        return self._of_hidden_size("inputs_embeds", self._squeezed("inputs_embeds", "tokens", "hidden"), "tokens")

    def _of_hidden_size(self, name: str, values: Array, rows: str) -> Array:
        hidden = self._reference.side.sure(input_steps.embed, Record({"token_ids": [0]}))["values"].shape[-1]
        if values.ndim < 2 or values.shape[-1] != hidden:
            raise self._wrong(name, f"has shape {list(values.shape)}", f"[{rows}, {hidden}], or check --reference")
        return values

    def _for_each_image(self, name: str, values: Array) -> Array:
        if len(values) < self._images:
            raise self._wrong(name, f"has shape {list(values.shape)}", f"all {self._images} images' values, in order")
        return values

    def _squeezed(self, name: str, *axes: str) -> Array:
        """Axes of size 1, for a batch or a beam, are dropped. A reply of one token needs no axis for its tokens."""
        values = self._stored(name)
        shape = [size for size in values.shape if size != 1]
        if len(shape) > len(axes) or (len(axes) > 1 and values.shape[-1:] in ((), (1,))):
            raise self._wrong(name, f"has shape {list(values.shape)}", f"[{', '.join(axes)}], for one request")
        return values.reshape([1] * (len(axes) - len(shape)) + shape)

    def _stored(self, name: str) -> Array:
        values = read_tensor(self.request.files[name])
        return values if name in _IDS else values.astype(np.float32, copy=False)

    def _wrong(self, name: str, problem: str, wanted: str) -> UserError:
        return UserError(f"{self.request.files[name]} {problem}. Give {wanted}.")
