"""The stages before the language model, each as a step whose input may come from either side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.sides import stage_of, step
from llava_trt.diagnosis.recording.stage_calls import call
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.multiple_choice.letters import letter_token_ids
from llava_trt.prompt.conversation import Prompt, Span
from llava_trt.requests.cases import Case
from llava_trt.vision.pixels import ImageFile, Pixels, TileLayout, layout_from

# Stands for the image placeholder, whose id two formats of one model need not share.
IMAGE = -1
TAPPED_PATCHES = 64
_CARRIED = "image {}"


def portable_ids(prompt: Prompt) -> list[int]:
    token_ids = list(map(int, prompt.token_ids))
    for start, stop in prompt.image_spans:
        token_ids[start:stop] = [IMAGE] * (stop - start)
    return token_ids


def own_layout(pixels: Record) -> TileLayout:
    return layout_from(pixels["layout"])


def own_prompt(model: Model, prompt: Record) -> Prompt:
    token_ids = [(model.facts.placeholder_id or 0) if token == IMAGE else token for token in prompt["token_ids"]]
    return Prompt(tuple(token_ids), tuple(Span(*span) for span in prompt["spans"]), **extras_of(prompt))


def extras_of(prompt: Record) -> dict[str, Any]:
    """The field that holds `Prompt.extras`, if there are any. Keep it with a prompt whose text you edit."""
    return {"extras": prompt["extras"]} if "extras" in prompt else {}


def carried_images(embeds: Record) -> tuple[Pixels, ...]:
    """A model that runs in one piece has no embeddings. Its steps pass the images on, as far as the language stage."""
    images = (embeds[_CARRIED.format(at)] for at in range(embeds.fields.get("images", 0)))
    return tuple(Pixels(values, TileLayout(*values.shape[2:0:-1])) for values in images)


def _carrying(rows: Array, images: Sequence[Array]) -> dict[str, Any]:
    return {"values": rows, "images": len(images)} | {_CARRIED.format(at): image for at, image in enumerate(images)}


def text_positions(prompt: Record) -> list[int]:
    return [position for position, token in enumerate(prompt["token_ids"]) if token != IMAGE]


@step("decode")
def decode(model: Model, file: ImageFile) -> dict[str, Any]:
    return {"values": np.asarray(call(model, "image", file), np.uint8)}


@step("preprocess")
def preprocess(model: Model, image: Record, grouped: bool = False) -> dict[str, Any]:
    pixels = pixels_of(model, Image.fromarray(image["values"]), grouped)
    return {"values": _float32(pixels.values), "layout": pixels.layout.portable()}


@step("layout")
def layout(model: Model, file: ImageFile, grouped: bool) -> dict[str, Any]:
    """All that `tokenize` needs of an image, without the pixels that would fill the traces."""
    known = model.pipeline.features.get(file, grouped) or pixels_of(model, call(model, "image", file), grouped)
    return {"layout": known.layout.portable()}


def pixels_of(model: Model, image: Image.Image, grouped: bool) -> Pixels:
    return call(model, "preprocess_grouped" if grouped and model.pipeline.preprocess_grouped else "preprocess", image)


@step("tokenize")
def tokenize(model: Model, case: Case, pixels: Sequence[Record]) -> dict[str, Any]:
    prompt = call(model, "prompt", case.conversation(), list(map(own_layout, pixels)))
    fields = {"token_ids": portable_ids(prompt), "spans": [list(map(int, span)) for span in prompt.image_spans]}
    return fields | ({"extras": prompt.extras} if prompt.extras else {})


@step("spelling")
def spell(model: Model, token_ids: Sequence[int]) -> dict[str, Any]:
    """Each token as it reads after a word or, if that is no whole character, as the vocabulary writes it."""
    tokenizer = model.tokenizer
    word = tokenizer.encode("0", add_special_tokens=False).ids
    start = len(tokenizer.decode(word))

    def name(token: int) -> str:
        return "<image>" if token < 0 else tokenizer.id_to_token(token) or f"<{token}>"

    def text(token: int) -> str:
        decoded = "" if token < 0 else tokenizer.decode([*word, token], skip_special_tokens=False)[start:]
        return decoded if decoded and "\ufffd" not in decoded else name(token)

    return {"texts": list(map(text, token_ids))}


@step("letter_ids")
def letter_ids(model: Model) -> dict[str, Any]:
    return letter_token_ids(model.tokenizer)


@step("encode")
def encode(model: Model, pixels: Record) -> dict[str, Any]:
    if model.pipeline.hidden:
        return {"values": pixels["values"]}
    return {"values": _float32(call(model, "vision", pixels["values"], *_layout_for_tower(model, pixels)))}


def _layout_for_tower(model: Model, pixels: Record) -> list[TileLayout]:
    return [own_layout(pixels)] if model.pipeline.vision_takes_layout else []


@step("tower_taps")
def tower_taps(model: Model, pixels: Record) -> dict[str, Any]:
    """[1 + layers, some tokens, width], of the first tile. A tower that needs a layout takes an image whole."""
    layout = _layout_for_tower(model, pixels)
    tile = pixels["values"][: None if layout else 1]
    with stage_of(model):
        taps = model.pipeline.vision.taps(tile, *layout)  # type: ignore[attr-defined]
    return {"values": some_patches(taps[:, 0])}


def some_patches(layers: Array) -> Array:
    return _float32(layers[:, :: -(-layers.shape[1] // TAPPED_PATCHES)])


@step("project")
def project(model: Model, features: Record, pixels: Record) -> dict[str, Any]:
    if model.pipeline.hidden:
        return {"values": features["values"]}
    return {"values": _float32(call(model, "projector", features["values"], own_layout(pixels)))}


@step("embed")
def embed(model: Model, prompt: Record) -> dict[str, Any]:
    """The text rows alone."""
    return {"values": _float32(call(model, "embed", [token for token in prompt["token_ids"] if token != IMAGE]))}


@step("splice")
def splice(model: Model, prompt: Record, text: Record, images: Sequence[Record]) -> dict[str, Any]:
    if model.facts.has_encoder:  # To embed again would run all of it.
        return {"values": text["values"]}
    own = own_prompt(model, prompt)
    rows, given = np.array(call(model, "embed", own.token_ids), np.float32), text["values"]
    if model.pipeline.hidden:
        return _carrying(rows, [image["values"] for image in images])
    if given.shape != (wanted := rows[text_positions(prompt)].shape):
        raise Failed(f"ValueError: the token embeddings have shape {list(wanted)}, not {list(given.shape)}")
    rows[text_positions(prompt)] = given
    return {"values": _float32(call(model, "splice", own, rows, [image["values"] for image in images]))}


@step("cast")
def cast(model: Model, spliced: Record) -> dict[str, Any]:
    if model.pipeline.hidden:
        return _carrying(spliced["values"], [image.values for image in carried_images(spliced)])
    return {"values": _float32(call(model, "hand_over", spliced["values"]))}


def _float32(values: Array) -> Array:
    return np.asarray(values, np.float32)
