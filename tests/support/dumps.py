"""Dumps as a user writes them. Neither this nor the engine that makes the tensors imports llava_trt."""

import base64
import json

import numpy as np
import torch
from safetensors.torch import save_file

from eval.planted.engine import Job
from eval.planted.sampling import Sampling
from tests.support import tiny

REQUESTS = {
    "one": ("what is in this picture", [tiny.picture(0)]),
    "two": ("describe this image", [tiny.picture(1, (40, 70)), tiny.picture(2, (90, 40))]),
    "words": ("这是什么 猫", []),
}
NEW_TOKENS = 6


def tensors_of(engine, prompt, pictures):
    urls = ["data:image/png;base64," + base64.b64encode(picture).decode() for picture in pictures]
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": prompt}]
    job = Job([{"role": "user", "content": content}], sampling=Sampling(temperature=0), max_tokens=NEW_TOKENS)
    prepared = engine.prepare(job.messages)
    steps = list(engine.generate(prepared, job))
    tensors = {name: tensor for name, tensor in vars(prepared).items() if tensor is not None}
    if "pixel_values" in tensors:
        tensors["pixel_values"] = tensors["pixel_values"].to(engine.model.dtype)
    logits = torch.stack([step.logits for step in steps]).to(engine.model.dtype)
    return tensors | {"logits": logits, "output_ids": torch.tensor([step.token for step in steps])}


def save(path, tensor):
    if path.suffix == ".npy":
        np.save(path, tensor.numpy())
    elif path.suffix == ".pt":
        torch.save(tensor, path)
    else:
        save_file({"tensor": tensor.contiguous()}, path)


def write_dump(dump, engine, requests=REQUESTS, without=(), suffix=".npy", change=lambda tensors: tensors):
    for index, (prompt, pictures) in requests.items():
        (folder := dump / index).mkdir(parents=True)
        names = [f"{number}.png" for number in range(len(pictures))]
        for name, picture in zip(names, pictures, strict=True):
            (folder / name).write_bytes(picture)
        (folder / "request.json").write_text(json.dumps({"prompt": prompt, "images": names}))
        for name, tensor in change(tensors_of(engine, prompt, pictures)).items():
            if name not in without:
                save(folder / (name + suffix), tensor)
    return dump
