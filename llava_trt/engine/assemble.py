"""An engine folder, wired up as a pipeline."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from llava_trt.backends.base import Engine, Runtime, get_backend
from llava_trt.checkpoint.description import Vision
from llava_trt.cores import usable_cores
from llava_trt.dtypes import Array
from llava_trt.engine.embeddings import EmbeddingTable
from llava_trt.engine.manifest import Manifest
from llava_trt.errors import UserError, first_line
from llava_trt.language.detokenizer import StreamDecoder, special_ids
from llava_trt.language.generation_config import sampling_from_config
from llava_trt.options import MIB, LoadOptions, flag_for
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.prompter import TemplatePrompter
from llava_trt.prompt.splice import splice
from llava_trt.stages import no_vision
from llava_trt.vision.any_resolution import join_tiles
from llava_trt.vision.decode import decode_image
from llava_trt.vision.pixels import TileLayout
from llava_trt.vision.preprocess import preprocess

TOKENIZER_FILE = "tokenizer.json"
_NEWLINE_FILE = "image_newline.npy"


def assemble(folder: Path, manifest: Manifest, options: LoadOptions) -> tuple[Pipeline, Tokenizer]:
    description, settings = manifest.description, manifest.settings
    tokenizer, embed = _read_tokenizer(folder), EmbeddingTable(folder)
    prompter, (sampling, _) = TemplatePrompter(tokenizer, description), sampling_from_config(description.generation)
    engine = Engine(folder, description, settings, manifest.details, rebuild_command(folder, manifest))
    runtime = get_backend(settings.backend).open(engine, embed, options)
    pipeline = Pipeline(
        **_image_stages(folder, description.vision, runtime, options),
        prompt=prompter,
        embed=embed,
        splice=splice,
        language=runtime.language,
        detokenize=partial(StreamDecoder, tokenizer, description.chat.clean_up_spaces),
        special_ids=special_ids(tokenizer),
        sampling=sampling,
        embeds_dtype=options.embeds_dtype or settings.dtype,
        feature_cache_bytes=options.feature_cache_mib * MIB,
    )
    return pipeline, tokenizer


def _image_stages(folder: Path, vision: Vision | None, runtime: Runtime, options: LoadOptions) -> dict[str, Any]:
    if vision is None:
        return {**dict.fromkeys(("image", "preprocess", "vision", "projector"), no_vision), "max_tiles": 0}

    newline = read_newline(folder) if vision.any_resolution else None

    def projector(features: Array, layout: TileLayout) -> Array:
        tiles = runtime.projector(features)
        return tiles.reshape(-1, tiles.shape[-1]) if newline is None else join_tiles(vision, newline, tiles, layout)

    max_bytes, max_pixels = options.max_image_bytes, options.max_image_pixels
    to_pixels = partial(preprocess, vision.preprocessing, threads=options.threads or usable_cores())
    return {
        "image": partial(decode_image, max_bytes=max_bytes, max_pixels=max_pixels),
        "preprocess": partial(to_pixels, options.tiling),
        "preprocess_grouped": partial(to_pixels, False) if vision.groups_images else None,
        "vision": runtime.vision,
        "projector": projector,
        "max_tiles": vision.max_tiles(runtime.language.limits.max_seq_len),
    }


def write_newline(folder: Path, newline: Array) -> None:
    np.save(folder / _NEWLINE_FILE, newline.astype(np.float32))


def read_newline(folder: Path) -> Array:
    try:
        return np.asarray(np.load(folder / _NEWLINE_FILE), np.float32)
    except ValueError as error:
        raise UserError(f"{folder / _NEWLINE_FILE} is damaged ({first_line(error)}). Rebuild the engine.") from None


def _read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / TOKENIZER_FILE
    content = path.read_bytes()
    try:
        return Tokenizer.from_buffer(content)
    except Exception as error:  # tokenizers has no error type of its own.
        raise UserError(f"{path} is damaged ({first_line(error)}). Rebuild the engine.") from None


def rebuild_command(folder: Path, manifest: Manifest) -> str:
    words = ["llava-trt", "build", manifest.source.name, "-o", str(folder)]
    flags = manifest.source.options.model_dump(exclude_none=True) | manifest.settings.model_dump(exclude_defaults=True)
    for name, value in flags.items():
        words += [flag_for(name), str(value)]
    return shlex.join(words)
