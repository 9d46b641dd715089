from typing import Any

import torch
from PIL import Image
from transformers.vision_utils import get_vision_window_index

from eval.planted.engine import Tensor
from eval.planted.reported.base import QWEN, Collection
from eval.planted.reported.qwen_engine import QwenEngine

REPORTS = Collection()


@REPORTS.bug(
    "approximate GELU in the merger",
    "JustVugg/colibri/pull/1280",
    QWEN,
    "projector",
    "The merger uses the tanh approximation of GELU. It should use the exact one.",
)
def _tanh_gelu(engine: QwenEngine) -> None:
    engine.projector.mlp[1] = torch.nn.GELU(approximate="tanh")


@REPORTS.bug(
    "newline added after the picture",
    "vllm-project/vllm/pull/7905",
    QWEN,
    "prompt",
    "The prompt has a newline between <|vision_end|> and the question. The template has nothing there.",
)
def _added_newline(engine: QwenEngine) -> None:
    render, end = engine.render, "<|vision_end|>"
    engine.render = lambda messages, continuing: render(messages, continuing).replace(end, end + "\n")


@REPORTS.bug(
    "no full attention in the tower",
    "nvidia-cosmos/cosmos-rl/pull/171",
    QWEN,
    "vision",
    "All the tower's blocks attend within windows. Block 1, in fullatt_block_indexes, should attend over the whole "
    "picture.",
)
def _only_windows(engine: QwenEngine) -> None:
    engine.tower.fullatt_block_indexes = []


@REPORTS.bug(
    "pixels in linear light",
    "ml-explore/mlx-swift-lm/issues/410",
    QWEN,
    "image preprocess",
    "The picture is decoded to linear light and never brought back, so mid-grey 128 becomes 55. The model should "
    "get the sRGB values as stored.",
)
def _linear_light(engine: QwenEngine) -> None:
    def linear(value: float) -> float:
        return value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4

    curve = [round(255 * linear(level / 255)) for level in range(256)]
    engine.fit = lambda image: image.point(curve * 3)


@REPORTS.bug(
    "image tokens all in the first row",
    "vllm-project/vllm/pull/29425",
    QWEN,
    "prefill language",
    "On the decoder's RoPE height axis, every image token has row index 0. It should have its own row. The time and "
    "width axes and the text's positions are right.",
)
def _no_rows(engine: QwenEngine) -> None:
    right = engine.positions

    def positions(is_image: Tensor, prompt_length: int) -> Tensor:
        time, _, column = right(is_image, prompt_length).unbind(-1)
        return torch.stack([time, time, column], dim=-1)

    engine.positions = positions


@REPORTS.bug(
    "half of the patch embedding's kernel",
    "mlx-node/mlx-node/pull/80",
    QWEN,
    "vision",
    "The patch embedding uses only the first of its kernel's two temporal slices. A still picture should get the "
    "sum of both.",
)
def _first_temporal_slice(engine: QwenEngine) -> None:
    engine.tower.patch_embed.proj.weight.data[:, :, 1:] = 0


@REPORTS.bug(
    "window order applied twice",
    "lablup/mlxcel/pull/1601",
    QWEN,
    "vision projector splice",
    "After the merger, the rows are permuted by the window index again, not by its inverse. The image rows have the "
    "right values and are out of raster order.",
)
def _window_order_twice(engine: QwenEngine) -> None:
    right, tower = engine.image_rows, engine.tower

    def image_rows(pixels: Tensor, patch_grids: Tensor) -> Tensor:
        order, _ = get_vision_window_index(
            patch_grids,
            spatial_merge_size=tower.spatial_merge_size,
            window_size=tower.window_size,
            patch_size=tower.patch_size,
        )
        return right(pixels, patch_grids)[order][order]

    engine.image_rows = image_rows


@REPORTS.bug(
    "every generated token at position 0",
    "Blaizzy/mlx-vlm/issues/1983",
    QWEN,
    "decode",
    "Every generated token is fed back at RoPE position 0. They should go on from the prompt's last position. The "
    "prefill is right.",
)
def _reply_at_zero(engine: QwenEngine) -> None:
    right = engine.positions

    def positions(is_image: Tensor, prompt_length: int) -> Tensor:
        places = right(is_image, prompt_length)
        places[prompt_length:] = 0
        return places

    engine.positions = positions


@REPORTS.bug(
    "image rows never spliced in",
    "TheTom/vllm-swift/pull/15",
    QWEN,
    "splice",
    "The decoder gets the text embedding of <|image_pad|> at every image position. It should get the image rows, so "
    "the reply depends on the picture's size alone.",
)
def _no_splice(engine: QwenEngine) -> None:
    engine.splice = lambda embeds, places, rows: embeds


@REPORTS.bug(
    "nearest-neighbour resize",
    "alibaba/MNN/pull/4595",
    QWEN,
    "preprocess",
    "The picture is resized by nearest neighbour. The checkpoint asks for bicubic.",
)
def _nearest(engine: QwenEngine) -> None:
    engine.image_processor.resample = Image.Resampling.NEAREST


@REPORTS.bug(
    "patches in raster order",
    "lablup/mlxcel/issues/1610",
    QWEN,
    "preprocess vision",
    "The patches reach the tower row by row. They should come grouped in the 2 by 2 blocks that the merger joins.",
)
def _raster_patches(engine: QwenEngine) -> None:
    right, merge = engine.image_processor.patchify, engine.image_processor.merge_size

    def patchify(*args: Any, **options: Any) -> tuple[Any, int, int]:
        patches, rows, columns = right(*args, **options)
        blocks = patches.reshape(rows // merge, columns // merge, merge, merge, -1)
        return blocks.swapaxes(1, 2).reshape(patches.shape), rows, columns

    engine.image_processor.patchify = patchify
