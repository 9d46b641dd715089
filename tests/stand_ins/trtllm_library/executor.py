"""tensorrt_llm.bindings.executor. As in the bindings, an unknown keyword is a TypeError."""

import enum
import itertools
import json
import os
import queue
import sys
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.stand_ins.trtllm_library import note, spawn_rank
from tests.stand_ins.trtllm_library.batching import Batcher, SamplerSettings, Sequence, draw, load_decoder, penalised

ModelType = enum.Enum("ModelType", "DECODER_ONLY ENCODER_ONLY ENCODER_DECODER")
CommunicationType = enum.Enum("CommunicationType", "MPI")
CommunicationMode = enum.Enum("CommunicationMode", "LEADER ORCHESTRATOR")


@dataclass
class SamplingConfig(SamplerSettings):
    beam_width: int = 1

    def __post_init__(self):
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise TypeError("__init__(): incompatible function arguments.")


@dataclass
class OutputConfig:
    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False


@dataclass
class PromptTuningConfig:
    embedding_table: torch.Tensor
    input_token_extra_ids: list | None = None

    def __post_init__(self):
        if self.embedding_table.dim() != 2:
            raise RuntimeError("Expected prompt embedding table to have shape [vocabSize, hiddenSize]")


@dataclass
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    max_attention_window: list | None = None


@dataclass
class LogitsPostProcessorConfig:
    processor_map: dict | None = None


@dataclass
class OrchestratorConfig:
    is_orchestrator: bool = True
    worker_executable_path: str = ""


@dataclass
class ParallelConfig:
    communication_type: CommunicationType = CommunicationType.MPI
    communication_mode: CommunicationMode = CommunicationMode.LEADER
    device_ids: list | None = None
    participant_ids: list | None = None
    orchestrator_config: OrchestratorConfig | None = None


@dataclass
class ExtendedRuntimePerfKnobConfig:
    multi_block_mode: bool = True
    enable_context_fmha_fp32_acc: bool = False


@dataclass(slots=True, kw_only=True)
class ExecutorConfig:
    max_beam_width: int = 1
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    max_batch_size: int | None = None
    parallel_config: ParallelConfig | None = None
    logits_post_processor_config: LogitsPostProcessorConfig | None = None
    extended_runtime_perf_knob_config: ExtendedRuntimePerfKnobConfig = field(
        default_factory=ExtendedRuntimePerfKnobConfig
    )
    gather_generation_logits: bool = False
    fail_fast_on_attention_window_too_large: bool = False


@dataclass
class Request:
    input_token_ids: list
    max_tokens: int
    _: KW_ONLY
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | None = None
    stop_words: list | None = None
    embedding_bias: torch.Tensor | None = None
    prompt_tuning_config: PromptTuningConfig | None = None
    logits_post_processor_name: str | None = None
    client_id: int | None = None


@dataclass
class Result:
    is_final: bool
    output_token_ids: list
    context_logits: torch.Tensor | None
    generation_logits: torch.Tensor | None


@dataclass
class Response:
    request_id: int
    client_id: int | None
    _result: Result | None = None
    error_msg: str = ""

    def has_error(self):
        return self._result is None

    @property
    def result(self):
        if self.has_error():
            raise RuntimeError("Cannot get the result for a response with an error")
        return self._result


def _sample(scores, sequence):
    settings = sequence.settings
    if settings.temperature not in (None, 1.0):
        scores = scores / (settings.temperature + 1e-6)
    greedy = not settings.top_k and not settings.top_p
    return draw(penalised(scores, sequence), sequence, 1 if greedy else min(settings.top_k or 0, 1024))


