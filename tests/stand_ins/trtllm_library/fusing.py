"""The helpers with which a model puts images' rows among its tokens'."""

import torch

EMBEDDING = "multimodal_embedding"


def is_multimodal(input_ids, vocab_size, mm_token_ids):
    if mm_token_ids is None:
        return input_ids >= vocab_size
    return torch.isin(input_ids, mm_token_ids.to(input_ids.device))


def get_multimodal_embeddings(encoder_forward_fn, multimodal_params):
    """Encodes what has no rows yet. One request at a time here, and all at once in the real thing."""
    rows = []
    for params in multimodal_params:
        data = params.multimodal_data
        if data.get(EMBEDDING) is None:
            data[EMBEDDING] = encoder_forward_fn([params])
        rows += data[EMBEDDING] if isinstance(data[EMBEDDING], list) else [data[EMBEDDING]]
    return [torch.cat(rows)] if rows else []


def find_input_mm_embeds(mm_embeds, multimodal_params):
    """The rows of this chunk, if the engine knows which those are."""
    if len(mm_embeds) > 1 and len(mm_embeds) != len(multimodal_params):
        raise ValueError(f"Number of mm_embeds ({len(mm_embeds)}) does not match number of multimodal params")
    if not multimodal_params or multimodal_params[0].multimodal_runtime is None:
        return mm_embeds
    wanted = torch.cat([params.multimodal_runtime._in_chunk for params in multimodal_params])
    if len(wanted) != sum(map(len, mm_embeds)):
        return mm_embeds  # Fusing will complain.
    return [torch.cat(mm_embeds)[wanted]] if wanted.any() else []


def fuse_input_embeds(
    embedding_layer, input_ids, mm_embeds, mm_token_ids=None, text_token_indices=None, mm_token_indices=None, **kwargs
):
    if len(mm_embeds) == 0:
        return input_ids, None
    rows = torch.cat(mm_embeds)
    if text_token_indices is None or mm_token_indices is None:
        mask = is_multimodal(input_ids, embedding_layer.num_embeddings, mm_token_ids)
        text_token_indices, mm_token_indices = torch.where(~mask)[0], torch.where(mask)[0]
    if len(mm_token_indices) != len(rows):
        raise ValueError(
            f"Multimodal token count mismatch: found {len(mm_token_indices)} image tokens in input_ids "
            f"but received {len(rows)} image embeddings."
        )
    text = embedding_layer(input_ids[text_token_indices])
    fused = text.new_empty(len(input_ids), rows.shape[-1])
    fused[text_token_indices], fused[mm_token_indices] = text, rows.to(text)
    return None, fused
