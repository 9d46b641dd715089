"""The sequence of positions that the decoder is given."""

import torch
from torch import Tensor

from llava_trt.diagnosis.explain.catalogue.image import has_images
from llava_trt.diagnosis.explain.catalogue.language import round_lengths
from llava_trt.diagnosis.explain.changes import Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run

_POSITIONS_FIX = "Give each token, and each row of an image, the position after the one before it."
_AXES_FIX = "Compute positions as the model's code in transformers does: see its get_rope_index."


def _has_axes(scene: Scene) -> bool:
    return bool(scene.files) and hasattr(scene.run.model.base_model, "get_rope_index")


@entry(
    "positions",
    "language decode",
    "words",
    "moves the positions of the reply's tokens by {by:+}",
    _POSITIONS_FIX,
    grid(by=[1, -1, 2, -2]),
    fit="by",
)
def shift_reply(run: Run, by: int) -> None:
    run.change_positions(lambda own, is_image: own + by * (torch.arange(len(is_image)) >= len(run.prompt)))


@entry(
    "positions",
    "language",
    "flat",
    "moves the positions after an image by {by:+}",
    _POSITIONS_FIX,
    grid(has_images, by=[1, -1, 2, -2]),
    fit="by",
)
def shift_after_image(run: Run, by: int) -> None:
    run.change_positions(lambda own, is_image: own + by * (is_image.roll(1) & ~is_image).cumsum(0))


@entry(
    "positions",
    "language",
    "words",
    "stops counting positions at {length}",
    "Build the engine with a maximum length, and a rotary table, that hold the whole prompt.",
    round_lengths,
    fit="length",
)
def clamp_positions(run: Run, length: int) -> None:
    run.change_positions(lambda own, _: own.clamp(max=length - 1))


@entry(
    "positions",
    "language",
    "flat",
    lambda shared: "gives all rows of an image one position" if shared else "counts an image's rows in one dimension",
    "Compute positions as the model's code in transformers does.",
    grid(has_images, shared=[True, False]),
)
def flatten_positions(run: Run, shared: bool) -> None:
    run.change_positions(lambda _, is_image: (~(is_image & is_image.roll(1) & shared)).cumsum(0)[None] - 1)


@entry(
    "positions",
    "language decode",
    "words",
    lambda start, step: (
        f"{'counts' if step else 'keeps'} the positions of the reply's tokens {'from' if step else 'at'} {start}"
    ),
    _POSITIONS_FIX,
    grid(start=["0", "1", "the prompt's last", "the one after the prompt's last", "the prompt's length"], step=[0, 1]),
)
def restart_reply(run: Run, start: str, step: int) -> None:
    def positions(own: Tensor, is_image: Tensor) -> Tensor:
        after, last = torch.arange(len(is_image)) - len(run.prompt), int(own[:, : len(run.prompt)].max())
        starts = {"0": 0, "1": 1, "the prompt's last": last, "the prompt's length": len(run.prompt)}
        return torch.where(after >= 0, starts.get(start, last + 1) + step * after, own)

    run.change_positions(positions)


@entry(
    "positions",
    "language",
    "flat",
    lambda axes: (
        "takes the time, height and width of an image's positions from its "
        + ", ".join(("time", "height", "width")[axis] for axis in axes)
    ),
    _AXES_FIX,
    grid(_has_axes, axes=[(0, 2, 1), (0, 0, 2), (0, 1, 0), (0, 0, 0), (1, 2, 0), (2, 0, 1), (1, 0, 2), (2, 1, 0)]),
)
def change_axes(run: Run, axes: tuple[int, ...]) -> None:
    run.change_positions(lambda own, _: own[list(axes)])


@entry(
    "positions",
    "language",
    "flat",
    "counts {what}",
    _AXES_FIX,
    grid(
        _has_axes,
        what=[
            "an image's positions from 0",
            "an image's positions in patches, before they are merged",
            "an image's positions column by column",
            "the positions after an image from its number of rows",
            "the positions after an image from its start",
        ],
    ),
)
def change_counting(run: Run, what: str) -> None:
    def positions(own: Tensor, is_image: Tensor) -> Tensor:
        places, start, own = torch.arange(len(is_image)), int(is_image.int().argmax()), own.clone()
        if "after an image" not in what:
            rows = own[:, is_image]
            own[:, is_image] = (
                rows - start
                if "from 0" in what
                else 2 * rows - start
                if "patches" in what
                else run.rearranged(rows.T, "in column order").T
            )
            return own
        later = ~is_image & (is_image.cumsum(0) > 0)
        return torch.where(later, places - ("start" in what) * (is_image.sum() - 1), own)

    run.change_positions(positions)
