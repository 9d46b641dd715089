"""For releases with no `prompt_embeds`: TensorRT-LLM's own decoders, which first take rows from each request.

Importing this module puts them in the place of the built-in classes. The token ids stay real, since a decoder's
request with an id outside the vocabulary is refused.
"""

from typing import Any

import torch
from tensorrt_llm._torch.models.modeling_llama import LlamaForCausalLM
from tensorrt_llm._torch.models.modeling_mistral import MistralForCausalLM
from tensorrt_llm._torch.models.modeling_qwen import Qwen2ForCausalLM
from tensorrt_llm._torch.models.modeling_utils import register_auto_model
from tensorrt_llm.inputs.multimodal import MultimodalParams
from tensorrt_llm.llmapi.llm import PreprocessedInputs

MASK, ROWS = "llava_trt_mask", "llava_trt_rows"


def with_rows(token_ids: list[int], mask: torch.Tensor, rows: torch.Tensor | None) -> Any:
    """A prompt of text has a mask too: a batch lists only the requests that bring data, and not their places."""
    extra = MultimodalParams(multimodal_data={MASK: mask, **({} if rows is None else {ROWS: rows})})
    extra.to_handle("multimodal_data")
    return PreprocessedInputs(prompt_token_ids=token_ids, multimodal_params=extra)


class _Splicing:
    model: Any

    def forward(self, attn_metadata: Any, input_ids: Any = None, inputs_embeds: Any = None, **others: Any) -> Any:
        # Prompts come first in a batch. Warm-up prompts bring no data.
        prompts = attn_metadata.num_contexts
        brought = [extra.multimodal_data for extra in others.get("multimodal_params") or ()][:prompts]
        if any(ROWS in data for data in brought):
            lengths = attn_metadata.seq_lens[:prompts].tolist()
            if lengths != [len(data[MASK]) for data in brought]:
                raise RuntimeError("TensorRT-LLM runs a part of a prompt, so the places of its rows are unknown.")
            input_ids, inputs_embeds, start = None, self.model.embed_tokens(input_ids), 0
            for data, length in zip(brought, lengths, strict=True):
                if ROWS in data:
                    inputs_embeds[start : start + length][data[MASK]] = data[ROWS].to(inputs_embeds)
                start += length
        built_in: Any = super()
        return built_in.forward(attn_metadata=attn_metadata, input_ids=input_ids, inputs_embeds=inputs_embeds, **others)


@register_auto_model("LlamaForCausalLM")
class SplicingLlama(_Splicing, LlamaForCausalLM):
    pass


@register_auto_model("MistralForCausalLM")
class SplicingMistral(_Splicing, MistralForCausalLM):
    pass


@register_auto_model("Qwen2ForCausalLM")
class SplicingQwen2(_Splicing, Qwen2ForCausalLM):
    pass
