"""Each sequence on the way to the decoder: something in it dropped, repeated, moved, shifted or cut off."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from llava_trt.diagnosis.explain.catalogue.image import has_images
from llava_trt.diagnosis.explain.catalogue.vision import taps
from llava_trt.diagnosis.explain.changes import Parameters, Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run, Turns

_ORDERS = ["in reverse", "one place on", "one place back", "in column order", "mirrored", "upside down"]
_ROWS_FIX = "Put each of an image's rows, in the projector's order, in the place of its own placeholder."


@entry(
    "pixel-layout",
    "image preprocess",
    "detail",
    lambda way: f"turns each picture, as Pillow's {way} does",
    "Hand the image processor each picture as rows of pixels, from the top left, with the width last.",
    grid(has_images, way=[way.name for way in Image.Transpose]),
    tier=1,
)
def turn_pictures(run: Run, way: str) -> None:
    run.each_image(lambda image: image.transpose(Image.Transpose[way]))


@entry(
    "pixel-layout",
    "preprocess vision",
    "flat",
    "gives the tower its pixels {how}",
    "Lay out pixel_values, and the grid that goes with them, as the checkpoint's image processor does.",
    grid(
        has_images,
        how=[
            "with the channels last",
            "with height and width swapped",
            "normalised twice",
            "clipped to between 0 and 1",
            "with the grid's height and width swapped",
            "with the patches row by row, and not in blocks",
        ],
    ),
    tier=1,
)
def lay_out_pixels(run: Run, how: str) -> None:
    def unblocked(pixels: Tensor, grids: Tensor) -> Tensor:
        side = run.image_processor.merge_size
        parts = zip(pixels.split(grids.prod(1).tolist()), grids.tolist(), strict=True)
        blocks = [part.reshape(-1, width // side, side, side, part.shape[-1]) for part, (_, _, width) in parts]
        return torch.cat([block.transpose(1, 2).flatten(end_dim=-2) for block in blocks])

    def statistic(name: str, pixels: Tensor) -> Tensor:
        values = torch.tensor(getattr(run.image_processor, name))
        return values[:, None, None] if pixels.ndim > 2 else values.repeat_interleave(pixels.shape[1] // 3)

    def changed(tensors: dict[str, Any]) -> dict[str, Any]:
        pixels, grids = tensors.get("pixel_values"), tensors.get("image_grid_thw")
        if pixels is None or "grid" in how:
            return tensors if pixels is None else tensors | {"image_grid_thw": tensors["image_grid_thw"][:, [0, 2, 1]]}
        ways = {
            "with the channels last": lambda: pixels.movedim(-3, -1).reshape(pixels.shape),
            "with height and width swapped": lambda: pixels.mT.reshape(pixels.shape),
            "normalised twice": lambda: (pixels - statistic("image_mean", pixels)) / statistic("image_std", pixels),
            "clipped to between 0 and 1": lambda: pixels.clamp(0, 1),
        }
        return tensors | {"pixel_values": ways[how]() if how in ways else unblocked(pixels, grids)}

    run.after("tensors", changed)


@entry(
    "class-token",
    "vision",
    "flat",
    lambda drops_it: (
        "puts the class token after the patches, with the positions unchanged"
        + ", and drops the first patch in its place" * (not drops_it)
    ),
    "Put the class token before the patches, and drop that first row from the features.",
    grid(taps, drops_it=[False, True]),
)
def move_class_token(run: Run, drops_it: bool) -> None:
    embeddings = next(part for part in run.tower.modules() if hasattr(part, "class_embedding"))

    def moved(_module: Any, _inputs: Any, rows: Tensor) -> Tensor:
        places = embeddings.position_embedding.weight
        return ((rows - places).roll(-1, 1) + places).roll(int(drops_it), 1)

    run.enter_context(embeddings.register_forward_hook(moved))


@entry(
    "image-rows",
    "splice projector vision",
    "flat",
    "puts an image's rows in the prompt {how}",
    _ROWS_FIX,
    grid(
        has_images,
        how=[
            *_ORDERS,
            "as zeros",
            "as copies of the first",
            "as the placeholder's own embedding",
            "added to the placeholder's embedding",
            "one token early",
            "one token late",
        ],
    ),
    tier=1,
)
def place_rows(run: Run, how: str) -> None:
    def placed(embeds: Tensor, is_image: Tensor) -> Tensor:
        rows, placeholder = embeds[is_image], run.model.get_input_embeddings().weight[run.image_id]
        ways = {
            "as zeros": rows * 0,
            "as copies of the first": rows[:1].expand_as(rows),
            "as the placeholder's own embedding": placeholder.expand_as(rows),
            "added to the placeholder's embedding": rows + placeholder,
        }
        embeds[is_image] = placeholder
        if shift := {"one token early": -1, "one token late": 1}.get(how, 0):
            embeds[is_image.roll(shift)] = rows
        else:
            embeds[is_image] = ways[how] if how in ways else run.rearranged(rows, how)
        return embeds

    run.change_embeddings(placed)


@entry(
    "image-rows",
    "splice projector vision",
    "flat",
    lambda side, times: (
        f"leaves an image's rows in the order of windows of {side} by {side}"
        + {1: "", 2: ", twice over", -1: ", inverted"}[times]
    ),
    "Undo the tower's order of windows after the merger, with the inverse of its window index.",
    grid(
        lambda scene: scene.files and hasattr(scene.run.image_processor, "merge_size"), side=[2, 4, 8], times=[1, 2, -1]
    ),
    tier=1,
)
def order_by_window(run: Run, side: int, times: int) -> None:
    def placed(embeds: Tensor, is_image: Tensor) -> Tensor:
        height, width = run.grid or (0, 0)
        rows, columns = torch.arange(height * width) // width, torch.arange(height * width) % width
        order = (rows // side * width + columns // side).argsort(stable=True)
        embeds[is_image] = embeds[is_image][{1: order, 2: order[order], -1: order.argsort()}[times]]
        return embeds

    run.change_embeddings(placed)


def _chunks(scene: Scene) -> list[Parameters]:
    length = scene.prompt_length if scene.files else 0
    return [{"chunk": 2**power} for power in range(4, 14) if 2**power < length]


@entry(
    "image-rows",
    "splice prefill",
    "flat",
    "starts again at an image's first row in each chunk of {chunk} tokens",
    "In a chunked prefill, start at the row after the last that an earlier chunk took. Until then, turn chunking off.",
    _chunks,
)
def restart_rows(run: Run, chunk: int) -> None:
    def placed(embeds: Tensor, is_image: Tensor) -> Tensor:
        rows = embeds[is_image]
        embeds[is_image] = torch.cat([rows[: int(part.sum())] for part in is_image.split(chunk)])
        return embeds

    run.change_embeddings(placed)


@entry(
    "image-rows",
    "splice projector prompt",
    "flat",
    "leaves out the {end} of an image's rows",
    _ROWS_FIX,
    grid(has_images, end=["first", "last"]),
    tier=1,
)
def drop_row(run: Run, end: str) -> None:
    def fewer(token_ids: list[int]) -> list[int]:
        runs = [(token, list(same)) for token, same in groupby(token_ids)]
        return [one for token, same in runs for one in same[token == run.image_id :]]

    def hook(_module: Any, _inputs: Any, rows: Tensor) -> Tensor:
        return rows[..., 1:, :] if end == "first" else rows[..., :-1, :]

    run.after("tokens", fewer)
    run.enter_context(run.projector.register_forward_hook(hook))


def _cuts(scene: Scene) -> Iterator[Parameters]:
    length, kept = scene.prompt_length, scene.seen.answer and scene.seen.answer.prompt_tokens
    sizes = [kept] if kept and kept < length else [2**power for power in range(5, 15) if 2**power < length][-2:]
    for size in (size for size in sizes if size < length - 2):
        yield from ({"first": first, "last": size - first} for first in (0, 1, 4, 5, size // 2, size))


@entry(
    "prompt-cut",
    "prompt",
    "words",
    lambda first, last: (
        "cuts a long prompt to its "
        + " and ".join(f"{end} {size:,}" for end, size in (("first", first), ("last", last)) if size)
        + " tokens"
    ),
    "Raise the engine's context length above your longest prompt, and have it refuse a longer one.",
    _cuts,
)
def cut_prompt(run: Run, first: int, last: int) -> None:
    run.after("tokens", lambda ids: ids[:first] + ids[len(ids) - last :] if len(ids) > first + last else ids)


@entry(
    "prompt-tokens",
    "prompt prefill",
    "words",
    lambda times: f"{'runs twice' if times else 'leaves out'} the prompt's last token",
    "Run each token of the prompt once, and take the first token of the reply from the last one's logits.",
    grid(times=[0, 2]),
    tier=1,
)
def repeat_last_token(run: Run, times: int) -> None:
    run.after("tokens", lambda ids: ids[:-1] + ids[-1:] * times)


@entry(
    "turns",
    "prompt",
    "words",
    "{how}",
    "Give the chat template every turn as it was sent, each with its own pictures.",
    grid(
        lambda scene: scene.seen.request.turns[1:],
        how=[
            "moves every picture to the last user turn",
            "moves every picture to the first user turn",
            "leaves out system turns",
            "leaves out system turns after the first turn",
            "leaves out all turns but the last",
            "joins turns of one role",
        ],
        joint=["\n\n", "\n", " "],
    ),
)
def change_turns(run: Run, how: str, joint: str) -> None:
    def arranged(turns: Turns) -> Turns:
        if how.startswith("moves"):
            home = [at for at, (role, _) in enumerate(turns) if role == "user"][-1 if "last" in how else 0]
            shown = [part for _, parts in turns for part in parts if isinstance(part, bytes)]
            texts = [(role, [part for part in parts if isinstance(part, str)]) for role, parts in turns]
            return [(role, [*shown * (at == home), *parts]) for at, (role, parts) in enumerate(texts)]
        if how.startswith("joins"):
            runs = [(role, [x for _, parts in same for x in parts]) for role, same in groupby(turns, lambda x: x[0])]
            return [(role, [joint.join(x)] if all(isinstance(y, str) for y in x) else x) for role, x in runs]  # type: ignore[arg-type]
        kept = [turn for at, turn in enumerate(turns) if turn[0] != "system" or (at == 0 and "after" in how)]
        return kept[-1:] if "all turns" in how else kept

    run.after("arrange", arranged)


@entry(
    "reply-cut",
    "detokenize",
    "text",
    "{how}",
    "Return the text of each token of the reply once, and nothing else.",
    grid(
        how=[
            "leaves the first token out of the reply's text",
            "leaves the last token out of the reply's text",
            "spells the reply's first token twice",
            "spells the reply's last token twice",
            "spells the prompt's last token before the reply",
            "spells the prompt before the reply",
        ]
    ),
)
def change_reply(run: Run, how: str) -> None:
    def tokens(reply: list[int]) -> list[int]:
        if "prompt" in how:
            return run.prompt[-1 if "last" in how else 0 :] + reply
        if "twice" in how:
            return reply[:1] + reply if "first" in how else reply + reply[-1:]
        return reply[1:] if "first" in how else reply[:-1]

    right = run.text
    run.set(run, "text", lambda reply: right(tokens(list(reply))))
