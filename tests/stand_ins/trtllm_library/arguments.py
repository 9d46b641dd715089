"""What `LLM` and a request take. A setting that is real but not imitated is left out, and so refused."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field

MAX_LOGPROBS = 20  # From 1.3 there is a limit. Its value was not found, so this is OpenAI's.


class RequestError(RuntimeError):
    pass


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", populate_by_name=True)


class KvCacheConfig(Strict):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    free_gpu_memory_fraction: float | None = Field(0.9, ge=0, le=1)
    max_tokens: int | None = None
    max_attention_window: list[int] | None = None
    tokens_per_block: int = 32
    dtype: str = "auto"


class CudaGraphConfig(Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = Field(0, ge=0)
    enable_padding: bool = False


class LlmArgs(Strict):
    model: str | Path
    tokenizer: Any = None
    tokenizer_mode: Literal["auto", "slow"] = "auto"
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    tensor_parallel_size: int = Field(1, ge=1)
    dtype: str = "auto"  # The model loader never reads it: config.json decides.
    revision: str | None = None
    tokenizer_revision: str | None = None
    backend: Literal["pytorch"] = "pytorch"
    max_batch_size: int = Field(2048, ge=1)
    max_input_len: int = 1024  # Only engines obey it.
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)
    enable_chunked_prefill: bool = False
    enable_autotuner: bool = True
    disable_overlap_scheduler: bool = False
    gather_generation_logits: bool = False
    attn_backend: str = "TRTLLM"
    sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = "auto"
    model_kwargs: dict | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int | None = 32
    stop: str | list | None = None
    stop_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    embedding_bias: Any = None
    logits_processor: Any = None
    n: int = 1
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    _stop_word_ids: list | None = field(default=None, init=False)

    def __post_init__(self):
        self.pad_id = self.end_id if self.pad_id is None else self.pad_id
        if isinstance(self.embedding_bias, torch.Tensor):
            self.embedding_bias = self.embedding_bias.detach().clone()
        elif self.embedding_bias is not None:
            self.embedding_bias = torch.tensor(self.embedding_bias, dtype=torch.float32)
        for name, top in {"top_p": 1, "min_p": 1, "top_k": torch.inf, "temperature": torch.inf}.items():
            if not 0 <= (getattr(self, name) or 0) <= top:
                raise ValueError(f"require 0 <= {name} <= {top}, got {name}={getattr(self, name)}")
        if self.n != 1:
            raise ValueError("Greedy decoding does not allow multiple returns, and the stand-in never does.")

    @property
    def _greedy_decoding(self):
        unset = self.temperature is self.top_p is self.top_k is None
        return unset or self.top_k == 1 or self.top_p == 0 or self.temperature == 0
