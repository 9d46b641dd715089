from pathlib import Path

import torch
from PIL import Image
from transformers import AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from eval.planted.engine import Tensor, load_model
from eval.planted.reported.base import QWEN, Collection, variant
from eval.planted.reported.qwen_engine import QwenEngine
from tests.support import tiny_others

REPORTS = Collection()


@REPORTS.bug(
    "no rotary embedding in the tower",
    "warpfront/hipfire/issues/324",
    QWEN,
    "vision",
    "The tower's attention uses its queries and keys unrotated. They should get the 2D rotary embedding of each "
    "patch's row and column.",
)
def _no_tower_rope(engine: QwenEngine) -> None:
    engine.tower.rotary_emb.inv_freq.zero_()


@REPORTS.bug(
    "pixels neither rescaled nor normalised",
    "vllm-project/vllm/pull/55370",
    QWEN,
    "preprocess",
    "The tower gets the raw pixel values, from 0 to 255. They should be divided by 255 and normalised with the "
    "checkpoint's means and deviations.",
)
def _raw_pixels(engine: QwenEngine) -> None:
    engine.image_processor.do_rescale = engine.image_processor.do_normalize = False


@REPORTS.bug(
    "tower's rotary axes swapped",
    "osaurus-ai/vmlx-swift/pull/225",
    QWEN,
    "vision",
    "The tower's 2D rotary embedding takes each patch's column for its row, and its row for its column. The patches "
    "and the decoder's positions are right.",
)
def _swapped_tower_axes(engine: QwenEngine) -> None:
    engine.tower.rotary_emb.register_forward_pre_hook(lambda _, args: (args[0], args[1].flip(-1)))


@REPORTS.bug(
    "resized first for another patch size",
    "sgl-project/sglang/issues/12390",
    QWEN,
    "preprocess",
    "Before the image processor, the picture is resized to multiples of 32, which suit another model's patches. The "
    "processor then resizes it again, to multiples of 28, and the number of image tokens can change. It should be "
    "resized once.",
)
def _resized_twice(engine: QwenEngine) -> None:
    def fit(image: Image.Image, factor: int = 32) -> Image.Image:
        height, width = smart_resize(image.height, image.width, factor, 4 * factor**2, 16384 * factor**2)
        return image.resize((width, height), Image.Resampling.BICUBIC)

    engine.fit = fit


@REPORTS.bug(
    "patch embedding's kernel read as channels-last",
    "lablup/mlxcel/pull/1582",
    QWEN,
    "vision preprocess",
    "The patch embedding's kernel is read as [out, time, height, width, channel], which scrambles each filter. It is "
    "stored as [out, channel, time, height, width].",
)
def _channels_last_kernel(engine: QwenEngine) -> None:
    kernel = engine.tower.patch_embed.proj.weight
    filters, channels, *sides = kernel.shape
    kernel.data = kernel.data.reshape(filters, *sides, channels).movedim(-1, 1).contiguous()


@REPORTS.bug(
    "no causal mask in the prefill",
    "huggingface/candle/pull/3551",
    QWEN,
    "prefill",
    "In the prefill, every token of the prompt attends to the whole prompt, later text too. The mask should be causal.",
)
def _open_prefill(engine: QwenEngine) -> None:
    engine.mask = lambda is_image: torch.ones(len(is_image), len(is_image), dtype=torch.bool)


@REPORTS.bug(
    "1 added to the norms' weights",
    "ml-explore/mlx-lm/pull/1623",
    QWEN,
    "language",
    "Every RMS norm of the decoder, the final one too, scales by 1 + weight. The checkpoint's weights are not "
    "centred on zero and should be used as they are.",
)
def _shifted_norms(engine: QwenEngine) -> None:
    for module in engine.decoder.modules():
        if hasattr(module, "variance_epsilon"):
            module.weight.data += 1


@REPORTS.bug(
    "text after a picture goes on from the token count",
    "ggml-org/llama.cpp/pull/16745",
    QWEN,
    "prefill language",
    "A picture moves the RoPE position on by its number of tokens, so all later text, the reply too, has its index "
    "as its position. It should move it on by the longer side of its grid. The image tokens' own positions are right.",
)
def _advanced_by_tokens(engine: QwenEngine) -> None:
    right = engine.positions

    def positions(is_image: Tensor, prompt_length: int) -> Tensor:
        places, indices = right(is_image, prompt_length), torch.arange(len(is_image))
        # Each token's shift is that of the last text token so far.
        shifts = (indices - places[:, 0]).where(~is_image, 0).cummax(0).values
        return places + shifts[:, None]

    engine.positions = positions


@REPORTS.bug(
    "picture's end marker lost",
    "Blaizzy/mlx-vlm/pull/78",
    QWEN,
    "prompt splice",
    "The <|vision_end|> token is lost when the image rows are merged into the prompt, so the question follows the "
    "last row directly. The marker should stand between them.",
)
def _no_end_marker(engine: QwenEngine) -> None:
    engine.edit_tokens = lambda ids: [token for token in ids if token != engine.config.vision_end_token_id]


@variant("qwen2.5-vl-58")
def _checkpoint_for_cleaned_spaces(folder: Path) -> None:
    model = load_model(tiny_others.qwen2_5_vl(folder), "float32")
    space, *marks = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["Ġ", ".", ",", "?", "!"])
    # A random model would hardly ever write a space and then a mark.
    head, embeddings = model.lm_head.weight.data, model.get_input_embeddings().weight.data
    head[space] *= 3
    embeddings[space] *= 4
    head[marks] += 2 * embeddings[space] / embeddings[space].norm()
    model.save_pretrained(folder)


@REPORTS.bug(
    "spaces before punctuation cleaned away",
    "huggingface/transformers/issues/32575",
    "qwen2.5-vl-58",
    "detokenize",
    "The text loses any space before a full stop, comma, question mark, exclamation mark or English contraction, as "
    "with clean_up_tokenization_spaces. The tokens are right, and their spaces should be kept.",
)
def _cleaned_spaces(engine: QwenEngine) -> None:
    right = engine.text

    def text(reply: list[int]) -> str:
        cleaned = right(reply).replace(" ' ", "'")
        for ending in (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"):
            cleaned = cleaned.replace(f" {ending}", ending)
        return cleaned

    engine.text = text
