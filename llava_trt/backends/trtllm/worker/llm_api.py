"""TensorRT-LLM after 1.2: a transformers checkpoint under the LLM API, with rows in place of some tokens."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import KvCacheConfig

from .jobs import Job, Jobs, Model, cache_tokens
from .probe import features

PENALTIES = ["repetition_penalty", "presence_penalty", "frequency_penalty"]
# With no tokenizer, an end id must be given. Stop tokens end a reply instead, since there can be several.
NO_END = {"end_id": -1, "detokenize": False}


def open_llm(folder: str, max_seq_len: int, max_batch_size: int, gpus: int, **more: Any) -> Any:
    return LLM(
        model=folder,
        tensor_parallel_size=gpus,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_seq_len + max_batch_size,
        # A reused block has no context logits, and may have been computed from other rows under the same ids.
        kv_cache_config=KvCacheConfig(enable_block_reuse=False, max_tokens=cache_tokens(max_seq_len, max_batch_size)),
        **more,
    )


def route_for_rows() -> Callable[[list[int], torch.Tensor, torch.Tensor | None], Any]:
    """Makes a prompt of ids, a mask and rows. This registers our model classes, if the release needs them."""
    if "prompt_embeds" in features():
        return _with_prompt_embeds
    from .spliced import with_rows

    return with_rows


def _with_prompt_embeds(token_ids: list[int], mask: torch.Tensor, rows: torch.Tensor | None) -> Any:
    given = {} if rows is None else {"prompt_embeds": rows, "prompt_embeds_mask": mask}
    return {"prompt_token_ids": token_ids, **given}


class LlmApi:
    # A logits processor would run in another process, and would overwrite the raw logits.
    steers = False

    def __init__(self, model: Model, jobs: Jobs) -> None:
        self._jobs = jobs
        self._with_rows = route_for_rows()
        sizes = model.max_seq_len, model.max_batch_size, model.gpus
        self._llm = open_llm(model.folder, *sizes, skip_tokenizer_init=True, dtype=model.dtype)
        self._check_rows_arrive(json.loads(Path(model.folder, "config.json").read_bytes())["hidden_size"])
        self.settings = PENALTIES if self._applies_penalties() else []

    def submit(self, job: Job) -> Any:
        prompt = self._prompt(
            job.token_ids, job.row_positions, None if job.rows is None else torch.from_numpy(job.rows)
        )
        parameters = SamplingParams(
            max_tokens=job.max_tokens,
            stop_token_ids=job.stop_ids or None,
            include_stop_str_in_output=True,
            embedding_bias=None if job.bias is None else torch.from_numpy(job.bias),
            prompt_ignore_length=len(job.token_ids),
            return_context_logits=bool(job.logit_positions),
            return_generation_logits=job.raw_logits,
            **NO_END,
            **job.sampling,
        )
        # A stream keeps only its latest logits, so a request that wants them is answered in one piece.
        result = self._llm.generate_async(prompt, parameters, streaming=not (job.raw_logits or job.logit_positions))
        threading.Thread(target=self._follow, args=(job, result), daemon=True).start()
        return result

    def cancel(self, job: Job) -> None:
        job.handle.abort()

    def close(self) -> None:
        self._llm.shutdown()

    def _prompt(self, token_ids: list[int], positions: list[int], rows: torch.Tensor | None) -> Any:
        mask = torch.zeros(len(token_ids), dtype=torch.bool)
        mask[positions] = True
        return self._with_rows(token_ids, mask, rows)

    def _check_rows_arrive(self, hidden_size: int) -> None:
        """If they were dropped, the model would answer all the same, from the placeholders' ids."""

        def logits(token_id: int, sign: int) -> torch.Tensor:
            rows = sign * torch.linspace(-0.02, 0.03, hidden_size).repeat(2, 1)
            parameters = SamplingParams(max_tokens=1, top_k=1, return_generation_logits=True, **NO_END)
            result = self._llm.generate_async(self._prompt([token_id] * 2, [0, 1], rows), parameters).result()
            return torch.as_tensor(result.outputs[0].generation_logits).float()

        first, other_ids, other_rows = logits(0, 1), logits(1, 1), logits(0, -1)
        if not torch.isfinite(torch.stack([first, other_ids, other_rows])).all():
            raise RuntimeError("The language model gives logits that are not finite. Build it with --dtype bfloat16.")
        if (other_rows - first).norm() <= 10 * (other_ids - first).norm():
            raise RuntimeError("This TensorRT-LLM ignores the embeddings that it is given. Use release 1.3.0 or 1.2.1.")

    def _applies_penalties(self) -> bool:
        """Some releases accept penalties and ignore them. Then a huge reward and a huge penalty choose alike."""

        def next_token(penalty: float) -> list[int]:
            parameters = SamplingParams(max_tokens=1, top_k=1, frequency_penalty=penalty, **NO_END)
            return list(self._llm.generate_async(self._prompt([0], [], None), parameters).result().outputs[0].token_ids)

        return next_token(-1e4) != next_token(1e4)

    def _follow(self, job: Job, result: Any) -> None:
        sent = 0
        try:
            for _ in result:
                output = result.outputs[0]
                new, sent = output.token_ids[sent:], len(output.token_ids)
                if job.id in self._jobs.running:
                    self._jobs.report(job, new, result.finished, output.generation_logits, result.context_logits)
        except Exception as error:
            self._jobs.fail(job, f"{type(error).__name__}: {error}")
