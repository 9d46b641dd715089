"""How a bug is presented: in words, and by one request's tokens and pixels without it and with it."""

import base64
import io
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from llava_trt.diagnosis.explain.changes import Change, Changes
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.explain.plain import Prepared, Run
from llava_trt.diagnosis.explain.proof import Proof

CONTEXT, LONGEST, MOST_PLACES = 3, 24, 6
SIDE = 224


def in_words(proof: Proof, name: str, describe: Callable[[Change], str]) -> dict[str, Any]:
    """The fields `description`, `rivals` and `also` of a `Bug`."""
    *first, last = dict.fromkeys(describe(change) for change in proof.changes if change.entry.name == name)
    description = "; ".join([*first, f"and {last}"]) if first else last
    differing = [change for rival in proof.rivals for change in rival if change not in proof.changes]
    values = [change for change in differing if change.entry.name == name and not change.entry.stacks]
    return {
        "description": description,
        "rivals": {change.entry.name: describe(change) for change in reversed(proof.rivals_of(name))},
        "also": [text for text in dict.fromkeys(map(describe, values)) if text != description],
    }


def side_by_side(observer: Observer, right: Changes, wrong: Changes, seen: Observation) -> dict[str, Any]:
    """The fields `tokens` and `crops` of a `Bug`."""
    sides = [observer.changed.prepared(changes, seen) for changes in (right, wrong)]
    with observer.changed.run(()) as run:
        ours, theirs = (_pieces(run, side) for side in sides)
        crops = [_crop(run, side) for side in sides]
    places = SequenceMatcher(None, ours, theirs, False).get_grouped_opcodes(CONTEXT) if ours != theirs else ()
    tokens = [
        [(ours[a:b][:LONGEST], theirs[c:d][:LONGEST], kind != "equal") for kind, a, b, c, d in place]
        for place in places
    ]
    return {"tokens": tokens[:MOST_PLACES], "crops": crops if all(crops) and crops[0] != crops[1] else []}


def _pieces(run: Run, prepared: Prepared) -> list[str]:
    pieces = []
    for token, same in groupby(prepared.token_ids):
        piece, times = run.tokenizer.convert_ids_to_tokens(token), len(list(same))
        spelt = piece.translate(str.maketrans("ĠĊ▁", "·↵·"))
        pieces += [f"{spelt} × {times}"] if token == run.image_id else [spelt] * times
    return pieces


def _crop(run: Run, prepared: Prepared) -> str:
    """The first tile as base64 PNG, with the checkpoint's normalisation undone. Empty if the values are no picture."""
    pixels = prepared.tensors.get("pixel_values")
    if pixels is None or pixels.ndim < 4 or pixels.shape[-3] != 3:
        return ""
    mean, std = (torch.tensor(getattr(run.image_processor, name)) for name in ("image_mean", "image_std"))
    tile = pixels.flatten(end_dim=-4)[0].permute(1, 2, 0) * std + mean
    image = Image.fromarray((255 * tile).round().clamp(0, 255).byte().numpy())
    image.resize((SIDE, SIDE), Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
