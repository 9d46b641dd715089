from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from transformers import DynamicCache
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from eval.planted.engine import Engine, Job, Messages, Tensor
from eval.planted.reported.base import LLAVA, Collection, variant
from eval.planted.sampling import Sampling
from tests.support import tiny

REPORTS = Collection()


@variant("llava-52")
def _checkpoint_for_clip_statistics(folder: Path) -> None:
    tiny.llava(folder, tower="siglip")


@REPORTS.bug(
    "CLIP's mean and deviation hard-coded",
    "apple/coreai-models/pull/105",
    "llava-52",
    "preprocess",
    "Pixels are normalised with OpenAI CLIP's means and deviations, which makes them about 1.86 times too large. The "
    "checkpoint has 0.5 for every mean and deviation.",
)
def _clip_statistics(engine: Engine) -> None:
    images = engine.image_processor
    images.image_mean, images.image_std = tuple(OPENAI_CLIP_MEAN), tuple(OPENAI_CLIP_STD)


@REPORTS.bug(
    "ChatML in place of the checkpoint's template",
    "osaurus-ai/vmlx-swift/pull/85",
    LLAVA,
    "prompt",
    "The checkpoint's chat template is not loaded, and the prompt is written in ChatML, with <|im_start|> and "
    "<|im_end|> as plain text. It should be 'USER: ... ASSISTANT:'.",
)
def _chatml(engine: Engine) -> None:
    def render(messages: Messages, continuing: bool) -> str:
        turns = [
            f"<|im_start|>{message['role']}\n" + "".join(part.get("text", "<image>\n") for part in message["content"])
            for message in messages
        ]
        return "<|im_end|>\n".join(turns if continuing else [*turns, "<|im_start|>assistant\n"])

    engine.render = render


@REPORTS.bug(
    "no BOS token",
    "llama-farm/llamafarm/pull/821",
    LLAVA,
    "prompt",
    "The chat prompt is tokenized without special tokens, and the template writes no <s>, so there is none. The "
    "prompt should start with one.",
)
def _no_bos(engine: Engine) -> None:
    engine.adds_bos = lambda text: False


@REPORTS.bug(
    "tower's attention scores not scaled",
    "mlc-ai/mlc-llm/pull/3426",
    LLAVA,
    "vision",
    "The tower's attention scores are multiplied by 1. The right factor is 1/sqrt(head_dim), which is 1/4. The "
    "decoder's attention is right.",
)
def _unscaled_tower_attention(engine: Engine) -> None:
    for layer in engine.tower.encoder.layers:
        layer.self_attn.scale = 1.0


@variant("llava-38")
def _checkpoint_for_wide_window(folder: Path) -> None:
    tiny.llava(folder, decoder={"model_type": "mistral", "sliding_window": 24})


@REPORTS.bug(
    "sliding window one token too wide",
    "huggingface/transformers/pull/40163",
    "llava-38",
    "prefill language",
    "In the prefill, each token attends to 25 tokens: itself and the 24 before it. The checkpoint's sliding_window "
    "of 24 includes the token itself. The cache keeps the right number, so the decode steps have the right window.",
)
def _wide_window(engine: Engine) -> None:
    right = deepcopy(engine.decoder.config)
    engine.new_cache = lambda: DynamicCache(config=right)
    engine.decoder.config.sliding_window += 1


@REPORTS.bug(
    "temperature 0 taken for unset",
    "opendatahub-io/vllm-tgis-adapter/pull/182",
    LLAVA,
    "sampling",
    "A request with temperature 0 is sampled at the default temperature of 1. It should be greedy.",
)
def _zero_is_unset(engine: Engine) -> None:
    def sampling(job: Job) -> Sampling:
        return replace(job.sampling, temperature=job.sampling.temperature or 1.0)

    engine.sampling = sampling


@REPORTS.bug(
    "reply's positions start again at 0",
    "OpenNMT/OpenNMT-tf/pull/498",
    LLAVA,
    "decode",
    "Generated tokens are fed back at positions 0, 1, 2 and so on. They should go on from the prompt's length. The "
    "prefill is right.",
)
def _restarted_positions(engine: Engine) -> None:
    def positions(is_image: Tensor, prompt_length: int) -> Tensor:
        return torch.cat([torch.arange(prompt_length), torch.arange(len(is_image) - prompt_length)])

    engine.positions = positions


@REPORTS.bug(
    "image rows multiplied by the root of the width",
    "Blaizzy/mlx-vlm/pull/906",
    LLAVA,
    "projector splice",
    "The image rows are multiplied by sqrt(hidden_size), which is 8, on their way into the decoder. The right factor "
    "is 1. The text's embeddings are right.",
)
def _enlarged_rows(engine: Engine) -> None:
    splice, scale = engine.splice, engine.decoder.config.hidden_size**0.5
    engine.splice = lambda embeds, places, rows: splice(embeds, places, rows * scale)


@REPORTS.bug(
    "space added after special tokens",
    "ggml-org/llama.cpp/pull/7697",
    LLAVA,
    "prompt",
    "The tokenizer puts a space before any text that follows a special token, so the prompt has one after <s> and "
    "one after the picture's last <image>. It should add none.",
)
def _space_after_special(engine: Engine) -> None:
    render = engine.render
    # The first space follows the <s> that the tokenizer adds.
    engine.render = lambda messages, continuing: " " + render(messages, continuing).replace("<image>", "<image> ")


@REPORTS.bug(
    "green and blue swapped",
    "warpfront/hipfire/pull/325",
    LLAVA,
    "image preprocess",
    "The tower gets the channels in the order red, blue, green. It should get red, green, blue.",
)
def _green_for_blue(engine: Engine) -> None:
    def fit(image: Image.Image) -> Image.Image:
        red, green, blue = image.split()
        return Image.merge("RGB", (red, blue, green))

    engine.fit = fit
