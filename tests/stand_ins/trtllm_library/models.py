"""The model classes and their registry. transformers' layers hide behind them, since the real ones are fused."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tests.stand_ins.trtllm_library import RELEASE
from tests.stand_ins.trtllm_library.device import OnGpu, plain, to_gpu, to_host

MODEL_CLASS_MAPPING = {}


@dataclass
class ModelConfig:
    pretrained_config: Any = None
    mapping: Any = None
    _release: tuple = RELEASE
    _fault: str | None = None
    _takes_float32: bool = False

    __class_getitem__ = classmethod(lambda cls, _: cls)
    torch_dtype = property(lambda self: self.pretrained_config.dtype or torch.bfloat16)


def damage(module):
    """A planted fault: the second layer's MLP is half as strong again in each of its matrices."""
    for name, weight in module.named_parameters():
        if ".1.mlp." in f".{name}" and weight.ndim == 2:
            weight.data *= 1.5


class _Layers(nn.Module):
    def __init__(self, model_config):
        import transformers

        super().__init__()
        self.model_config, self.dtype, config = model_config, model_config.torch_dtype, model_config.pretrained_config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, dtype=self.dtype)
        with plain():
            self._hidden = [transformers.AutoModel.from_config(config, dtype=self.dtype).eval()]

    def forward(self, attn_metadata, input_ids=None, position_ids=None, inputs_embeds=None, **kwargs):
        import transformers

        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("You cannot specify both input_ids and inputs_embeds, and must specify either one")
        rows = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if rows.dtype == torch.float32 and not self.model_config._takes_float32:
            raise RuntimeError("rmsnorm failed to dispatch data type Float")
        if not isinstance(rows, OnGpu) or not isinstance(position_ids, OnGpu):
            raise RuntimeError("input must be a CUDA tensor")
        if (rows.dtype, rows.shape) != (self.dtype, (attn_metadata.num_tokens, self.embed_tokens.embedding_dim)):
            raise RuntimeError(f"Expected [tokens, hidden] in {self.dtype}, got {rows.dtype} {tuple(rows.shape)}")
        with plain():
            lengths, caches, states = attn_metadata.seq_lens.tolist(), attn_metadata.kv_cache_manager, []
            rows, positions = to_host(rows).split(lengths), to_host(position_ids).long().split(lengths, -1)
            for request_id, some, where in zip(attn_metadata.request_ids, rows, positions, strict=True):
                cache = caches.setdefault(request_id, transformers.DynamicCache())
                output = self._hidden[0](
                    inputs_embeds=some[None], position_ids=where, past_key_values=cache, use_cache=True
                )
                states.append(output.last_hidden_state[0])
            return to_gpu(torch.cat(states))


class DecoderModelForCausalLM(nn.Module):
    __class_getitem__ = classmethod(lambda cls, _: cls)
    config = property(lambda self: self.model_config.pretrained_config)
    vocab_size_padded = property(lambda self: self.lm_head.num_embeddings)

    def __init__(self, model, *, config, hidden_size, vocab_size):
        super().__init__()
        self.model_config, self.model = config, model
        self.lm_head = nn.Linear(hidden_size, vocab_size, bias=False, dtype=config.torch_dtype)
        self.lm_head.num_embeddings = vocab_size

    def forward(
        self,
        attn_metadata,
        input_ids=None,
        position_ids=None,
        inputs_embeds=None,
        return_context_logits=False,
        spec_metadata=None,
        **kwargs,
    ):
        states = self.model(attn_metadata, input_ids=input_ids, position_ids=position_ids, inputs_embeds=inputs_embeds)
        return self.lm_head(states if return_context_logits else states[attn_metadata.seq_lens.cumsum(0) - 1]).float()

    def load_weights(self, weights, weight_mapper=None):
        """Every parameter must be there, a subclass's too. Spare weights are ignored."""
        if getattr(self.config, "tie_word_embeddings", False):
            weights = {**weights, "lm_head.weight": weights["model.embed_tokens.weight"]}
        with plain():
            for name, weight in [*self.named_parameters(), *self.model._hidden[0].named_parameters("model")]:
                weight.data.copy_(weights[name])
            if self.model_config._fault == "decoder":
                damage(self.model._hidden[0])

    def infer_max_seq_len(self):
        return self.config.max_position_embeddings


class Decoder(DecoderModelForCausalLM):
    if RELEASE >= (1, 4):
        supports_prompt_embeds = True

    def __init__(self, model_config):
        sizes = {name: getattr(model_config.pretrained_config, name) for name in ("hidden_size", "vocab_size")}
        super().__init__(_Layers(model_config), config=model_config, **sizes)


_NAMES = [f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")]
_BUILT_IN = {name: type(name, (Decoder,), {"__module__": __name__}) for name in _NAMES}
WHOLE = {"LlavaNextForConditionalGeneration": "LlavaNext", "Qwen2_5_VLForConditionalGeneration": "Qwen"}
if RELEASE < (1, 3):  # Later, a built-in class is there only once something has imported it.
    MODEL_CLASS_MAPPING |= _BUILT_IN


def built_in(name):
    if name not in _BUILT_IN:
        raise AttributeError(name)
    MODEL_CLASS_MAPPING.setdefault(name, _BUILT_IN[name])
    return _BUILT_IN[name]


def get_registered_model_class(model_arch):
    if model_arch in _BUILT_IN:
        built_in(model_arch)
    elif model_arch in WHOLE:
        from tests.stand_ins.trtllm_library import vision

        MODEL_CLASS_MAPPING.setdefault(model_arch, getattr(vision, WHOLE[model_arch]))
    return MODEL_CLASS_MAPPING.get(model_arch)


def register_auto_model(name):
    def register(cls):
        MODEL_CLASS_MAPPING[name] = cls
        return cls

    return register


def filter_weights(prefix, weights):
    return {name[len(prefix) + 1 :]: weight for name, weight in weights.items() if name.startswith(prefix)}


class AutoModelForCausalLM:
    @staticmethod
    def from_config(config):
        architecture = config.pretrained_config.architectures[0]
        if (cls := get_registered_model_class(architecture)) is None:
            raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {architecture}")
        return cls(config)
