"""Tiny random models that answer with a letter, and drawn questions for them."""

import base64
import csv
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import llava_trt
from tests.support import tiny

SYSTEM = "SYSTEM: answer the user. "
WORDS = ("the cat", "a dog", "this image", "picture")
SIZES = ((48, 40), (40, 64), (70, 36))

Tensors = dict[str, torch.Tensor]


def write_questions(path: Path, count: int = 8, images: bool = True) -> Path:
    """Pairs of questions have the same words and different pictures, as a wrong cache key needs."""
    with path.open("w", newline="") as file:
        rows = csv.writer(file, delimiter="\t")
        rows.writerow(["index", "question", *"ABCD", "answer", *["image"] * images])
        for index in range(count):
            question = "what is in this picture" + " describe" * (index // 2 if images else index)
            picture = base64.b64encode(tiny.picture(index, SIZES[index // 2 % len(SIZES)])).decode()
            rows.writerow([index + 1, question, *WORDS, "ABCD"[index % 4], *[picture] * images])
    return path


def llava(folder: Path) -> Path:
    """It pads images to a square, and its template has a system prompt."""
    size = tiny.TOWER["image_size"]
    processor = transformers.LlavaProcessor(
        transformers.LlavaImageProcessorPil(
            size={"shortest_edge": size}, crop_size={"height": size, "width": size}, do_pad=True
        ),
        tiny.tokenizer(),
        patch_size=tiny.TOWER["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=SYSTEM + tiny.PARTS_TEMPLATE,
    )
    tiny.llava(folder, processor=processor)
    letters = processor.tokenizer.convert_tokens_to_ids(["ĠA", "ĠB", "ĠC", "ĠD"])

    def answer_with_letters(tensors: Tensors) -> None:
        # One direction in every embedding calls for a letter. Another, in the letters', calls for the end token.
        table, head = tensor(tensors, "embed_tokens"), tensor(tensors, "lm_head")
        table[:, 0], table[letters, 1] = 4, 12
        head[:, :2] = 0
        head[letters, 0], head[processor.tokenizer.eos_token_id, 1] = 5, 16

    edit_weights(folder, answer_with_letters)
    usual = _usual_state(folder)

    def follow_the_picture(tensors: Tensors) -> None:
        # A random head would give every question the same letter. This one reads only what sets a picture apart.
        head = tensor(tensors, "lm_head")
        tastes = 2 * torch.randn(len(letters), len(usual), generator=torch.Generator().manual_seed(0))
        tastes[:, 1] = 0
        head[letters] = tastes + (25 - tastes @ usual)[:, None] * usual / usual.square().sum()

    edit_weights(folder, follow_the_picture)
    return folder


def _usual_state(folder: Path) -> torch.Tensor:
    """The mean of what the head is given for the first token of a reply."""
    states: list[torch.Tensor] = []
    with llava_trt.load(folder, backend="hf", device="cpu", threads=1) as model:
        head = model.pipeline.language.model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0, -1]))
        llava_trt.evaluate(model, write_questions(folder / "questions.tsv"), max_new_tokens=1)
    return torch.stack(states).mean(dim=0)


def tensor(tensors: Tensors, *parts: str) -> torch.Tensor:
    """The one weight matrix whose name has all of `parts`."""
    (found,) = (values for name, values in tensors.items() if name.endswith("weight") and all(p in name for p in parts))
    return found


def edit_weights(folder: Path, change: Callable[[Tensors], Any]) -> None:
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(path: Path, key: str, value: Any) -> None:
    """`key` is dotted."""
    node = content = json.loads(path.read_text())
    *parents, last = key.split(".")
    for parent in parents:
        node = node[parent]
    node[last] = value
    path.write_text(json.dumps(content))


def copy(folder: Path, target: Path) -> Path:
    return Path(shutil.copytree(folder, target))
