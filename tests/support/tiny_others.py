"""Seeded small checkpoints of the families that only transformers runs.

Each recipe may be given the folder of a published model's config, processor settings, template and vocabulary. It then
keeps all that it finds there but the model's sizes.
"""

import json

from tests.support import tiny

QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
INTERNVL_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}


def named_tokenizer(named, *others):
    tokens = tiny.tokenizer([*named.values(), *others])
    tokens._set_model_specific_special_tokens(named)
    return tokens


def template(placeholder):
    return tiny.PARTS_TEMPLATE.replace("<image>", placeholder)


def qwen2_5_vl(folder, published=None):
    tower = QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 56}
    return _qwen(folder, published, "qwen2_5_vl", {"rope_parameters": MROPE}, tower)


def qwen3_vl(folder, published=None):
    decoder = {"head_dim": 16, "rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}}
    tower = QWEN_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    return _qwen(folder, published, "qwen3_vl", decoder, tower)


def qwen3_5(folder, published=None):
    decoder = {
        "head_dim": 32,
        "rope_parameters": MROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5},
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return _qwen(folder, published, "qwen3_5", decoder, QWEN_TOWER | {"num_position_embeddings": 16})


def gemma3(folder, published=None):
    import transformers

    tokens = named_tokenizer(GEMMA_TOKENS, "<start_of_turn>", "<end_of_turn>")
    if published:
        images, rows = transformers.Gemma3ImageProcessorPil.from_pretrained(published), 256
        tower = tiny.TOWER | {"image_size": 896, "patch_size": 28}
    else:
        images, rows = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}), 16
        tower = tiny.TOWER | {"patch_size": 4}
    chat = _template_in(published) or template(tokens.boi_token)
    processor = transformers.Gemma3Processor(images, tokens, chat, image_seq_length=rows)
    decoder = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 24}
    decoder["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    ids = {f"{name}_index": tokens.convert_tokens_to_ids(token) for name, token in GEMMA_TOKENS.items()}
    config = _config("gemma3", published, tokens, decoder, tower, mm_tokens_per_image=rows, **ids)
    return _save(folder, config, processor, published)


def internvl(folder):
    import transformers

    tokens, square = named_tokenizer(INTERNVL_TOKENS), {"height": 32, "width": 32}
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessorPil(size=square, max_patches=4),
        tokens,
        transformers.InternVLVideoProcessor(size=square),
        image_seq_length=4,
        chat_template=template(tokens.context_image_token),
    )
    ids = {"image_token_id": processor.image_token_id}
    config = _config("internvl", None, tokens, {"model_type": "qwen2"}, tiny.TOWER, image_seq_length=4, **ids)
    return _save(folder, config, processor, None)


def granite_moe(folder):
    sizes = DECODER | {"num_local_experts": 6, "num_experts_per_tok": 3, "embedding_multiplier": 4.0}
    return _of_text(folder, "granitemoe", sizes | {"logits_scaling": 2.0, "attention_multiplier": 0.25})


def gpt2(folder):
    return _of_text(folder, "gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4})


def bart(folder):
    """With the rules of bart-large-cnn's generation config."""
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    config = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    rules = {"num_beams": 4, "min_length": 5, "no_repeat_ngram_size": 2, "forced_bos_token_id": 1}
    return _of_text(folder, "bart", config | {"d_model": 64, "max_position_embeddings": 128}, rules)


def t5(folder):
    return _of_text(folder, "t5", {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}, {})


def _of_text(folder, model_type, sizes, rules=None):
    """None has a chat template. One with `rules` has an encoder."""
    import transformers

    tokens = tiny.tokenizer()
    ids = {f"{name}_token_id": getattr(tokens, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    ids |= {} if rules is None else {"decoder_start_token_id": tokens.eos_token_id}
    config = transformers.CONFIG_MAPPING[model_type](vocab_size=len(tokens), **ids, **sizes)
    kind = transformers.AutoModelForCausalLM if rules is None else transformers.AutoModelForSeq2SeqLM
    model = kind.from_config(config)
    model.generation_config.update(**rules or {})
    tiny.save(folder, model, tokens, seed=0)
    for name, weight in model.named_parameters():
        weight.data *= 10 if "experts" in name else 1  # Stacked, they were scaled as one large matrix.
    model.save_pretrained(folder)
    return folder


def _qwen(folder, published, model_type, decoder, tower):
    import transformers

    old = model_type == "qwen2_5_vl"
    if published and (published / "vocab.json").exists():
        tokens = transformers.AutoTokenizer.from_pretrained(published)
    else:
        tokens = named_tokenizer(QWEN_TOKENS, "<|im_start|>", "<|im_end|>")
    if published:
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(published)
    else:
        patch = 14 if old else 16
        pixels = {"shortest_edge": 6 * (2 * patch) ** 2, "longest_edge": 24 * (2 * patch) ** 2}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=patch, size=pixels)
    processor = (transformers.Qwen2_5_VLProcessor if old else transformers.Qwen3VLProcessor)(
        images,
        tokens,
        transformers.Qwen2VLVideoProcessor() if old else transformers.Qwen3VLVideoProcessor(),
        chat_template=_template_in(published) or template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    ids = {f"{name}_id": tokens.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    return _save(folder, _config(model_type, published, tokens, decoder, tower, **ids), processor, published)


def _config(model_type, published, tokens, decoder, tower, **top):
    import transformers

    values = transformers.AutoConfig.from_pretrained(published).to_dict() if published else {}
    text = {"vocab_size": len(tokens), "max_position_embeddings": 2048}
    text |= {f"{name}_token_id": getattr(tokens, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    kept = {key: value for key, value in values.get("text_config", {}).items() if key != "layer_types"}
    values["text_config"] = kept | DECODER | text | decoder
    values["vision_config"] = values.get("vision_config", {}) | tower
    return transformers.CONFIG_MAPPING[model_type](**values | {"tie_word_embeddings": False} | top)


def _template_in(published):
    if published and (published / "chat_template.json").exists():
        return json.loads((published / "chat_template.json").read_text())["chat_template"]
    return published and (published / "chat_template.jinja").read_text()


def _save(folder, config, processor, published):
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny.save(folder, model, processor, seed=0)
    if published and (settings := published / "generation_config.json").exists():
        ids = {f"{name}_token_id": getattr(processor.tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        (folder / settings.name).write_text(json.dumps(json.loads(settings.read_text()) | ids))
    return folder


RECIPES = {"qwen2.5-vl": qwen2_5_vl, "qwen3-vl": qwen3_vl, "qwen3.5": qwen3_5, "gemma3": gemma3, "internvl": internvl}
TEXT_RECIPES = {"granite-moe": granite_moe, "gpt2": gpt2, "bart": bart, "t5": t5}
# By recipe: the folder of its published files, among the shared data.
PUBLISHED = {
    "qwen2.5-vl": "qwen2.5-vl-3b",
    "qwen3-vl": "qwen3-vl-4b",
    "qwen3.5": "qwen3.5-0.8b",
    "gemma3": "gemma-3-4b",
}
