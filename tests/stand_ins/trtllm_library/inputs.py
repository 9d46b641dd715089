"""Prompts, multimodal data on its way to the model, and the input processors that users may write."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from tests.stand_ins.trtllm_library import RELEASE

CUMSUM = "multimodal_embed_mask_cumsum"
PROCESSORS, PLACEHOLDERS = {}, {}  # By the exact model class, and by model type.
TextPrompt = TokensPrompt = dict
ExtraProcessedInputs = dict[str, Any]
MultimodalPlaceholderPlacement = enum.Enum("MultimodalPlaceholderPlacement", ["BEFORE_TEXT", "AFTER_TEXT"])


def prompt_inputs(inputs):
    if isinstance(inputs, str):
        return {"prompt": inputs}
    if isinstance(inputs, list):
        assert isinstance(inputs[0], int)
        return {"prompt_token_ids": inputs}
    if not isinstance(inputs, dict):
        raise TypeError(f"Invalid type of inputs for llm.generate: {type(inputs)}")
    assert inputs.get("prompt") is not None or inputs.get("prompt_token_ids") is not None
    return inputs


def as_text(inputs, tokenizer):
    """Ids are turned back into text, special tokens and all, and other keys are lost."""
    prompt = tokenizer.decode(inputs["prompt_token_ids"])
    options = inputs.get("mm_processor_kwargs") or {}
    return {"prompt": prompt, "multi_modal_data": inputs.get("multi_modal_data"), "mm_processor_kwargs": options}


class _Handle(dict):
    """Names a tensor in shared memory."""


@dataclass
class MultimodalParams:
    multimodal_input: Any = None
    multimodal_data: Any = field(default_factory=dict)
    multimodal_runtime: Any = None

    def __post_init__(self):
        self.multimodal_data = self.multimodal_data or {}

    def has_content(self):
        return bool(self.multimodal_input or self.multimodal_data)

    def to_handle(self, element):
        def share(tensor):
            if tensor.requires_grad and not tensor.is_leaf:
                raise RuntimeError("Failed to convert tensor to shared tensor: it requires grad")
            return _Handle(method_key=1, tensor_size=list(tensor.shape), storage_handle=tensor)

        self.multimodal_data = tree_map_only(torch.Tensor, share, self._data(element))

    def to_tensor(self, element):
        data = self._data(element)
        self.multimodal_data = tree_map(lambda leaf: leaf["storage_handle"] if type(leaf) is _Handle else leaf, data)

    def _data(self, element):
        if element != "multimodal_data":
            raise ValueError(f"Unsupported element '{element}'. Only 'multimodal_data' is supported.")
        return self.multimodal_data


@dataclass(frozen=True)
class MultimodalPlaceholderMetadata:
    placeholder_map: dict = field(default_factory=dict)
    placeholder_placement: Any = MultimodalPlaceholderPlacement.AFTER_TEXT
    placeholders_separator: str = "\n"


def register_input_processor(processor_cls, model_type, placeholder_metadata=None):
    def register(model_cls):
        if placeholder_metadata is None:
            raise ValueError("A valid placeholder_metadata must be provided but got None")
        PROCESSORS[model_cls], PLACEHOLDERS[model_type] = processor_cls, placeholder_metadata
        return model_cls

    return register


class InputProcessor:
    """A protocol, which brings nothing."""


class DefaultInputProcessor(InputProcessor):
    def __init__(self, model_path, config, tokenizer, trust_remote_code=True):
        self.model_path, self.config, self.tokenizer = model_path, config, tokenizer
        self.multimodal_hashing_supported = None

    def __call__(self, inputs, sampling_params):
        """Images are dropped without a word."""
        if self.tokenizer is None:
            raise ValueError("tokenizer is required to tokenize string prompt")
        return self.tokenizer.encode(inputs["prompt"], add_special_tokens=sampling_params.add_special_tokens), None


class BaseMultimodalInputProcessor(ABC):
    def __init__(self, model_path, config, tokenizer, trust_remote_code=True, **kwargs):
        super().__init__(**kwargs)
        self._model_path, self._config, self._tokenizer = model_path, config, tokenizer
        self.multimodal_hashing_supported = None

    processor = property(abstractmethod(lambda self: None))
    tokenizer = property(abstractmethod(lambda self: self._tokenizer))
    config = property(abstractmethod(lambda self: self._config))

    @property
    @abstractmethod
    def dtype(self): ...

    def get_vocab_size(self):
        return self.config.vocab_size if hasattr(self.config, "vocab_size") else self.tokenizer.vocab_size

    def get_mm_token_ids(self):
        return getattr(self.processor, "mm_token_ids", None)

    if RELEASE < (1, 3):

        @abstractmethod
        def __call__(self, inputs, sampling_params): ...

        def attach_multimodal_embeddings(self, inputs, multimodal_embedding, sampling_params):
            raise NotImplementedError("Input processor does not support multimodal embedding input")

    else:
        supports_token_id_mm_expansion = False

        @abstractmethod
        def call_with_text_prompt(self, inputs, sampling_params): ...

        def __call__(self, inputs, sampling_params):
            if inputs.get("prompt") is None and inputs.get("multi_modal_data") is not None:
                if self.supports_token_id_mm_expansion:  # The real default of this method is not imitated.
                    return self.call_with_token_ids(inputs, sampling_params)
                inputs, sampling_params.add_special_tokens = as_text(inputs, self.tokenizer), False
            return self.call_with_text_prompt(inputs, sampling_params)

        def attach_multimodal_embeddings(self, inputs, multimodal_embedding, sampling_params):
            if inputs.get("prompt") is None and not self.supports_token_id_mm_expansion:
                inputs, sampling_params.add_special_tokens = as_text(inputs, self.tokenizer), False
            return self._attach_multimodal_embeddings_impl(inputs, multimodal_embedding, sampling_params)

        def _attach_multimodal_embeddings_impl(self, inputs, multimodal_embedding, sampling_params):
            raise NotImplementedError("Input processor does not support multimodal embedding input")
