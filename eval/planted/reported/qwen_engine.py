"""The plain engine, for Qwen2.5-VL. Like its parent, it is written on transformers alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from eval.planted.engine import Engine, Job, Messages, Prepared, Step, Tensor, _parts, load_model

Grids = tuple[tuple[int, int], ...]
AXES = 3  # Time, row and column.


@dataclass(frozen=True)
class QwenPrepared(Prepared):
    grids: Grids = ()
    """Each picture's rows and columns of tokens."""


class QwenEngine(Engine):
    grids: Grids = ()
    """Those of the prompt that is being decoded."""

    def __init__(self, checkpoint: Path | str, dtype: str = "float32", attention: str = "sdpa") -> None:
        # The parent's constructor looks for parts that this model lacks.
        self.checkpoint, self.model = checkpoint, load_model(checkpoint, dtype, attention)
        self.processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
        self.tokenizer, self.image_processor = self.processor.tokenizer, self.processor.image_processor
        self.config, self.is_llava = self.model.config, False
        self.tower = self.model.model.visual
        self.projector = self.tower.merger
        self.decoder, self.head = self.model.get_decoder(), self.model.lm_head
        self.decoder.register_forward_pre_hook(_with_axes_first, with_kwargs=True)
        ends = self.model.generation_config.eos_token_id
        self.end_tokens = set(ends if isinstance(ends, list) else [ends])
        self.context = self.decoder.config.max_position_embeddings
        self.running = []

    @torch.no_grad()
    def prepare(self, messages: Messages, continuing: bool = False) -> QwenPrepared:
        messages = self.arrange([{**message, "content": _parts(message["content"])} for message in messages])
        files = [part["file"] for message in messages for part in message["content"] if part["type"] == "image"]
        images = [self.fit(image) for image in self.read_images(files)]
        text = self.render(messages, continuing)
        inputs = self.processor(
            text=[text], images=images or None, add_special_tokens=self.adds_bos(text), return_tensors="pt"
        )
        input_ids = torch.tensor(self.edit_tokens(inputs["input_ids"][0].tolist()))
        embeds = self.decoder.embed_tokens(input_ids)
        if not images:
            return QwenPrepared(input_ids, embeds)
        pixels, patch_grids = self.edit_pixels(inputs["pixel_values"]), inputs["image_grid_thw"]
        rows = self.image_rows(pixels.to(self.model.dtype), patch_grids)
        grids = tuple(map(tuple, (patch_grids[:, 1:] // self.tower.spatial_merge_size).tolist()))
        return QwenPrepared(input_ids, self.splice(embeds, self.is_image(input_ids), rows), pixels, rows, grids)

    def image_rows(self, pixels: Tensor, patch_grids: Tensor) -> Tensor:
        """This tower holds its projector, so `features` and `project` go unused."""
        return self.tower(pixels, grid_thw=patch_grids).pooler_output

    def generate(self, prepared: QwenPrepared, job: Job) -> Iterator[Step]:
        steps = super().generate(prepared, job)
        while not job.finish_reason:
            self.grids = prepared.grids  # Other jobs take steps in between.
            yield next(steps)

    def positions(self, is_image: Tensor, prompt_length: int) -> Tensor:
        """[tokens, axes]."""
        flags, grids = is_image.tolist(), iter(self.grids)
        places: list[tuple[int, ...]] = []
        start = 0
        while len(places) < len(flags):
            rows, columns = next(grids) if flags[len(places)] else (1, 1)
            places += [(start, start + row, start + column) for row in range(rows) for column in range(columns)]
            start += max(rows, columns)
        return torch.tensor(places)


def _with_axes_first(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """The parent cuts positions along their first dimension, and the decoder wants [axes, batch, tokens]."""
    return args, options | {"position_ids": options["position_ids"].movedim(-1, 0)}
