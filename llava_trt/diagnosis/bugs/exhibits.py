"""What a bug does to one request, for the page: the tokens and the pixels, without it and with it."""

import base64
import io
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from llava_trt.diagnosis.bugs.entries import Changes
from llava_trt.diagnosis.bugs.sightings import Sighting
from llava_trt.diagnosis.bugs.steps import Prepared, Run
from llava_trt.diagnosis.bugs.witness import Witness

CONTEXT, LONGEST, MOST_PLACES = 3, 24, 6
SIDE = 224


def side_by_side(witness: Witness, right: Changes, wrong: Changes, seen: Sighting) -> dict[str, Any]:
    """The fields `tokens` and `crops` of a `Bug`."""
    sides = [witness.trials.prepared(changes, seen) for changes in (right, wrong)]
    with witness.trials.run(()) as run:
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
