"""The PyTorch model engine: it loads the registered class, warms it up, and calls it on packed batches."""

import copy
import inspect
import queue
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file

from tests.stand_ins.trtllm_library import note
from tests.stand_ins.trtllm_library.arguments import SamplingParams
from tests.stand_ins.trtllm_library.device import Gpu, OnGpu, to_gpu, to_host
from tests.stand_ins.trtllm_library.fusing import is_multimodal
from tests.stand_ins.trtllm_library.inputs import CUMSUM, PROCESSORS, MultimodalParams
from tests.stand_ins.trtllm_library.models import AutoModelForCausalLM, DecoderModelForCausalLM, ModelConfig
from tests.stand_ins.trtllm_library.sampler import Sampler, logprobs_of


@dataclass(eq=False)
class Request:
    id: int
    token_ids: list
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_words: list = field(default_factory=list)
    multimodal: MultimodalParams = field(default_factory=MultimodalParams)
    rows: dict = field(default_factory=dict)
    """prompt_embeds, by position."""
    salt: str | None = None
    done: int = 0
    """How many positions the cache holds."""
    context_logits: list = field(default_factory=list)

    def __post_init__(self):
        self.prompt_length = len(self.token_ids)

    @property
    def in_context(self):
        return self.done < self.prompt_length


@dataclass(slots=True)
class AttentionMetadata:
    """Context requests come first. Only `seq_lens_cuda` is on the GPU."""

    seq_lens: torch.Tensor
    num_contexts: int
    request_ids: list
    prompt_lens: list
    kv_cache_params: Any
    kv_cache_manager: Any
    is_cuda_graph: bool
    padded_num_tokens: None = None

    num_seqs = property(lambda self: len(self.seq_lens))
    num_generations = property(lambda self: self.num_seqs - self.num_contexts)
    num_tokens = property(lambda self: int(self.seq_lens.sum()))
    context_lens = property(lambda self: self.seq_lens[: self.num_contexts])
    num_ctx_tokens = property(lambda self: int(self.context_lens.sum()))
    seq_lens_cuda = property(lambda self: to_gpu(self.seq_lens))


def load_config(args):
    import transformers

    return transformers.AutoConfig.from_pretrained(args.model, **args.model_kwargs or {})


def _load(setup):
    args, switches, config = setup.args, setup.switches, load_config(setup.args)
    mapping = SimpleNamespace(tp_size=args.tensor_parallel_size, rank=0, tp_rank=0)
    fault, float32 = switches.get("STAND_IN_FAULT"), bool(switches.get("STAND_IN_TAKES_FLOAT32"))
    with Gpu():
        model = AutoModelForCausalLM.from_config(ModelConfig(config, mapping, setup.release, fault, float32))
    if (processor := PROCESSORS.get(type(model))) and not processor.__module__.startswith(__package__):
        processor(str(args.model), config, None, trust_remote_code=True)  # The engine has its own, with no tokenizer.
    for module in model.requires_grad_(False).modules():  # A tensor that is a mere attribute stays where it is.
        module._parameters.update(to_gpu(dict(module._parameters)))
        module._buffers.update(to_gpu(dict(module._buffers)))
    files = sorted(Path(getattr(model, "llm_checkpoint_dir", args.model)).glob("*.safetensors"))
    if not files:
        raise RuntimeError(f"No weight files found in {args.model}.")
    mapper = {"weight_mapper": object()} if "weight_mapper" in inspect.getfullargspec(model.load_weights).args else {}
    with Gpu():
        model.load_weights({name: weight for file in files for name, weight in load_file(file).items()}, **mapper)
    return model


