"""An original checkpoint's flat config, as the transformers config and processor that compute the same."""

import ast
import re
from typing import Any

from llava_trt.checkpoint.adapters import layered_tensors
from llava_trt.checkpoint.configs import require
from llava_trt.checkpoint.families.llava import MAX_PROJECTOR_LAYERS, RENAMES
from llava_trt.checkpoint.original import tokenizer as tokens
from llava_trt.checkpoint.original.towers import HELD, TRANSFORMERS_RENAMES, LoadedTower, load_tower
from llava_trt.checkpoint.parts import Original, Parts
from llava_trt.checkpoint.processors import TOKENIZER_FILES, load_generation_config, with_aspect
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.checkpoint.tower_source import TowerSource
from llava_trt.checkpoint.trained_parts import require_tuned_tower
from llava_trt.checkpoint.weights import EMBEDDINGS, HEAD, NEWLINE
from llava_trt.errors import UserError

ARCHITECTURES = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
    "LlavaQwen2ForCausalLM": "qwen2",
}
_RENAMES = [
    # A Sequential counts its activations too.
    *((rf"(model\.)?mm_projector\.{2 * n}\.", f"projector.{n}.") for n in range(MAX_PROJECTOR_LAYERS)),
    (r"(model\.)?mm_projector\.(?=weight|bias)", "projector.0."),
    (r"model\.image_newline$", NEWLINE),
    *TRANSFORMERS_RENAMES,
    (HELD, "tower.foreign."),
    (r"model\.(?=embed_tokens\.|norm\.|layers\.(?!.*inv_freq))", "decoder."),
    (r"lm_head\.", "decoder.lm_head."),
]
_NOT_THE_DECODERS = {"model_type", "architectures", "transformers_version", "_name_or_path"}
# Forks of LLaVA switch on other image paths with these.
_VARIANTS = ("mm_resampler_type", "s2", "use_pos_skipping")


def load_original(source: CheckpointSource, tower_source: TowerSource, config: dict[str, Any]) -> Parts:
    decoder = _decoder_config(source, config)
    for key in _VARIANTS:
        require(key, config.get(key) or None, [None])
    projector_layers = _projector_layers(str(config.get("mm_projector_type", "linear")))
    tensors, updates = layered_tensors(source, _RENAMES)
    if f"projector.{projector_layers}.weight" in tensors:
        raise UserError("The checkpoint's projector has more layers than its mm_projector_type. Correct config.json.")
    require_tuned_tower(source, config, [*tensors, *updates])
    if EMBEDDINGS in tensors and (source.base or "vocab_size" not in config):
        decoder.vocab_size = tensors[EMBEDDINGS].shape[0]
    if not -decoder.vocab_size <= (decoder.pad_token_id or 0) < decoder.vocab_size:  # It was added for training.
        decoder.pad_token_id = None
    held = {name: tensors.pop(name) for name in list(tensors) if name.startswith("tower.")}
    tower = load_tower(tower_source, held)
    # A LoRA folder has a tokenizer of its own if training saved one, with any tokens that it added.
    own = (source.folder / "tokenizer_config.json").is_file()
    words = source.holding(*TOKENIZER_FILES) if own else source.base or source.folder
    tokenizer = tokens.load_tokenizer(words, config, decoder)
    if EMBEDDINGS in tensors and HEAD in tensors:  # Training may have moved them apart.
        decoder.tie_word_embeddings = False
    fenced = config.get("mm_use_im_start_end")
    markup = tokens.IMAGE_START + tokens.PLACEHOLDER + tokens.IMAGE_END if fenced else tokens.PLACEHOLDER
    model_config, processor = _transformers_form(config, decoder, tower, tokenizer)
    generation = load_generation_config(source.holding("generation_config.json"), decoder)
    original = Original(
        projector_layers, tower.open_clip, markup, tokens.default_template(decoder.model_type, tokenizer)
    )
    return Parts(model_config, processor, generation, RENAMES, tensors | tower.tensors, updates, original)


