"""The language model."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from llava_trt.diagnosis.explain.catalogue.image import has_images
from llava_trt.diagnosis.explain.changes import Parameters, Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run

_ROPE_FIX = "Take the rope scaling from the text config in config.json, and convert the model again."
_MASK_FIX = "Use the checkpoint's own attention mask: see sliding_window in its config."
SCALES = [0.5, 2.0, 0.25, 4.0, 0.7, 0.8, 0.6, 0.9, 1.25, 1.5]


def round_lengths(scene: Scene) -> Iterator[Parameters]:
    length = scene.prompt_length + len(scene.seen.reply)
    round_numbers = sorted(base << power for base in (2, 3) for power in range(2, 15))
    yield from ({"length": limit} for limit in round_numbers if limit < length)


@entry(
    "rope",
    "language",
    "words",
    "scales RoPE linearly by {factor:g}",
    _ROPE_FIX,
    grid(factor=[2.0, 4.0, 8.0, 0.5, 1.25]),
    fit="factor",
)
def scale_rope(run: Run, factor: float) -> None:
    run.set(run.decoder.rotary_emb, "inv_freq", run.decoder.rotary_emb.inv_freq / factor)


@entry(
    "attention-mask",
    "language",
    "words",
    "attends to the last {length} tokens only",
    _MASK_FIX,
    round_lengths,
    "length",
)
def slide_window(run: Run, length: int) -> None:
    def mask(_: Any, is_image: Tensor) -> Tensor:
        return torch.ones(len(is_image), len(is_image), dtype=torch.bool).tril().triu(1 - length)[None, None]

    run.give_decoder("attention_mask", mask)


@entry(
    "attention-mask",
    "language",
    "flat",
    "lets attention look ahead within {within}",
    _MASK_FIX,
    grid(has_images, within=["each image", "the prompt", "nothing, not even an image"]),
)
def change_mask(run: Run, within: str) -> None:
    def mask(_: Any, is_image: Tensor) -> Tensor:
        places = torch.arange(len(is_image))
        groups = {"each image": (~(is_image & is_image.roll(1))).cumsum(0)}
        group = (groups | {"the prompt": places * (places >= len(run.prompt))}).get(within, places)
        return ((places[:, None] >= places) | (group[:, None] == group))[None, None]

    run.give_decoder("attention_mask", mask)


@entry(
    "attention-mask",
    "language decode",
    "words",
    "keeps the reply's tokens from attending to {hidden}",
    "Let each step attend to every token before it, and to itself. Check what the KV cache holds, and its length.",
    grid(
        hidden=[
            "the prompt",
            "the image",
            "the prompt's last token",
            "earlier tokens of the reply",
            "themselves",
            "anything else",
        ]
    ),
    tier=1,
)
def hide_from_reply(run: Run, hidden: str) -> None:
    def mask(_: Any, is_image: Tensor) -> Tensor:
        keys, start = torch.arange(len(is_image)), len(run.prompt)
        queries = keys[:, None]
        ways = {
            "the prompt": keys < start,
            "the image": is_image,
            "the prompt's last token": keys == start - 1,
            "earlier tokens of the reply": (keys >= start) & (keys != queries),
            "themselves": keys == queries,
            "anything else": keys != queries,
        }
        return ((queries >= keys) & ~((queries >= start) & ways[hidden]))[None, None]

    run.give_decoder("attention_mask", mask)


@entry(
    "logit-scale",
    "language",
    "words",
    "multiplies the logits by {scale:g}",
    "Remove the scale on the output layer, or take it from config.json.",
    grid(scale=SCALES),
    fit="scale",
)
def scale_logits(run: Run, scale: float) -> None:
    run.after("raw", lambda logits: logits * scale)


@entry(
    "attention-scale",
    "language",
    "words",
    "multiplies the attention scores by {scale:g}",
    "Scale them as the model's code does. Most models divide by the root of the head's size.",
    grid(scale=SCALES),
    fit="scale",
)
def scale_attention(run: Run, scale: float) -> None:
    for module in run.decoder.modules():
        if isinstance(getattr(module, "scaling", None), float):
            run.set(module, "scaling", module.scaling * scale)


@entry(
    "kv-cache-dtype",
    "language",
    "words",
    "keeps the KV cache in {dtype}",
    "Keep the KV cache in the model's own dtype.",
    grid(dtype=["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16"]),
)
def narrow_cache(run: Run, dtype: str) -> None:
    right = transformers.DynamicCache.update

    def update(cache: Any, keys: Tensor, values: Tensor, *arguments: Any, **keywords: Any) -> Any:
        keys, values = (states.to(getattr(torch, dtype)).to(states.dtype) for states in (keys, values))
        return right(cache, keys, values, *arguments, **keywords)

    run.set(transformers.DynamicCache, "update", update)
    run.stepwise = True


@entry(
    "compute-dtype",
    "language",
    "words",
    "runs the language model in {dtype}",
    "Run the engine in a wider dtype. If this one is meant, tell diagnose with --dtype.",
    grid(dtype=["bfloat16", "float16"]),
)
def narrow_decoder(run: Run, dtype: str) -> None:
    narrow = getattr(torch, dtype)
    for part in (run.decoder, run.model.get_output_embeddings()):
        for weight in part.parameters():
            run.set(weight, "data", weight.data.to(narrow))
    run.stepwise = True
