"""The bodies that trtllm-serve takes. Any other field is refused, `continue_final_message` among them."""

import torch
from pydantic import Field

from tests.stand_ins.trtllm_library.arguments import SamplingParams, Strict


class _Sampling(Strict):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    frequency_penalty: float | None = 0.0
    presence_penalty: float | None = 0.0
    repetition_penalty: float = 1.0
    prompt_ignore_length: int | None = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True


class _Request(_Sampling):
    model: str  # Needed, but any name will do.
    logit_bias: dict[str, float] | None = None
    stream: bool | None = False
    stream_options: dict | None = None
    user: str | None = None

    def sampling_params(self, vocab_size, **more):
        if self.stream_options and not self.stream:
            raise ValueError("stream_options can only be set if stream is true")
        bias = None if self.logit_bias is None else torch.zeros(vocab_size)
        for token, value in (self.logit_bias or {}).items():
            if not 0 <= int(token) < vocab_size or abs(value) > 100:
                raise ValueError(f"logit_bias needs ids in [0, {vocab_size}) and values in [-100, 100]")
            bias[int(token)] = value
        settings = self.model_dump(include=set(_Sampling.model_fields))
        settings |= {name: 1.0 for name in ("temperature", "top_p") if settings[name] is None}  # So it samples.
        return SamplingParams(**settings, embedding_bias=bias, add_special_tokens=self.add_special_tokens, **more)


class CompletionRequest(_Request):
    prompt: list[int] | list[list[int]] | str | list[str] | None = None
    prompt_embeds: str | list[str] | None = None
    max_tokens: int | None = None
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True
    detokenize: bool = True
    return_context_logits: bool = False


class ChatCompletionRequest(_Request):
    messages: list[dict]
    prompt_token_ids: list[int] | None = None
    max_completion_tokens: int | None = Field(None, validation_alias="max_tokens")
    logprobs: bool | None = False
    top_logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    chat_template: str | None = None
    chat_template_kwargs: dict | None = None
    mm_processor_kwargs: dict | None = None
    cache_salt: str | None = None


# The release from which a field is surely there.
SINCE = {"prompt_embeds": (1, 4), "mm_processor_kwargs": (1, 3), "prompt_ignore_length": (1, 3)}
