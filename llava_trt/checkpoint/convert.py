"""Writes any checkpoint that can be read as a whole model in transformers' format."""

import copy
import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import save_file

from llava_trt.checkpoint.adapters import merged
from llava_trt.checkpoint.files import StoredTensor
from llava_trt.checkpoint.reader import BENCHMARK_PROMPT_KEY, Checkpoint, read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.checkpoint.weights import EMBEDDINGS, HEAD, NEWLINE, rename
from llava_trt.dtypes import Array, cast_checked, numpy_dtype
from llava_trt.errors import UserError, first_line, validated
from llava_trt.memory import GIB
from llava_trt.options import ConvertOptions
from llava_trt.progress import progress
from llava_trt.storage import lock_file, partial_folder, real_folder

SHARD_BYTES = GIB
# GPU kernels are fastest on a vocabulary that is a multiple of this.
_VOCABULARY_STEP = 64
# Older releases of transformers saved these, and none reads them.
_BUFFERS = ("position_ids", "inv_freq")
_TOWER = "vision_tower.vision_model."
# From canonical names to the layout in which transformers saves a LLaVA.
_LLAVA_NAMES = [
    (r"decoder\.lm_head\.", "language_model.lm_head."),
    (r"decoder\.", "language_model.model."),
    (r"projector\.0\.", "multi_modal_projector.linear_1."),
    (r"projector\.1\.", "multi_modal_projector.linear_2."),
    (re.escape(NEWLINE), "image_newline"),
    (r"tower\.layers\.", _TOWER + "encoder.layers."),
    (r"tower\.pre_norm\.", _TOWER + "pre_layrnorm."),
    (r"tower\.post_norm\.", _TOWER + "post_layernorm."),
    (r"tower\.(?=(class|patch|position)_embedding)", _TOWER + "embeddings."),
]


def convert(model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> Path:
    """Write a checkpoint in transformers' format, with its preprocessing and template, and return the folder.

    The keywords are the flags of `llava-trt convert`.
    """
    chosen, folder = validated(ConvertOptions, options, "option"), real_folder(output)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Give -o a new or empty folder.")
    if os.path.ismount(folder) or folder == Path.cwd():
        raise UserError(f"{folder} is a mount point or the current folder. Give -o a folder inside it.")
    checkpoint = read_checkpoint(locate(model, options=chosen))
    config, tensors = _converted(checkpoint)
    config.dtype = chosen.dtype or checkpoint.weights[EMBEDDINGS].dtype.name
    folder.parent.mkdir(parents=True, exist_ok=True)
    _require_disk_space(checkpoint, folder.parent, config.dtype, widened=chosen.dtype is None)
    with FileLock(lock_file(folder)), partial_folder(folder) as staging:
        _write_settings(checkpoint, config, staging)
        _write_shards(tensors, chosen.dtype, staging)
        staging.replace(folder)
    return folder


def _converted(checkpoint: Checkpoint) -> tuple[Any, dict[str, StoredTensor]]:
    """The config, and the tensors by the names that they will have on disk."""
    parts, vision = checkpoint.parts, checkpoint.description.vision
    if vision and vision.preprocessing.square:
        raise UserError("transformers' processor for this model cannot pad or crop before tiling. Leave out --aspect.")
    config, tensors = copy.deepcopy(parts.config), merged(parts.tensors, parts.updates)
    setattr(config, BENCHMARK_PROMPT_KEY, checkpoint.description.chat.benchmark_prompt)
    if parts.original is None:
        return config, {tensor.name: tensor for name, tensor in tensors.items() if not name.endswith(_BUFFERS)}
    if parts.original.projector_layers > 2:
        raise UserError(
            f"transformers' LLaVA has a projector of two layers, and this one has {parts.original.projector_layers}. "
            "Use the checkpoint as it is: every other command reads it."
        )
    if parts.original.projector_layers == 1:
        config.projector_hidden_act = "linear"
        width, dtype = config.text_config.hidden_size, checkpoint.weights["projector.0.bias"].dtype
        tensors["projector.1.weight"] = StoredTensor("identity", (width, width), partial(np.eye, width, dtype=dtype))
        tensors["projector.1.bias"] = StoredTensor("zeros", (width,), partial(np.zeros, width, dtype))
    if vision and not vision.any_resolution:
        tensors.pop(NEWLINE, None)
    config.image_token_id = parts.processor.image_token_id
    if config.image_token_id >= config.text_config.vocab_size:
        size = config.text_config.vocab_size = math.ceil(len(parts.tokenizer) / _VOCABULARY_STEP) * _VOCABULARY_STEP
        for name in tensors.keys() & {EMBEDDINGS, HEAD}:
            table = tensors[name]
            tensors[name] = replace(table, shape=(size, table.shape[1]), read=partial(_lengthened, table, size))
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    return config, {new: tensor for name, tensor in tensors.items() if (new := rename(name, _LLAVA_NAMES))}


def _lengthened(table: StoredTensor, size: int) -> Array:
    """The new rows are the mean row, so their logit is the mean logit, which greedy decoding never chooses."""
    rows = table.read()
    mean = rows.mean(axis=0, dtype=np.float32).astype(rows.dtype)
    return np.concatenate([rows, np.broadcast_to(mean, (size - len(rows), len(mean)))])


def _require_disk_space(checkpoint: Checkpoint, parent: Path, dtype: str, widened: bool) -> None:
    width, updates = numpy_dtype(dtype).itemsize, checkpoint.parts.updates
    shapes = checkpoint.weights.shapes.items()
    needed = sum(math.prod(shape) * (4 if widened and name in updates else width) for name, shape in shapes)
    if needed > (free := shutil.disk_usage(parent).free):
        raise UserError(
            f"The converted checkpoint needs about {needed / GIB:.1f} GiB in {parent}, and {free / GIB:.1f} GiB is "
            "free. Free some space, or choose another folder or a narrower --dtype."
        )


def _write_settings(checkpoint: Checkpoint, config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    checkpoint.parts.processor.save_pretrained(folder)
    # `save_pretrained` refuses settings that have no effect, which Vicuna's own file has.
    checkpoint.parts.generation.to_json_file(folder / "generation_config.json")
    if checkpoint.parts.original:  # The tokenizer's own class would rebuild it, without its treatment of images.
        path = folder / "tokenizer_config.json"
        settings = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        path.write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _write_shards(tensors: Mapping[str, StoredTensor], dtype: str | None, folder: Path) -> None:
    """One shard is in memory at a time."""
    shards: list[list[str]] = [[]]
    size = total_bytes = 0
    for name, tensor in tensors.items():
        if size >= SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += 4 * math.prod(tensor.shape)
    files: dict[str, str] = {}
    with progress("Writing the weights", len(shards)) as advance:
        for number, names in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
            total_bytes += _write_shard({name: _cast(tensors[name], dtype) for name in names}, folder / file)
            files |= dict.fromkeys(names, file)
            advance(1)
    if shards[1:]:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_shard(tensors: dict[str, Array], path: Path) -> int:
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file to its owner alone.
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Cannot write {path} ({first_line(error)}). Free some space.") from None
    path.chmod(mode)
    return sum(tensor.nbytes for tensor in tensors.values())


def _cast(tensor: StoredTensor, dtype: str | None) -> Array:
    values = tensor.read()
    if dtype:
        values = cast_checked(values, dtype, f"the weight {tensor.name}", "Use --dtype bfloat16.")
    return np.ascontiguousarray(values)