class Executor:
    def __init__(self, model_path, model_type, executor_config):
        engine = json.loads(Path(model_path, "config.json").read_text())
        self._model, self._build, self._config = engine["pretrained_config"], engine["build_config"], executor_config
        self._dtype = getattr(torch, self._model["dtype"])
        ranks = self._model["mapping"]["world_size"]
        if ranks > 1:
            self._start_ranks(ranks)
        print(f"[TensorRT-LLM][INFO] Loading engine from {model_path}")  # The real one logs on standard output too.
        weights = load_file(Path(model_path, "rank0.engine"))
        # An engine knows nothing of a sliding window. The runtime must be told.
        windows = executor_config.kv_cache_config.max_attention_window
        source = self._model["stand_in_source"]
        if "sliding_window" in source:
            source["sliding_window"] = windows and min(windows)
        self._batch_size = executor_config.max_batch_size or self._build["max_batch_size"]
        self._batcher = Batcher(
            lambda: load_decoder(source, weights, self._dtype, self._model["quantization"]["quant_algo"]),
            self._batch_size,
            _sample,
            padding=-self._model["vocab_size"] % ranks,
        )
        self._responses = queue.SimpleQueue()
        self._sequences = {}
        self._ids = itertools.count(1001)
        note(
            "open",
            model_type=model_type.name,
            block_reuse=executor_config.kv_cache_config.enable_block_reuse,
            sums_in_float32=executor_config.extended_runtime_perf_knob_config.enable_context_fmha_fp32_acc,
        )
        print("[TensorRT-LLM][INFO] Executor instance created by worker", file=sys.stderr)

    def enqueue_request(self, request):
        request_id = next(self._ids)

        def on_error(message):
            self._responses.put(Response(request_id, request.client_id, error_msg=message))

        def on_token(tokens, logits, final):
            wanted = request.output_config
            context = sequence.context_logits if wanted.return_context_logits else None
            generation = logits[None, None] if wanted.return_generation_logits and tokens else None
            self._responses.put(Response(request_id, request.client_id, Result(final, [tokens], context, generation)))

        if problem := self._problem(request):
            on_error(problem)
            return request_id
        vocab_size, tuning = self._model["vocab_size"], request.prompt_tuning_config
        virtual = {at: token - vocab_size for at, token in enumerate(request.input_token_ids) if token >= vocab_size}
        sequence = self._sequences[request_id] = Sequence(
            token_ids=list(request.input_token_ids),
            rows={at: tuning.embedding_table[row] for at, row in virtual.items()},
            max_tokens=min(request.max_tokens, self._build["max_seq_len"] - len(request.input_token_ids)),
            settings=request.sampling_config,
            bias=request.embedding_bias,
            end_id=request.end_id,
            stop_ids=[token for (token,) in request.stop_words or ()],
            on_token=on_token,
            on_error=on_error,
        )
        if name := request.logits_post_processor_name:
            callback = self._config.logits_post_processor_config.processor_map[name]
            sequence.process = lambda logits: callback(request_id, logits, [sequence.token_ids], 0, request.client_id)
        note("request", top_k=request.sampling_config.top_k, temperature=request.sampling_config.temperature, by=name)
        self._batcher.add(sequence)
        return request_id

    def await_responses(self, timeout=None):
        assert isinstance(timeout, timedelta)
        try:
            return [self._responses.get(timeout=timeout.total_seconds())]
        except queue.Empty:
            return []

    def cancel_request(self, id):
        if sequence := self._sequences.get(id):
            sequence.cancelled = True

    def shutdown(self):
        self._batcher.stop()

    def _start_ranks(self, ranks):
        parallel = self._config.parallel_config
        if not parallel or parallel.communication_mode != CommunicationMode.ORCHESTRATOR:
            raise RuntimeError("With communicationMode kLEADER, MPI worldSize is expected to be equal to tp*pp")
        if self._config.logits_post_processor_config:
            raise RuntimeError("A logits post-processor is not supported in orchestrator mode")
        assert Path(parallel.orchestrator_config.worker_executable_path).is_file()
        if "tensorrt_libs" not in os.environ.get("LD_LIBRARY_PATH", ""):
            raise RuntimeError("executorWorker: error while loading shared libraries: libnvinfer.so.10")
        assert len(parallel.device_ids) == ranks
        self._ranks = [spawn_rank() for _ in range(ranks)]

    def _problem(self, request):
        build, tuning, wanted = self._build, request.prompt_tuning_config, request.output_config
        packed = build["plugin_config"]["context_fmha"] and build["plugin_config"]["remove_input_padding"]
        longest = min(build["max_seq_len"] - 1, build["max_num_tokens"]) if packed else build["max_input_len"]
        bias = request.embedding_bias
        problems = {
            "The stand-in implements streaming requests only": not request.streaming,
            "Prompt length exceeds maximum input length": len(request.input_token_ids) > longest,
            "Return context logit need to build engine with gather_context_logits": (
                wanted.return_context_logits and not build["gather_context_logits"]
            ),
            "To return generation logits, gather_generation_logits must be enabled": (
                wanted.return_generation_logits and not self._config.gather_generation_logits
            ),
            "The embedding bias shape is not as expected": (
                bias is not None and (bias.shape, bias.dtype) != ((self._model["vocab_size"],), torch.float32)
            ),
        }
        if tuning:
            problems |= {
                "Input token extra ids must be provided when enabling kv cache reuse with prompt table": (
                    self._config.kv_cache_config.enable_block_reuse and not tuning.input_token_extra_ids
                ),
                "Prompt vocab size is larger than max prompt vocab size": (
                    len(tuning.embedding_table) > build["max_prompt_embedding_table_size"] // self._batch_size
                ),
                "Request embedding table data type doesn't match model weight data type": (
                    tuning.embedding_table.dtype != self._dtype
                ),
            }
        return next((problem for problem, found in problems.items() if found), None)