class Engine:
    """Takes a `Request`, an id to cancel, or None to stop. Calls `reply(id, facts)` with each token."""

    def __init__(self, setup, reply):
        self._args, self._release, self._reply = setup.args, setup.release, reply
        self._model, self._sampler = _load(setup), Sampler(setup)
        self._config = self._model.model_config.pretrained_config
        self._vocab_size = self._model.config.vocab_size
        self._mrope = "mrope_section" in (getattr(self._config, "rope_parameters", None) or {})
        self._max_seq_len = min(self._model.infer_max_seq_len(), self._args.max_seq_len or torch.inf)
        self._caches, self._reusable, self._inbox = {}, [], queue.SimpleQueue()
        self._warm_up()
        self.send = self._inbox.put
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _warm_up(self):
        """The dummies have no multimodal data, and those that measure memory may hold any id."""
        dummies = [Request(-1, [1, 1]), Request(-2, list(range(min(self._vocab_size, self._max_seq_len, 512) - 1)))]
        self._forward({dummy: dummy.prompt_length for dummy in dummies})
        for dummy in dummies:
            dummy.token_ids.append(1)
        self._forward(dict.fromkeys(dummies, 1))
        self._caches.clear()

    def _run(self):
        waiting, running, broken = [], [], None
        while True:
            while not (waiting or running) or not self._inbox.empty():
                if (message := self._inbox.get()) is None:
                    return
                if isinstance(message, Request):
                    waiting.append(message)
                for request in [request for request in waiting + running if request.id == message]:
                    note("cancel", generated=len(request.token_ids) - request.prompt_length)
                    (waiting if request in waiting else running).remove(request)
                    self._reply(request.id, {"finish_reason": "cancelled"})
            while waiting and len(running) < self._args.max_batch_size:
                request = waiting.pop(0)
                try:
                    assert not broken, broken
                    running.append(self._admit(request))
                    note("admit", running=len(running), token_ids=request.token_ids)
                except Exception as error:
                    self._reply(request.id, {"error": str(error)})
            try:
                running = self._step(running) if running else []
            except Exception as error:  # The real loop fails every active request, and seldom outlives that.
                traceback.print_exc()
                broken = f"{type(error).__name__}: {error}"
                while running:
                    self._reply(running.pop().id, {"error": broken})

    def _admit(self, request):
        params, token_ids, model = request.params, request.token_ids, self._model
        if not token_ids or not all(isinstance(token, int) for token in token_ids):
            raise TypeError("input_token_ids must be a list of ints, and not an empty one")
        room = self._max_seq_len - len(token_ids)
        request.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if request.max_tokens < 1:
            raise ValueError(f"No token fits: max_seq_len ({self._max_seq_len}), prompt ({len(token_ids)})")
        if params.repetition_penalty is not None and params.repetition_penalty <= 0:
            raise ValueError("Assertion failed: repetitionPenalty.value() > 0.0f")
        if params.embedding_bias is not None and params.embedding_bias.shape != (self._vocab_size,):
            raise ValueError(f"embedding_bias must have the shape [{self._vocab_size}]")
        if isinstance(model, DecoderModelForCausalLM) and not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            raise ValueError("Token ID out of range")
        if request.rows:
            rows = torch.stack(list(request.rows.values()))
            if not getattr(model, "supports_prompt_embeds", False):
                raise ValueError(f"{type(model).__name__} does not support prompt_embeds")
            if rows.shape[1] != self._config.hidden_size or not rows.to(self._config.dtype).isfinite().all():
                raise ValueError("prompt_embeds do not fit the model's hidden size or the range of its dtype")
        request.multimodal.to_tensor("multimodal_data")
        request.state = self._sampler.start(params, token_ids)
        # Hashes of images and rows are imitated by sharing nothing. Other data is not in the cache's key.
        hashed = request.rows or request.multimodal.multimodal_input
        request.shares = self._args.kv_cache_config.enable_block_reuse and not hashed
        for salt, held, cache in self._reusable if request.shares else ():
            same = [*(ours == theirs for ours, theirs in zip(token_ids[:-1], held, strict=False)), False].index(False)
            same *= salt == request.salt
            if not self._args.kv_cache_config.enable_partial_reuse:
                same -= same % self._args.kv_cache_config.tokens_per_block
            if same > request.done:
                request.done, self._caches[request.id] = same, copy.deepcopy(cache)
                if same < len(held):
                    self._caches[request.id].crop(same - len(held))
        return request

    def _step(self, running):
        generating = {request: 1 for request in running if not request.in_context}
        counts, budget = {}, self._args.max_num_tokens - len(generating)
        for request in running:
            wanted = request.prompt_length - request.done
            alike = all(bool(other.rows) == bool(request.rows) for other in counts)  # Rows leave no ids for images.
            if alike and wanted > 0 and budget > 0 and (wanted <= budget or self._args.enable_chunked_prefill):
                counts[request] = min(wanted, budget)
                budget -= counts[request]
        finished = []
        for request, logits in self._forward(counts | generating).items():
            if request in counts:
                request.context_logits.append(logits)
            if not request.in_context and self._advance(request, logits[-1].clone()):
                finished.append(request)
                cache = self._caches.pop(request.id, None)
                self._reusable += [(request.salt, request.token_ids[: request.done], cache)] if request.shares else []
        return [request for request in running if request not in finished]

    def _advance(self, request, logits):
        """Whether the request has ended. The end token and stop words are sent like any other."""
        params, token_ids, facts = request.params, request.token_ids, {}
        if len(token_ids) == request.prompt_length:
            context = torch.cat(request.context_logits)  # Without the positions that were reused.
            facts["context_logits"] = context if params.return_context_logits else None
            if count := params.prompt_logprobs:
                pairs = zip(context, token_ids[len(token_ids) - len(context) + 1 :], strict=False)
                facts["prompt_logprobs"] = [logprobs_of(scores, token, count) for scores, token in pairs]
        processors = params.logits_processor or []
        for processor in processors if isinstance(processors, list) else [processors]:
            with Gpu():
                processor(request.id, to_gpu(logits[None, None]), [list(token_ids)], None, request.id)
        token, facts["logprobs"] = self._sampler.sample(logits, params, request.state)
        token_ids.append(token)
        reply = token_ids[request.prompt_length :]
        if token == params.end_id and not params.ignore_eos:
            facts["finish_reason"] = "stop"
        elif len(reply) == request.max_tokens:
            facts["finish_reason"] = "length"
        elif stops := [(reason, word) for reason, word in request.stop_words if reply[-len(word) :] == word]:
            facts |= {"finish_reason": "stop", "stop": stops[0]}
        self._reply(request.id, facts | {"token": token, "logits": logits if params.return_generation_logits else None})
        return "finish_reason" in facts

    @torch.inference_mode()
    def _forward(self, counts):
        """Runs so many positions of each request. Gives its logits: for all of them, or for the last."""
        model, contexts = self._model, [request for request in counts if request.in_context]
        spans = {request: range(request.done, request.done + count) for request, count in counts.items()}
        flat = [(request, position) for request, span in spans.items() for position in span]
        input_ids = torch.tensor([request.token_ids[position] for request, position in flat], dtype=torch.int32)
        graph = not contexts and self._args.cuda_graph_config is not None
        metadata = AttentionMetadata(
            torch.tensor(list(counts.values()), dtype=torch.int32),
            len(contexts),
            [request.id for request in counts],
            [counts[request] if request.in_context else request.prompt_length for request in counts],
            SimpleNamespace(use_cache=True, num_cached_tokens_per_seq=[request.done for request in counts]),
            self._caches,
            graph,
        )
        positions = torch.cat([self._positions(request, span) for request, span in spans.items()], -1).int()
        tensors = {"input_ids": input_ids, "position_ids": positions, "inputs_embeds": None}
        multimodal = [params for request in contexts if (params := self._multimodal(request, spans[request]))]
        if multimodal:
            mask = is_multimodal(input_ids, self._vocab_size, to_host(getattr(model, "mm_token_ids", None)))
            mask[metadata.num_ctx_tokens :] = False
            tensors |= {"mm_token_indices": torch.where(mask)[0], "text_token_indices": torch.where(~mask)[0]}
        if any(request.rows for request in contexts):  # How the real engine hands these over was not seen.
            embeds = to_host(getattr(model, "llm", model).model.embed_tokens(to_gpu(input_ids)))
            for index, (request, position) in enumerate(flat):
                embeds[index] = request.rows.get(position, embeds[index])
            tensors |= {"input_ids": None, "inputs_embeds": embeds}
        every = any(request.params.return_context_logits or request.params.prompt_logprobs for request in contexts)
        with Gpu(capturing=graph):
            logits = model.forward(
                attn_metadata=metadata, multimodal_params=multimodal, return_context_logits=every, **to_gpu(tensors)
            )
        logits = logits["logits"] if isinstance(logits, dict) else logits
        assert isinstance(logits, OnGpu), "The logits must be on the GPU"
        for request, span in spans.items():
            request.done = span.stop
        return dict(zip(counts, to_host(logits).split(list(counts.values()) if every else 1), strict=True))

    def _positions(self, request, span):
        positions = torch.tensor([list(span)])
        if not self._mrope:
            return positions
        given = to_host(request.multimodal.multimodal_data.get("mrope_config"))
        if given and request.in_context:
            return given["mrope_position_ids"][..., span.start : span.stop]
        return (positions + (given["mrope_position_deltas"] if given else 0)).expand(3, 1, -1)

    def _multimodal(self, request, span):
        """All of the request's data, whichever chunk this is. None for a request that has none."""
        held, runtime = request.multimodal, None
        if not held.has_content():
            return None
        if (mask := getattr(held.multimodal_input, "_mask", None)) is None and CUMSUM in held.multimodal_data:
            mask = to_host(held.multimodal_data[CUMSUM]).diff(prepend=torch.zeros(1)) > 0
        if mask is not None:
            where = torch.where(mask)[0]
            in_chunk = (where >= span.start) & (where < span.stop)
            runtime = SimpleNamespace(past_seen_token_num=span.start, chunk_end_pos=span.stop, _in_chunk=in_chunk)
        elif self._release >= (1, 3) and len(span) < request.prompt_length:
            assert held.multimodal_data.keys() <= {"mrope_config"}, f"Reuse and chunked prefill need {CUMSUM}"
        paths = getattr(self._model, "multimodal_data_device_paths", None)
        held.multimodal_data = _moved(held.multimodal_data, paths)
        return MultimodalParams(None, held.multimodal_data, runtime)


def _moved(data, paths, path=""):
    """Tensors in lists and dicts go to the GPU: all, unless the model names dotted paths."""
    if isinstance(data, dict):
        return {key: _moved(value, paths, f"{path}{key}.") for key, value in data.items()}
    if isinstance(data, list):
        return [_moved(value, paths, path) for value in data]
    wanted = paths is None or any(path.startswith(f"{named}.") for named in paths)
    return to_gpu(data) if wanted and isinstance(data, torch.Tensor) else data
