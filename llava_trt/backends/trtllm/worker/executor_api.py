"""TensorRT-LLM up to 1.2: an engine under the executor bindings, with a prompt table per request.

`ModelRunnerCpp` wraps the same bindings, but it hides request ids, so it can neither cancel nor interleave.
"""

from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm.bindings import executor as trtllm

from .jobs import Job, Jobs, Model, cache_tokens, vital_thread

STEER = "steer"
POLL = timedelta(milliseconds=100)


class ExecutorApi:
    def __init__(self, model: Model, jobs: Jobs) -> None:
        # Presence and frequency penalties are left out: this sampler applies them after the temperature.
        self.settings = ["repetition_penalty"]
        # With several GPUs the ranks are other processes, where no Python callback runs.
        self.steers = model.gpus == 1
        self._model = model
        self._jobs = jobs
        self._closing = False
        self._executor = trtllm.Executor(Path(model.folder), trtllm.ModelType.DECODER_ONLY, self._config())
        self._collector = vital_thread(self._collect)

    def submit(self, job: Job) -> int:
        token_ids = list(job.token_ids)
        for row, position in enumerate(job.row_positions):
            token_ids[position] = self._model.vocab_size + row
        table = None if job.rows is None else torch.from_numpy(job.rows).to(getattr(torch, self._model.dtype))
        request = trtllm.Request(
            token_ids,
            job.max_tokens,
            streaming=True,
            sampling_config=trtllm.SamplingConfig(beam_width=1, **job.sampling),
            output_config=trtllm.OutputConfig(
                return_context_logits=bool(job.logit_positions),
                return_generation_logits=job.raw_logits,
                exclude_input_from_output=True,
            ),
            # An end id is dropped from the output with its logits, and there can be only one. Stop words are kept.
            end_id=-1,
            stop_words=[[token] for token in job.stop_ids] or None,
            embedding_bias=None if job.bias is None else torch.from_numpy(job.bias),
            prompt_tuning_config=None if table is None else trtllm.PromptTuningConfig(table),
            logits_post_processor_name=STEER if job.steered else None,
            client_id=job.id,
        )
        return int(self._executor.enqueue_request(request))

    def cancel(self, job: Job) -> None:
        self._executor.cancel_request(job.handle)

    def close(self) -> None:
        self._closing = True
        self._collector.join()
        self._executor.shutdown()

    def _config(self) -> Any:
        model = self._model
        config = trtllm.ExecutorConfig(
            max_beam_width=1,
            max_batch_size=model.max_batch_size,
            # Every image has the same virtual ids, so a reused block could hold another image.
            kv_cache_config=trtllm.KvCacheConfig(
                enable_block_reuse=False,
                max_tokens=cache_tokens(model.max_seq_len, model.max_batch_size),
                max_attention_window=model.windows,
            ),
            gather_generation_logits=True,
            # By default a float16 prompt's attention is summed in float16, where transformers uses float32.
            extended_runtime_perf_knob_config=trtllm.ExtendedRuntimePerfKnobConfig(enable_context_fmha_fp32_acc=True),
        )
        # Otherwise a lack of memory quietly shortens the context.
        config.fail_fast_on_attention_window_too_large = True
        if self.steers:
            config.logits_post_processor_config = trtllm.LogitsPostProcessorConfig(processor_map={STEER: self._steer})
        else:
            rank_program = Path(tensorrt_llm.__file__).parent / "bin" / "executorWorker"
            config.parallel_config = trtllm.ParallelConfig(
                trtllm.CommunicationType.MPI,
                trtllm.CommunicationMode.ORCHESTRATOR,
                device_ids=list(range(model.gpus)),
                orchestrator_config=trtllm.OrchestratorConfig(True, str(rank_program)),
            )
        return config

    def _steer(self, _request_id: int, logits: torch.Tensor, _tokens: Any, stream: int, client_id: int) -> None:
        """Leave the sampler only the parent's choice. The executor has copied the raw logits by now."""
        job = self._jobs.running.get(client_id)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)) if logits.is_cuda else nullcontext():
            if job and (token := self._jobs.ask(job, logits)) is not None:
                logits.fill_(float("-inf"))
                logits[..., token] = 0

    def _collect(self) -> None:
        while not self._closing:
            for response in self._executor.await_responses(timeout=POLL):
                job = self._jobs.running.get(response.client_id)
                if job is None:
                    continue
                if response.has_error():
                    self._jobs.fail(job, response.error_msg)
                    continue
                result = response.result
                token_ids = result.output_token_ids[0]
                self._jobs.report(job, token_ids, result.is_final, result.generation_logits, result.context_logits)
