"""Between transformers' `GenerationConfig` and `Sampling`, in both directions."""

import logging
from typing import Any

from llava_trt.backends.hf.internals import generation_defaults
from llava_trt.errors import UserError
from llava_trt.language.sampling import Sampling

logger = logging.getLogger(__name__)

SAME_NAME = (
    "max_new_tokens",
    "max_length",
    "min_new_tokens",
    "min_length",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "forced_bos_token_id",
)
# These cannot stream one sequence from given embeddings, or would fetch code. Each has the value that turns it off.
UNSUPPORTED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "constraints": None,
    "force_words_ids": None,
    "dola_layers": None,
}
# These change how `generate` works or what it returns, and never its tokens.
MECHANICS = {
    "use_cache": True,
    "prefill_chunk_size": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "return_dict_in_generate": False,
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
}
# Any colder, and logits divided by it overflow float32.
MIN_TEMPERATURE = 1e-30


def default_sampling(config: Any) -> Sampling:
    """What `generate` would do with this config, except that a reply is not cut off after 20 tokens."""
    ignored = [key for key, off in UNSUPPORTED.items() if getattr(config, key, None) not in (None, off)]
    defaults = generation_defaults(config) | {"max_length": None}

    def setting(key: str) -> Any:
        value = getattr(config, key, None)
        return defaults.get(key) if value is None else value

    values = {key: setting(key) for key in SAME_NAME} | {
        "temperature": setting("temperature") if setting("do_sample") else 0.0,
        "logit_bias": {tokens[0]: bias for tokens, bias in _sequence_bias(config).items() if len(tokens) == 1},
        "stop": setting("stop_strings"),
        "eos_token_ids": _as_list(setting("eos_token_id")),
        "forced_eos_token_ids": _as_list(setting("forced_eos_token_id")),
    }
    sampling = Sampling()
    for key, value in values.items():
        try:
            sampling = sampling.override(**{key: value})
        except UserError:
            ignored.append(f"{key}={value!r:.80}")
    if ignored:
        logger.warning("The hf back end does not apply these generation settings: %s.", ", ".join(ignored))
    return sampling


def generate_arguments(config: Any, sampling: Sampling, prompt_tokens: int, budget: int) -> dict[str, Any]:
    """Overrides for `generate`. Every key of `config` that is not named here stays in force."""
    biases = {tokens: bias for tokens, bias in _sequence_bias(config).items() if len(tokens) > 1}
    biases |= {(token,): bias for token, bias in sampling.logit_bias.items()}
    arguments = {
        "max_new_tokens": budget,
        "max_length": None,
        # Cut to what is feasible, which changes no token and spares the caller a warning.
        "min_new_tokens": min(sampling.min_new_tokens, budget) or None,
        "min_length": min(sampling.min_length, prompt_tokens + budget),
        "do_sample": sampling.temperature > 0,
        "temperature": max(sampling.temperature, MIN_TEMPERATURE) if sampling.temperature else 1.0,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p or None,
        "repetition_penalty": sampling.repetition_penalty,
        "no_repeat_ngram_size": sampling.no_repeat_ngram_size,
        "sequence_bias": biases or None,
        "eos_token_id": list(sampling.eos_token_ids) or None,
        "suppress_tokens": list(sampling.suppress_tokens) or None,
        "begin_suppress_tokens": list(sampling.begin_suppress_tokens) or None,
        "bad_words_ids": [list(word) for word in sampling.bad_words_ids] or None,
        "forced_bos_token_id": sampling.forced_bos_token_id,
        "forced_eos_token_id": list(sampling.forced_eos_token_ids) or None,
        "stop_strings": None,  # The pipeline applies them.
    }
    if not sampling.eos_token_ids:  # It favours the end token, and transformers crashes if there is none.
        arguments["exponential_decay_length_penalty"] = None
    return UNSUPPORTED | MECHANICS | arguments


def _sequence_bias(config: Any) -> dict[tuple[int, ...], float]:
    given = config.sequence_bias or ()
    return {tuple(tokens): float(bias) for tokens, bias in (given.items() if isinstance(given, dict) else given)}


def _as_list(value: int | list[int] | None) -> list[int] | None:
    return [value] if isinstance(value, int) else value
