"""transformers' decoder and tower configs, as descriptions. What cannot be described is refused by name."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from llava_trt.checkpoint.description import Activation, Decoder, Rope, Tower
from llava_trt.errors import UserError

DECODER_TYPES = ("llama", "mistral", "qwen2")
DESCRIBED_TYPES = ("llava", "llava_next", "llava_onevision", "idefics3", *DECODER_TYPES)
_TOWER_TYPES = ("clip_vision_model", "siglip_vision_model", "idefics3", "idefics3_vision")
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class UnbuildableError(UserError):
    """The model computes something that no description can say."""


class TransformersOnlyError(UnbuildableError):
    """It generates text all the same, so the hf back end may run it."""


def require(key: str, value: Any, supported: Iterable[Any]) -> None:
    choices = list(supported)
    if value not in choices:
        raise UnbuildableError(
            f"The checkpoint sets {key} to {value!r}, which is not implemented. "
            f"Use a checkpoint with one of: {', '.join(map(str, choices))}."
        )


def activation(key: str, name: str) -> Activation:
    require(key, name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def describe_decoder(config: Any, tied_head: bool) -> Decoder:
    kind = config.model_type
    require("the decoder's model_type", kind, DECODER_TYPES)
    require("is_causal", getattr(config, "is_causal", True), [True])
    # Each architecture ignores the others' keys, so a stray key must not switch a feature on.
    attention_bias = kind == "llama" and config.attention_bias
    return Decoder(
        architecture=kind,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        activation=activation("hidden_act", config.hidden_act),
        norm_eps=config.rms_norm_eps,
        rope=_rope(config.rope_parameters, config.max_position_embeddings),
        max_positions=config.max_position_embeddings,
        windows=_windows(config),
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias,
        mlp_bias=kind == "llama" and config.mlp_bias,
        tied_head=tied_head,
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type != "qwen2":
        return (config.sliding_window if config.model_type == "mistral" else None,) * config.num_hidden_layers
    for layer_type in config.layer_types:
        require("layer_types", layer_type, ["full_attention", "sliding_attention"])
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)


def _rope(parameters: dict[str, Any], max_positions: int) -> Rope:
    kind, theta = parameters["rope_type"], parameters["rope_theta"]
    require("rope_type", kind, ["default", "linear", "dynamic", "llama3", "yarn"])
    require("partial_rotary_factor", parameters.get("partial_rotary_factor", 1.0), [1.0])
    if kind in ("default", "dynamic"):  # Dynamic scaling starts past max_positions, where no engine goes.
        return Rope(theta=theta)
    if kind == "linear":
        return Rope(kind=kind, theta=theta, factor=parameters["factor"])
    original = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or max_positions / original
    scaled = Rope(kind=kind, theta=theta, factor=factor, original_max_positions=original)
    if kind == "llama3":
        ramp = {"slow_turns": parameters["low_freq_factor"], "fast_turns": parameters["high_freq_factor"]}
    else:
        ramp = {
            "slow_turns": parameters.get("beta_slow") or 1.0,
            "fast_turns": parameters.get("beta_fast") or 32.0,
            "round_ramp": parameters.get("truncate", True),
            "amplitude": parameters.get("attention_factor") or _yarn_amplitude(parameters, factor),
        }
    return Rope(**scaled.model_dump() | ramp)


def _yarn_amplitude(parameters: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    numerator, denominator = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return float((1 + growth * numerator) / (1 + growth * denominator)) if numerator and denominator else 1 + growth


def describe_tower(config: Any, taps: int | Sequence[int], post_norm: bool, drop_first_token: bool) -> Tower:
    """`taps` index transformers' `hidden_states`, from either end."""
    require("the tower's model_type", config.model_type, _TOWER_TYPES)
    require("num_channels", config.num_channels, [3])
    states = config.num_hidden_layers + 1
    layers = [taps] if isinstance(taps, int) else list(taps)
    if not layers or any(not -states <= layer < states for layer in layers):
        raise UserError(
            f"The checkpoint sets vision_feature_layer to {taps}, but its tower has {states - 1} layers. "
            "Correct config.json."
        )
    clip = config.model_type == "clip_vision_model"
    return Tower(
        image_size=config.image_size,
        patch_size=config.patch_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        activation=activation("the tower's hidden_act", config.hidden_act),
        norm_eps=config.layer_norm_eps,
        patch_bias=not clip,
        class_token=clip,
        pre_norm=clip,
        feature_layers=tuple(layer % states for layer in layers),
        post_norm=post_norm,
        drop_first_token=drop_first_token,
    )
