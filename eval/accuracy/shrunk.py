"""Makes a small seeded checkpoint of an image-text type from transformers' default config and processor."""

import difflib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

from eval.accuracy.parity import Plain
from tests.support import tiny, tiny_others

MOST_WEIGHTS, POSITIONS = 130_000_000, 16384
LAYERS, HEADS, EXPERTS = 2, 2, 4
_WIDTH, _HEADS = ("hidden_size", "embed_dim", "d_model"), ("num_attention_heads", "num_heads", "attention_heads")
# By a pattern for a config's keys: the most that such a key may be.
_CAPS = {
    r"^(num_hidden_layers|depth|num_layers|n_layers|encoder_layers|decoder_layers|num_global_layers)$": LAYERS,
    r"intermediate_size|ffn_dim|mlp_dim|ffn_hidden|lora_rank": 64,
    r"^(num_(local_|routed_)?experts|n_routed_experts|moe_num_experts)$": EXPERTS,
    r"^(num_experts_per_tok|moe_topk|moe_k|top_k_experts)$": 2,
    r"^(n_group|topk_group|first_k_dense_replace|n_shared_experts)$": 1,
    r"num_(global_)?key_value_heads|^linear_num_\w+_heads$": HEADS,
    r"^(num_kv_shared_layers|num_nextn_predict_layers)$": 0,
}
# Their default configs do not fit their default processors.
_RECIPES = {"gemma3": tiny_others.gemma3, "internvl": tiny_others.internvl, "idefics3": tiny.idefics3}


def build(model_type: str, folder: Path) -> Plain:
    """Raises the first error met, if no guess gives a checkpoint on which plain `generate` runs."""
    if model_type in _RECIPES:
        return Plain(_RECIPES[model_type](folder))
    default = transformers.CONFIG_MAPPING[model_type]()
    errors = []
    model = None
    for processor in _processors(default):
        try:
            if model is None:
                model = _model(default, processor)
                model.save_pretrained(folder)
            processor.save_pretrained(folder)
            plain = Plain(folder)
            plain.generate(plain.inputs("what", tiny.picture(size=(120, 90))), do_sample=False, max_new_tokens=2)
            return plain
        except Exception as error:
            errors.append(error)
            if model is None:
                break
    raise errors[0]


def _mapped(mapping: Any, config: Any) -> Any:
    """A type with no entry borrows that of the type whose name is most like its own."""
    names = {other.model_type: other for other in mapping}
    alike = (names[name] for name in difflib.get_close_matches(config.model_type, names, len(names), 0))
    found = next(filter(None, (mapping.get(other, None) for other in alike)))
    return found.get("pil") or found["torchvision"] if isinstance(found, dict) else found


