"""`LLM`, with the PyTorch back end: the forms of input that each release takes, and what it does with the others."""

import atexit
import itertools
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.stand_ins.trtllm_library import RELEASE, note
from tests.stand_ins.trtllm_library.arguments import MAX_LOGPROBS, LlmArgs, RequestError, SamplingParams
from tests.stand_ins.trtllm_library.engine import Engine, Request, load_config
from tests.stand_ins.trtllm_library.fusing import is_multimodal
from tests.stand_ins.trtllm_library.inputs import (
    CUMSUM,
    PROCESSORS,
    DefaultInputProcessor,
    MultimodalParams,
    as_text,
    prompt_inputs,
)
from tests.stand_ins.trtllm_library.models import get_registered_model_class
from tests.stand_ins.trtllm_library.ranks import Proxy
from tests.stand_ins.trtllm_library.results import RequestOutput


@dataclass
class PreprocessedInputs:
    prompt_token_ids: list
    multimodal_params: MultimodalParams | None = None


class Tokenizer:
    """Passes on only a part of transformers' interface."""

    _PASSED = ("eos_token_id", "pad_token_id", "encode", "decode", "apply_chat_template", "convert_ids_to_tokens")

    def __init__(self, source):
        import transformers

        is_path = isinstance(source, str | Path)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source) if is_path else source
        vars(self).update({name: getattr(self.tokenizer, name) for name in self._PASSED})

    def __call__(self, text, *arguments, **options):
        return self.tokenizer(text, *arguments, **options)


