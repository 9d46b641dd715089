from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from eval.planted.engine import Engine, Job, Tensor
from eval.planted.reported.base import LLAVA, Collection, variant
from eval.planted.sampling import Sampling
from tests.support import tiny

REPORTS = Collection()


@variant("llava-61")
def _checkpoint_for_unscaled_rope(folder: Path) -> None:
    tiny.llava(folder, decoder={"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 8.0}})


@REPORTS.bug(
    "linear RoPE scaling ignored",
    "Blaizzy/mlx-vlm/pull/1709",
    "llava-61",
    "language",
    "The decoder's RoPE uses unscaled positions (factor 1). The checkpoint asks for linear scaling with factor 8.",
)
def _unscaled_rope(engine: Engine) -> None:
    engine.decoder.rotary_emb.inv_freq *= engine.decoder.config.rope_parameters["factor"]


@REPORTS.bug(
    "first token missing from the text",
    "alibaba/MNN/pull/3751",
    LLAVA,
    "detokenize",
    "The reply's text starts at the second generated token and should start at the first. The model is still fed "
    "every token.",
)
def _first_token_lost(engine: Engine) -> None:
    text = engine.text
    engine.text = lambda reply: text(reply[1:])


@REPORTS.bug(
    "image tokens see each other both ways",
    "ggml-org/llama.cpp/issues/28318",
    LLAVA,
    "prefill",
    "In the decoder, every token of a picture attends to all that picture's tokens, later ones too. The mask should "
    "be causal throughout.",
)
def _open_image_block(engine: Engine) -> None:
    def mask(is_image: Tensor) -> Tensor:
        block = (~is_image).cumsum(0)
        same_picture = is_image[:, None] & is_image[None] & (block[:, None] == block[None])
        return torch.ones_like(same_picture).tril() | same_picture

    engine.mask = mask


@variant("llava-21")
def _checkpoint_for_default_rope_base(folder: Path) -> None:
    tiny.llava(folder, decoder={"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}})


@REPORTS.bug(
    "RoPE base left at its default",
    "lyogavin/airllm/pull/369",
    "llava-21",
    "language",
    "The decoder's RoPE base is 10000. The checkpoint's rope_theta is 500000.",
)
def _default_rope_base(engine: Engine) -> None:
    rotary = engine.decoder.rotary_emb
    pairs = len(rotary.inv_freq)
    rotary.inv_freq = 10000.0 ** (-torch.arange(pairs) / pairs)


@REPORTS.bug(
    "tower stops one layer early",
    "ggml-org/llama.cpp/issues/25817",
    LLAVA,
    "vision",
    "The image features are the tower's hidden state -3. The checkpoint's vision_feature_layer is -2.",
)
def _one_layer_short(engine: Engine) -> None:
    engine.config.vision_feature_layer -= 1


@REPORTS.bug(
    "causal attention in the tower",
    "huggingface/transformers/pull/48218",
    LLAVA,
    "vision",
    "The tower's attention is causal, so a patch sees only those before it. Every patch should see all the others.",
)
def _causal_tower(engine: Engine) -> None:
    def causal(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        return args, options | {"is_causal": True}

    for layer in engine.tower.encoder.layers:
        layer.self_attn.register_forward_pre_hook(causal, with_kwargs=True)


@REPORTS.bug(
    "repetition penalty on by default",
    "ollama/ollama/pull/17679",
    LLAVA,
    "sampling",
    "A request that sets no repetition penalty gets 1.1, over the prompt and the reply, even when greedy. It should "
    "get 1.0.",
)
def _default_penalty(engine: Engine) -> None:
    def sampling(job: Job) -> Sampling:
        return replace(job.sampling, repetition_penalty=1.1) if job.sampling.repetition_penalty == 1 else job.sampling

    engine.sampling = sampling


@REPORTS.bug(
    "one mean and deviation for all channels",
    "ggml-org/llama.cpp/pull/5267",
    LLAVA,
    "preprocess",
    "All three channels are normalised with red's mean 0.481 and deviation 0.269. The right means are 0.481, 0.458 "
    "and 0.408, and the right deviations 0.269, 0.261 and 0.276.",
)
def _first_channel_statistics(engine: Engine) -> None:
    images = engine.image_processor
    images.image_mean, images.image_std = (images.image_mean[0],) * 3, (images.image_std[0],) * 3


@REPORTS.bug(
    "bilinear resize",
    "ggml-org/llama.cpp/pull/27594",
    LLAVA,
    "preprocess",
    "The picture is resized with the bilinear filter. The checkpoint asks for bicubic.",
)
def _bilinear(engine: Engine) -> None:
    engine.image_processor.resample = Image.Resampling.BILINEAR


@REPORTS.bug(
    "RoPE pairs neighbours",
    "kekzl/imp/pull/503",
    LLAVA,
    "language",
    "The decoder's RoPE rotates the pairs (2i, 2i+1) of each query and key head. The weights are laid out for the "
    "pairs (i, i + head_dim/2).",
)
def _neighbour_pairs(engine: Engine) -> None:
    for layer in engine.decoder.layers:
        attention = layer.self_attn
        for weight in (attention.q_proj.weight, attention.k_proj.weight):
            pairs = weight.data.unflatten(0, (-1, attention.head_dim // 2, 2))
            weight.data = pairs.transpose(1, 2).reshape(weight.shape)


@variant("llava-11")
def _checkpoint_for_double_bos(folder: Path) -> None:
    template = tiny.llava(folder) / "chat_template.jinja"
    template.write_text("{{ bos_token }}" + template.read_text())


@REPORTS.bug(
    "two BOS tokens with a picture",
    "sgl-project/sglang/pull/26505",
    "llava-11",
    "prompt",
    "When the request has a picture, the tokenizer adds <s> although the template has written it. The prompt starts "
    "with two BOS tokens and should start with one.",
)
def _double_bos(engine: Engine) -> None:
    engine.adds_bos = lambda text: engine.processor.image_token in text
