"""Every private name of transformers that we use. When a release moves one, tests/hf/test_internals.py says which."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from transformers.utils import ModelOutput


def generation_defaults(config: Any) -> dict[str, Any]:
    """What `generate` takes for the keys that a generation config leaves unset."""
    return config._get_default_generation_params()


def decoding_loop(model: Any, input_ids: Any, **arguments: Any) -> Any:
    """What `generate` runs once it has prepared its processors and stopping criteria."""
    return model._sample(input_ids, **arguments)


def one_token_longer(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A forward pass's masks and positions, as `generate` extends them after each token."""
    return model._update_model_kwargs_for_generation(ModelOutput(), arguments)


def takes_encoded_images(model: Any) -> bool:
    return model._supports_mm_encoder_outputs()


def loading_as(model_class: Any, dtypes: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """`from_pretrained` gives the named weights these dtypes as it reads them."""
    plan = {f"^{re.escape(name)}$": dtype for name, dtype in dtypes.items()}
    return patch.object(model_class, "_get_dtype_plan", return_value=plan) if plan else nullcontext()


def kept_in_float32(model_class: Any, paths: tuple[str, ...]) -> AbstractContextManager[Any]:
    """Casting after loading would round these modules through 16 bits, or hold the whole model in 32."""
    kept = [*(model_class._keep_in_fp32_modules_strict or ()), *paths]
    return patch.object(model_class, "_keep_in_fp32_modules_strict", kept)


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    """Every part of a loaded model writes its attention out as two matrix products and a softmax."""
    configs = {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
    with ExitStack() as patches:
        for config in configs.values():
            patches.enter_context(patch.object(config, "_attn_implementation_internal", "eager"))
        yield