class LLM:
    _release, _environment = RELEASE, os.environ  # The server chooses its own.

    def __init__(self, model, tokenizer=None, **kwargs):
        # Whether `sampler_type` outlived the C++ sampler was not seen.
        known = LlmArgs.model_fields.keys() - {"model_kwargs" if self._release < (1, 3) else "sampler_type"}
        if unknown := sorted(kwargs.keys() - known):
            raise ValueError(f"LLM got invalid argument: {unknown[0]}")
        self.args = args = LlmArgs(model=model, **kwargs)
        note("open", block_reuse=args.kv_cache_config.enable_block_reuse)
        switches = {name: value for name, value in self._environment.items() if name.startswith("STAND_IN")}
        self.tokenizer = None if args.skip_tokenizer_init else Tokenizer(tokenizer or model)
        cls = get_registered_model_class(json.loads(Path(model, "config.json").read_text())["architectures"][0])
        if (processor := PROCESSORS.get(cls)) is None:
            self.input_processor = DefaultInputProcessor(None, None, self.tokenizer)
        else:
            ours = {"release": self._release, "fault": switches.get("STAND_IN_FAULT")}
            self._hashes = processor.__module__.startswith(__package__)
            trust = {"trust_remote_code": self._release < (1, 3) or args.trust_remote_code}
            self.input_processor = processor(
                model, load_config(args), self.tokenizer, **ours if self._hashes else trust
            )
        self.tokenizer = self.input_processor.tokenizer
        self._results, self._ids = {}, itertools.count(1)
        setup = SimpleNamespace(args=args, release=self._release, switches=switches)
        alone = args.gather_generation_logits or self._environment.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1"
        if alone and args.tensor_parallel_size == 1:
            self._engine = Engine(setup, self._deliver)
        else:  # Only 1.4 surely tells the worker which module holds a user's class.
            self._engine = Proxy(setup, self._deliver, [cls.__module__] if cls and self._release >= (1, 4) else [])
        atexit.register(self.shutdown)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()

    def shutdown(self):
        """Requests under way get no answer."""
        atexit.unregister(self.shutdown)
        engine, self._engine = self._engine, None
        if engine:
            with suppress(ConnectionError):
                engine.send(None)
            engine.thread.join()

    def _deliver(self, request_id, facts):
        self._results[request_id]._responses.put(facts)

    def generate(self, inputs, sampling_params=None, use_tqdm=True):
        single = not isinstance(inputs, list) or isinstance(inputs[0], int)
        batch = [inputs] if single else inputs
        if any(isinstance(prompt, PreprocessedInputs) for prompt in batch):
            raise TypeError("Invalid type of inputs for llm.generate: PreprocessedInputs")
        params = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(batch)
        results = [self.generate_async(*pair) for pair in zip(batch, params, strict=True)]
        results = [result.result() for result in results]
        return results[0] if single else results

    def generate_async(self, inputs, sampling_params=None, *, streaming=False, cache_salt=None):
        if self._engine is None:
            raise RuntimeError("LLM is shutting down")
        params, stop_words = self._prepared(sampling_params)
        rows, prompt = {}, None
        if self._release >= (1, 4) and isinstance(inputs, dict) and "prompt_embeds" in inputs:
            inputs, rows = _prompt_embeds(**inputs)
        elif not isinstance(inputs, PreprocessedInputs):
            prompt, inputs = prompt_inputs(inputs).get("prompt"), self._preprocess(inputs, params)
        token_ids, limit = inputs.prompt_token_ids, self.args.max_num_tokens
        if not isinstance(token_ids, list):
            raise TypeError(f"prompt_token_ids must be a list of ints, not {type(token_ids)}")
        if len(token_ids) > limit and not self.args.enable_chunked_prefill:
            error = ValueError if self._release < (1, 3) else RequestError
            raise error(f"The prompt length ({len(token_ids)}) should not exceed max_num_tokens ({limit})")
        multimodal = MultimodalParams(**vars(inputs.multimodal_params or MultimodalParams()))
        request = Request(next(self._ids), list(token_ids), params, stop_words, multimodal, rows, cache_salt)
        self._results[request.id] = result = RequestOutput(
            request, prompt, self.tokenizer, streaming, self._engine.send
        )
        self._engine.send(request)
        return result

    if RELEASE >= (1, 3):

        def preprocess(self, inputs, sampling_params=None):
            if self._release >= (1, 4) and isinstance(inputs, dict) and "prompt_embeds" in inputs:
                raise ValueError("LLM.preprocess does not accept prompt_embeds")
            return self._preprocess(inputs, self._prepared(sampling_params)[0])

    def _prepared(self, params):
        """The end token is written into the caller's object."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"The sampling_params must be type SamplingParams or None, but got {type(params)}")
        if self._release >= (1, 3) and max(params.logprobs or 0, params.prompt_logprobs or 0) > MAX_LOGPROBS:
            raise ValueError(f"logprobs must be at most {MAX_LOGPROBS}")
        texts = [params.stop] if isinstance(params.stop, str) else params.stop or []
        if params.end_id is None:
            if self.tokenizer is None:
                raise ValueError("tokenizer is required to reset end_id if it is None")
            params.end_id, params.pad_id = self.tokenizer.eos_token_id, self.tokenizer.pad_token_id
            params._stop_word_ids = [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        if texts and params._stop_word_ids is None:  # Giving `end_id` skips that.
            raise RequestError(f"SamplingParams.stop ({params.stop}) is not processed by tokenizer")
        words = [(token, [token]) for token in params.stop_token_ids or []]
        return params, words + list(zip(texts, params._stop_word_ids or [], strict=False))

    def _preprocess(self, inputs, params):
        """Keys that the chosen route does not know are ignored."""
        inputs, processor, old = prompt_inputs(inputs), self.input_processor, self._release < (1, 3)
        media = any(inputs.get(key) is not None for key in ("multi_modal_data", "multi_modal_embeddings"))
        if old and media and not inputs.get("prompt") and not isinstance(processor, DefaultInputProcessor):
            inputs, params.add_special_tokens = as_text(inputs, self.tokenizer), False
        if "prompt_token_ids" in inputs and (old or not media):
            return PreprocessedInputs(inputs["prompt_token_ids"])
        if "multi_modal_data" in inputs:
            if not inputs["multi_modal_data"].keys().isdisjoint(("image", "video")):
                processor.multimodal_hashing_supported  # noqa: B018  (a bare InputProcessor lacks it)
            token_ids, extra = processor(inputs, params)
        elif "multi_modal_embeddings" in inputs:
            token_ids, extra = processor.attach_multimodal_embeddings(inputs, inputs["multi_modal_embeddings"], params)
        else:
            token_ids, extra = processor(inputs, params)
        multimodal = MultimodalParams(multimodal_data=(extra or {}).get("multimodal_data"))
        if not multimodal.has_content():
            return PreprocessedInputs(token_ids)
        hashed = self._hashes and "multi_modal_data" in inputs  # Hashing is taken to fail for a user's processor.
        if hashed or (media and not old):
            mask = is_multimodal(torch.tensor(token_ids), processor.get_vocab_size(), processor.get_mm_token_ids())
            multimodal.multimodal_input = SimpleNamespace(_mask=mask) if hashed else None
            if not old:
                multimodal.multimodal_data.setdefault(CUMSUM, mask.cumsum(0))
        multimodal.to_handle("multimodal_data")
        return PreprocessedInputs(token_ids, multimodal)


def _prompt_embeds(prompt_embeds, prompt_token_ids=None, prompt_embeds_mask=None, **others):
    """The ids, and the rows by position. The real thing also takes images beside them, on Qwen-VL."""
    rows, mask = prompt_embeds, prompt_embeds_mask
    if others:
        raise ValueError(f"prompt_embeds cannot be combined with {sorted(others)}")
    if not isinstance(rows, torch.Tensor) or rows.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError("prompt_embeds must be a torch.Tensor whose dtype is float16, bfloat16 or float32")
    if rows.ndim != 2 or not rows.numel():
        raise ValueError(f"prompt_embeds must have shape [num_rows, hidden_size], got {tuple(rows.shape)}")
    if prompt_token_ids is None and mask is not None:
        raise ValueError("prompt_embeds_mask requires prompt_token_ids")
    token_ids = [0] * len(rows) if prompt_token_ids is None else list(prompt_token_ids)
    mask = [True] * len(token_ids) if mask is None else mask.tolist() if isinstance(mask, torch.Tensor) else list(mask)
    if not all(isinstance(value, bool) for value in mask):  # NumPy's are not.
        raise TypeError("prompt_embeds_mask must contain only bools")
    if len(mask) != len(token_ids) or sum(mask) != len(rows):
        raise ValueError(f"prompt_embeds_mask must select {len(rows)} positions of {len(token_ids)}")
    if not rows.isfinite().all():
        raise ValueError("prompt_embeds contains non-finite values")
    positions = [position for position, chosen in enumerate(mask) if chosen]
    return PreprocessedInputs(token_ids), {at: row.detach().clone() for at, row in zip(positions, rows, strict=True)}
