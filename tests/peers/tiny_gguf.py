"""GGUF files of the tiny LLaVA. llama.cpp's converter takes neither its tokenizer nor transformers' LLaVA format."""

import json

import numpy as np

_DECODER = {
    "embed_tokens": "token_embd",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_TOWER = {
    "embeddings.class_embedding": "class_embd",
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "pre_layrnorm": "pre_ln",
    "encoder.layers": "blk",
    "layer_norm": "ln",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")},
}


def write_gguf(checkpoint, folder, change=lambda name, values: values, **fields):
    """Return the two files. `change` may alter each tensor, and `fields` each writer's `add_NAME`."""
    import gguf
    import transformers

    model = transformers.LlavaForConditionalGeneration.from_pretrained(checkpoint)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    files = folder / "model.gguf", folder / "mmproj.gguf"
    for path, architecture, part in zip(files, ("llama", "clip"), (_language, _vision), strict=True):
        writer = gguf.GGUFWriter(path, architecture)
        settings, tensors = part(model, processor)
        for name, value in (settings | {"file_type": 1}).items():
            if (value := fields.get(name, value)) is not None:
                getattr(writer, f"add_{name}")(value)
        for name, values in tensors.items():
            half = values.ndim > 1 and "position" not in name
            writer.add_tensor(name, change(name, values).astype(np.float16 if half else np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return files


def _renamed(module, renames, prefix=""):
    tensors = {}
    for name, values in module.state_dict().items():
        name = name.removeprefix("vision_model.")
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[prefix + name] = values.numpy()
    return tensors


def _language(model, processor):
    config, tokenizer = model.config.text_config, processor.tokenizer
    tensors = _renamed(model.model.language_model, _DECODER) | _renamed(model.lm_head, {}, "output.")
    tensors["output_norm.weight"] = tensors.pop("norm.weight")
    for name, values in tensors.items():
        if "attn_q" in name or "attn_k" in name:  # llama.cpp rotates neighbours, and transformers halves.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",  # With gpt-2, llama.cpp drops the space before punctuation.
        "token_list": tokens,
        "token_types": [3 if at in added else 1 for at in range(len(tokens))],
        "token_merges": list(map(" ".join, merges)),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": True,
        "chat_template": processor.chat_template,
    }
    return settings, tensors


def _vision(model, processor):
    config, images = model.config.vision_config, processor.image_processor
    tensors = _renamed(model.model.vision_tower, _TOWER, "v.")
    tensors |= _renamed(model.model.multi_modal_projector, {"linear_1": "0", "linear_2": "2"}, "mm.")
    settings = {
        "clip_has_vision_encoder": True,
        "clip_projector_type": "mlp",
        "vision_image_size": config.image_size,
        "vision_patch_size": config.patch_size,
        "vision_embedding_length": config.hidden_size,
        "vision_feed_forward_length": config.intermediate_size,
        "vision_projection_dim": model.config.text_config.hidden_size,
        "vision_block_count": config.num_hidden_layers,
        "vision_head_count": config.num_attention_heads,
        "vision_attention_layernorm_eps": config.layer_norm_eps,
        "vision_image_mean": list(images.image_mean),
        "vision_image_std": list(images.image_std),
    }
    return settings, {name: values for name, values in tensors.items() if "post_layernorm" not in name}