def _processors(config: Any) -> Iterator[Any]:
    kind = _mapped(transformers.PROCESSOR_MAPPING, config)
    tokens, vision = _tokenizer(kind), getattr(config, "vision_config", None)
    parts = {"tokenizer": tokens, "image_processor": _mapped(IMAGE_PROCESSOR_MAPPING, config)()}
    for name in kind.get_attributes():
        if name == "video_processor":
            parts[name] = _mapped(VIDEO_PROCESSOR_MAPPING, config)()
        elif name == "feature_extractor":
            parts[name] = transformers.FEATURE_EXTRACTOR_MAPPING[type(config)]()
        elif name.endswith("tokenizer"):
            parts[name] = tokens
    taken = inspect.signature(kind.__init__).parameters
    settings = {
        name: value
        for name in taken.keys() - {"self", "kwargs", *parts}
        for owner in (vision, config)
        if isinstance(value := getattr(owner, name, None), int | str) and not name.endswith(("_token", "_id"))
    }
    fitted = dict(settings)
    side, patch = (getattr(vision, name, None) for name in ("image_size", "patch_size"))
    if isinstance(side, int) and isinstance(patch, int):
        fitted |= {name: (side // patch) ** 2 for name in ("image_seq_length", "num_image_tokens") if name in taken}
    for fits, extra_token, wrapped in itertools.product((False, True), (1, 0), (True, False)):
        if (not extra_token and "num_additional_image_tokens" not in taken) or (fits and not isinstance(patch, int)):
            continue
        images = parts["image_processor"] = type(parts["image_processor"])()
        if fits:
            _fit(images, side, patch)
        images.image_seq_length = getattr(images, "image_seq_length", fitted.get("image_seq_length", 256))
        extra = {"num_additional_image_tokens": extra_token} if "num_additional_image_tokens" in taken else {}
        processor = kind(**parts, **(fitted if fits else settings) | extra)
        placeholder = str(getattr(processor, "image_token", ""))
        marks = [getattr(tokens, name, None) for name in ("vision_start_token", "vision_end_token")]
        if wrapped and not all(marks):
            continue
        markup = placeholder.join(marks) if wrapped else placeholder
        processor.chat_template = tiny.PARTS_TEMPLATE.replace("<image>", markup)
        yield processor


def _fit(images: Any, side: Any, patch: Any) -> None:
    for name in ("size", "crop_size"):
        if isinstance(side, int) and (size := getattr(images, name, None)):
            setattr(images, name, type(size)(**dict.fromkeys(dict(size), side)))
    if isinstance(getattr(images, "patch_size", None), int):
        images.patch_size = patch


def _tokenizer(kind: Any) -> Any:
    """It has every special token that the processor's source names or spells out."""
    source = inspect.getsource(inspect.getmodule(kind))
    names = {*re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source), "image_token"}
    if "vision_start" in source:
        names |= {"vision_start_token", "vision_end_token"}
    names -= {"bos_token", "eos_token", "pad_token", "unk_token", "convert_ids_to_token"}
    named = {name: f"<{name.removesuffix('_token')}>" for name in sorted(names)}
    spelt = re.findall(r"\"(<[\w|/▁-]+>|\[[A-Z_]+\])\"", source)
    tokens = tiny.tokenizer(list(dict.fromkeys([*named.values(), *spelt, "<spare>"])))
    tokens._set_model_specific_special_tokens(named)
    return tokens


def _model(default: Any, processor: Any) -> Any:
    values, tokens = default.to_dict(), processor.tokenizer
    widths = dict(_widths(values))
    ids = {"image": tokens.convert_tokens_to_ids(str(getattr(processor, "image_token", "<image>")))}
    ids["image"] = getattr(processor, "image_token_id", None) or ids["image"]

    def token_id(name: str) -> int:
        found = (ids.get(name), *(getattr(owner, f"{name}_token_id", None) for owner in (processor, tokens)))
        return next((one for one in found if isinstance(one, int)), tokens.convert_tokens_to_ids("<spare>"))

    def shrunk(config: dict[str, Any]) -> dict[str, Any]:
        layers = config.get("num_hidden_layers") or config.get("depth")
        small = {}
        for key, value in config.items():
            if key == "per_layer_config" and value:
                value = {LAYERS - 1: next(iter(value.values()))}
            elif isinstance(value, dict) and "config" in key:
                value = shrunk(value)
            elif token := re.fullmatch(r"(\w+)_token_(id|index)", key):
                value = value if value is None and token[1] != "image" else token_id(token[1])
            elif isinstance(value, list) and layers and len(value) == layers > LAYERS:
                value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            elif isinstance(value, list) and re.search("index|layer", key) and all(type(at) is int for at in value):
                value = [min(max(at, -LAYERS), LAYERS - 1) for at in value[: None if "feature" in key else 1]]
            elif type(value) is int:
                value = _number(key, value, widths, len(tokens))
            small[key] = value
        return small

    small = shrunk(values)
    text, vision = (small.get(part) or {} for part in ("text_config", "vision_config"))
    if "out_hidden_size" in vision and "hidden_size" in text:
        vision["out_hidden_size"] = text["hidden_size"]
    config = type(default).from_dict(small)
    with torch.device("meta"):
        weights = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    return tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32), 0)


def _widths(config: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Each width, and what it becomes. A head keeps its size, as rotary sections depend on that."""
    for key, value in config.items():
        if isinstance(value, dict) and "config" in key:
            yield from _widths(value)
    heads = next((config[key] for key in _HEADS if type(config.get(key)) is int), None)
    for width in (config[key] for key in _WIDTH if heads and type(config.get(key)) is int):
        yield width, width // heads * min(heads, HEADS)


def _number(key: str, value: int, widths: dict[int, int], vocabulary: int) -> int:
    if key.startswith("vocab_size"):
        return vocabulary
    if key == "max_position_embeddings":
        return POSITIONS
    if key in _HEADS:
        return min(value, HEADS)
    if cap := next(([most] for pattern, most in _CAPS.items() if re.search(pattern, key)), None):
        return min(value, *cap)
    is_width = re.search(r"hidden|dim|d_model|width", key) and "head" not in key
    return widths.get(value, value) if is_width else value