def _decoder_config(source: CheckpointSource, config: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    # A LoRA or projector-only folder keeps its base's architecture, such as LlamaForCausalLM.
    name = str(next(iter(config.get("architectures") or ()), config.get("model_type")))
    spellings = ARCHITECTURES | {f"llava_{kind}": kind for kind in ARCHITECTURES.values()} | {"llava_qwen": "qwen2"}
    if (kind := spellings.get(name) or spellings.get(f"Llava{name}")) is None:
        raise UserError(f"{source.name} is a {name}, which is not supported. Use one of: {', '.join(ARCHITECTURES)}.")
    known = AutoConfig.for_model(kind).to_dict().keys() - _NOT_THE_DECODERS | {"rope_theta", "partial_rotary_factor"}
    settings = {key: value for key, value in config.items() if key in known}
    older = {"dtype": config.get("torch_dtype"), "rope_parameters": config.get("rope_scaling")}
    return AutoConfig.for_model(kind, **{key: value for key, value in older.items() if value} | settings)


def _projector_layers(kind: str) -> int:
    if kind == "linear":
        return 1
    if not (match := re.fullmatch(rf"mlp([1-{MAX_PROJECTOR_LAYERS}])x_gelu", kind)):
        raise UserError(
            f"The checkpoint sets mm_projector_type to {kind!r}, which is not implemented. "
            "Use a checkpoint with linear or mlpNx_gelu."
        )
    return int(match[1])


def _transformers_form(config: dict[str, Any], decoder: Any, tower: LoadedTower, tokenizer: Any) -> tuple[Any, Any]:
    import transformers

    feature = config.get("mm_vision_select_feature", "patch")
    require("mm_vision_select_feature", feature, ["patch", "cls_patch"])
    class_token = tower.config.model_type == "clip_vision_model"
    strategy = {"vision_feature_select_strategy": "default" if class_token and feature == "patch" else "full"}
    model = strategy | {
        "text_config": decoder,
        "vision_feature_layer": _feature_layer(int(config.get("mm_vision_select_layer", -1)), tower),
        "vision_config": tower.config,
        "image_token_index": tokens.placeholder_id(tokenizer, decoder.vocab_size),
        "tie_word_embeddings": decoder.tie_word_embeddings,
    }
    text = strategy | {"tokenizer": tokenizer}
    patches = {"patch_size": tower.config.patch_size, "num_additional_image_tokens": int(class_token)}
    aspect, side = str(config.get("image_aspect_ratio") or "square"), tower.config.image_size
    rows = (side // tower.config.patch_size) ** 2
    if not aspect.startswith("anyres"):
        require("image_aspect_ratio", aspect, ["pad", "square", "anyres", "anyres_max_N"])
        images = with_aspect(tower.image_processor, side, "pad") if aspect == "pad" else tower.image_processor
        rows += class_token and feature != "patch"
        processor = transformers.LlavaProcessor(images, **text, **patches)
        return transformers.LlavaConfig(**model, image_seq_length=rows), processor

    require("mm_patch_merge_type", config.get("mm_patch_merge_type", "flat"), ["spatial_unpad"])
    grids = {"image_grid_pinpoints": _pinpoints(config["image_grid_pinpoints"], side)}
    settings = grids | {key: getattr(tower.image_processor, key) for key in ("resample", "image_mean", "image_std")}
    square = {"height": side, "width": side}
    if aspect == "anyres":
        images = transformers.LlavaNextImageProcessorPil(size={"shortest_edge": side}, crop_size=square, **settings)
        processor = transformers.LlavaNextProcessor(images, **text, **patches)
        return transformers.LlavaNextConfig(**model, **grids, image_seq_length=rows), processor
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessorPil(size=square, **settings),
        video_processor=transformers.LlavaOnevisionVideoProcessor(size=square),
        num_image_tokens=rows + class_token,
        vision_aspect_ratio=aspect,
        **text,
    )
    return transformers.LlavaOnevisionConfig(**model, **grids, vision_aspect_ratio=aspect), processor


def _feature_layer(selected: int, tower: LoadedTower) -> int:
    """LLaVA-NeXT's code deletes SigLIP's last block, so a checkpoint may lack it. The config then shrinks to fit."""
    if tower.open_clip and selected >= 0:  # Its list of hidden states starts after the first block, not before.
        selected += 1
    last = tower.config.num_hidden_layers - 1
    if selected < 0 and not any(name.startswith(f"tower.layers.{last}.") for name in tower.tensors):
        if selected == -1 and tower.config.model_type != "siglip_vision_model":
            return selected
        tower.config.num_hidden_layers = last
        return min(selected + 1, -1)  # That code takes the last block that is left, even if the config says -1.
    return selected


def _pinpoints(given: Any, tile: int) -> list[list[int]]:
    """Heights and widths, from LLaVA's widths and heights or from a range of grids such as "(1x1),...,(6x6)"."""
    if isinstance(given, str) and (corners := re.findall(r"\((\d{1,2})x(\d{1,2})\)", given)):
        across, down = (range(int(low), int(high) + 1) for low, high in zip(corners[0], corners[-1], strict=True))
        return [[rows * tile, columns * tile] for columns in across for rows in down]
    return [[height, width] for width, height in (ast.literal_eval(given) if isinstance(given, str) else given)]
