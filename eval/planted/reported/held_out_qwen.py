from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoTokenizer
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from eval.planted.engine import Tensor, load_model
from eval.planted.reported.base import QWEN, Collection, variant
from eval.planted.reported.qwen_engine import AXES, QwenEngine
from tests.support import tiny_others

REPORTS = Collection()


@REPORTS.bug(
    "RoPE axes interleaved",
    "Blaizzy/mlx-vlm/pull/576",
    QWEN,
    "language prefill",
    "The decoder's eight RoPE frequencies take the axes in turn (t h w t h w t h), as in Qwen3-VL. They should take "
    "them in sections of 2, 3 and 3 (t t h h h w w w).",
)
def _interleaved_axes(engine: QwenEngine) -> None:
    rotary = engine.decoder.rotary_emb
    # Sections take the axes in turn, so sections of one frequency interleave them.
    rotary.mrope_section = [1] * sum(rotary.mrope_section)


@REPORTS.bug(
    "position offset lost after the prefill",
    "Blaizzy/mlx-vlm/issues/1619",
    QWEN,
    "decode",
    "Generated tokens have their index in the cache as their position. They should go on from the prompt's last "
    "multimodal position, which is lower by the RoPE delta.",
)
def _lost_delta(engine: QwenEngine) -> None:
    right = engine.positions

    def positions(is_image: Tensor, prompt_length: int) -> Tensor:
        places = right(is_image, prompt_length)
        places[prompt_length:] = torch.arange(prompt_length, len(places))[:, None]
        return places

    engine.positions = positions


@REPORTS.bug(
    "pixel limits left at their defaults",
    "EricLBuehler/mistral.rs/pull/1950",
    QWEN,
    "preprocess",
    "Pictures are fitted between the default 3136 and 1003520 pixels. The checkpoint's size entry says 4704 and "
    "18816, so the number of image tokens is wrong.",
)
def _default_pixel_limits(engine: QwenEngine) -> None:
    engine.image_processor.size = SizeDict(shortest_edge=3136, longest_edge=1003520)


@variant("qwen2.5-vl-33")
def _checkpoint_for_other_system_prompt(folder: Path) -> None:
    template = tiny_others.qwen2_5_vl(folder) / "chat_template.jinja"
    default = "{% if messages[0].role != 'system' %}SYSTEM: You are a helpful assistant. {% endif %}"
    template.write_text(default + template.read_text())


@REPORTS.bug(
    "the text model's default system prompt",
    "InternLM/lmdeploy/pull/3475",
    "qwen2.5-vl-33",
    "prompt",
    "With no system message, the prompt gets 'You are Qwen, created by Alibaba Cloud. You are a helpful assistant.' "
    "The checkpoint's template has only 'You are a helpful assistant.'",
)
def _other_system_prompt(engine: QwenEngine) -> None:
    template = engine.processor.chat_template
    engine.processor.chat_template = template.replace("You are", "You are Qwen, created by Alibaba Cloud. You are")


@REPORTS.bug(
    "tower's window mask ignored",
    "ml-explore/mlx-swift-lm/pull/238",
    QWEN,
    "vision",
    "All the tower's blocks attend over all patches. Blocks 0 and 2 should attend within windows of 56 pixels.",
)
def _no_windows(engine: QwenEngine) -> None:
    def unmasked(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        return args, options | {"cu_seqlens": options["cu_seqlens"][[0, -1]]}

    for block in engine.tower.blocks:
        block.attn.register_forward_pre_hook(unmasked, with_kwargs=True)


@REPORTS.bug(
    "resized through swapped sides",
    "EricLBuehler/mistral.rs/pull/1881",
    QWEN,
    "preprocess",
    "The picture is first resized with the target's width and height swapped, and then to the right size, which "
    "blurs it. It should be resized once.",
)
def _swapped_sides(engine: QwenEngine) -> None:
    images = engine.image_processor

    def fit(image: Image.Image) -> Image.Image:
        factor, size = images.patch_size * images.merge_size, images.size
        height, width = smart_resize(image.height, image.width, factor, size.shortest_edge, size.longest_edge)
        return image.resize((height, width), images.resample).resize((width, height), images.resample)

    engine.fit = fit


@REPORTS.bug(
    "attention biases not loaded",
    "sbryngelson/ANEForge/pull/253",
    QWEN,
    "language",
    "The decoder's query, key and value projections have no biases. The checkpoint has biases for all three.",
)
def _no_attention_biases(engine: QwenEngine) -> None:
    for layer in engine.decoder.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.bias = None


@REPORTS.bug(
    "placeholder not expanded",
    "lablup/mlxcel/pull/39",
    QWEN,
    "prompt splice",
    "The prompt keeps a single <|image_pad|> for a picture, and only the first image row goes into it. It should "
    "have one for each cell of the merged grid.",
)
def _single_placeholder(engine: QwenEngine) -> None:
    pad = engine.config.image_token_id
    engine.edit_tokens = lambda ids: [token for before, token in pairwise([None, *ids]) if not before == token == pad]
    engine.positions = lambda is_image, _: torch.arange(len(is_image))[:, None].expand(-1, AXES)


@REPORTS.bug(
    "plain positions, not multimodal ones",
    "gty111/gLLM/pull/115",
    QWEN,
    "prefill language",
    "Every token, image tokens too, has its index as its position on all three RoPE axes. Image tokens should have "
    "(time, row, column) positions, and later text should go on from the largest of them.",
)
def _plain_positions(engine: QwenEngine) -> None:
    engine.positions = lambda is_image, _: torch.arange(len(is_image))[:, None].expand(-1, AXES)


@variant("qwen2.5-vl-94")
def _checkpoint_for_one_end_token(folder: Path) -> None:
    model = load_model(tiny_others.qwen2_5_vl(folder), "float32")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    end_of_turn = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, end_of_turn]
    # A random model would hardly ever end its turn.
    model.lm_head.weight.data[end_of_turn] *= 4
    model.save_pretrained(folder)


@REPORTS.bug(
    "end of turn not among the end tokens",
    "huggingface/lighteval/pull/1279",
    "qwen2.5-vl-94",
    "sampling decode detokenize",
    "Only the tokenizer's </s> ends a reply, so it runs on past <|im_end|>. The checkpoint's generation config "
    "lists both as end tokens.",
)
def _one_end_token(engine: QwenEngine) -> None:
    engine.end_tokens = {engine.tokenizer.eos_token_id}


@REPORTS.bug(
    "key and value heads tiled",
    "onnx/onnx/pull/7274",
    QWEN,
    "language",
    "The decoder's four query heads use the key and value heads 0, 1, 0, 1. They should use 0, 0, 1, 1.",
)
def _tiled_heads(engine: QwenEngine) -> None:
    for layer in engine.decoder.layers:
        attention = layer.self_attn
        groups, attention.num_key_value_groups = attention.num_key_value_groups, 1
        for projection in (attention.k_proj, attention.v_proj):
            projection.register_forward_hook(lambda _, __, heads, groups=groups: heads.repeat(1, 1, groups))
