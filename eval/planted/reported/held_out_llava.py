from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers.activations import ACT2FN

from eval.planted.engine import Engine, Tensor, load_model
from eval.planted.reported.base import LLAVA, Collection, variant
from tests.support import tiny

REPORTS = Collection()


@variant("llava-87")
def _checkpoint_for_fixed_epsilon(folder: Path) -> None:
    model = load_model(tiny.llava(folder, decoder={"rms_norm_eps": 1e-5}), "float32")
    # Epsilon matters only beside embeddings as small as a real Llama's.
    model.get_input_embeddings().weight.data *= 0.04
    model.save_pretrained(folder)


@REPORTS.bug(
    "fixed epsilon in the decoder's norms",
    "apache/tvm/pull/15856",
    "llava-87",
    "language",
    "Every RMS norm of the decoder uses epsilon 1e-6. The checkpoint's rms_norm_eps is 1e-5.",
)
def _fixed_epsilon(engine: Engine) -> None:
    for module in engine.decoder.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 1e-6


@variant("llava-17")
def _checkpoint_for_normed_features(folder: Path) -> None:
    tiny.llava(folder, tower="siglip", vision_feature_layer=-1)


@REPORTS.bug(
    "tower's final norm applied to the features",
    "vllm-project/vllm/pull/8106",
    "llava-17",
    "vision projector",
    "The SigLIP tower's post_layernorm is applied to the features before the projector. The right features are the "
    "last layer's output without that norm.",
)
def _normed_features(engine: Engine) -> None:
    features = engine.features
    engine.features = lambda pixels: engine.tower.post_layernorm(features(pixels))


@variant("llava-43")
def _checkpoint_for_quick_gelu(folder: Path) -> None:
    tiny.llava(folder, vision={"hidden_act": "gelu"})


@REPORTS.bug(
    "quick GELU in a tower trained with GELU",
    "huggingface/transformers/pull/25787",
    "llava-43",
    "vision",
    "The tower's MLPs use quick_gelu, which is CLIP's default. The checkpoint's vision hidden_act is gelu.",
)
def _quick_gelu(engine: Engine) -> None:
    for layer in engine.tower.encoder.layers:
        layer.mlp.activation_fn = ACT2FN["quick_gelu"]


@REPORTS.bug(
    "image rows divided by the root of the width",
    "vllm-project/vllm/issues/52667",
    LLAVA,
    "projector splice",
    "The projector's output is multiplied by 1/sqrt(hidden_size), which is 1/8, before it goes into the prompt. The "
    "right factor is 1.",
)
def _shrunk_rows(engine: Engine) -> None:
    engine.project = lambda features: engine.projector(features) * engine.decoder.config.hidden_size**-0.5


@REPORTS.bug(
    "no newline after the picture",
    "mlc-ai/mlc-llm/pull/2048",
    LLAVA,
    "prompt",
    "The question follows the image tokens directly. The template has a newline between them.",
)
def _no_newline(engine: Engine) -> None:
    render = engine.render
    engine.render = lambda messages, continuing: render(messages, continuing).replace("<image>\n", "<image>")


@variant("llava-76")
def _checkpoint_for_always_silu(folder: Path) -> None:
    tiny.llava(folder, decoder={"hidden_act": "gelu_pytorch_tanh"})


@REPORTS.bug(
    "SiLU whatever the config says",
    "NVIDIA/TensorRT-Model-Connect/pull/177",
    "llava-76",
    "language",
    "The decoder's MLPs use SiLU. The checkpoint's hidden_act is gelu_pytorch_tanh.",
)
def _always_silu(engine: Engine) -> None:
    for layer in engine.decoder.layers:
        layer.mlp.act_fn = torch.nn.SiLU()


@REPORTS.bug(
    "picture squeezed into a square",
    "huggingface/transformers/pull/11994",
    LLAVA,
    "preprocess",
    "The whole picture is resized to 32 by 32, which changes its aspect ratio. The shorter side should go to 32 and "
    "the centre be cropped.",
)
def _squeezed(engine: Engine) -> None:
    side = engine.config.vision_config.image_size
    engine.fit = lambda image: image.resize((side, side), Image.Resampling.BICUBIC)


@REPORTS.bug(
    "head tied although the checkpoint has its own",
    "Blaizzy/mlx-vlm/pull/1193",
    LLAVA,
    "language",
    "The logits are computed with the input embedding matrix. The checkpoint has tie_word_embeddings false and an "
    "lm_head of its own.",
)
def _tied_head(engine: Engine) -> None:
    engine.head.weight = engine.decoder.embed_tokens.weight


@REPORTS.bug(
    "class token after the patches",
    "ggml-org/llama.cpp/issues/25814",
    LLAVA,
    "vision",
    "The tower puts the class token after the patches, not before them, and keeps the order of the position "
    "embeddings. So each patch gets the position before its own, the first patch is dropped and the class token is "
    "the last image row.",
)
def _class_token_last(engine: Engine) -> None:
    def reorder(embeddings: Any, _: Any, states: Tensor) -> Tensor:
        places = embeddings.position_embedding.weight
        return (states - places).roll(-1, dims=1) + places

    engine.tower.embeddings.register_forward_hook(reorder)


@REPORTS.bug(
    "picture moved behind the question",
    "Blaizzy/mlx-vlm/issues/98",
    LLAVA,
    "prompt",
    "The prompt has each turn's pictures after its text. They should stay where the request has them, before the "
    "question.",
)
def _picture_last(engine: Engine) -> None:
    engine.arrange = lambda messages: [
        {**message, "content": sorted(message["content"], key=lambda part: part["type"] == "image")}
        for message in messages
    ]


@REPORTS.bug(
    "each token decoded alone",
    "deepjavalibrary/djl-serving/pull/3085",
    LLAVA,
    "detokenize",
    "The text is each token decoded alone and then joined, so a character whose bytes span tokens becomes U+FFFD. "
    "The tokens are right and should be decoded together.",
)
def _decoded_alone(engine: Engine) -> None:
    text = engine.text
    engine.text = lambda reply: "".join(text([token]) for token in reply)
