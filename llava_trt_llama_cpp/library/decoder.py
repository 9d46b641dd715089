"""The language model, with llama.cpp's default attention and KV cache."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import llama_cpp as llama
import numpy as np

from llava_trt_llama_cpp.library.graph import Tensor, Watcher
from llava_trt_llama_cpp.library.header import weights_name
from llava_trt_llama_cpp.messages import IMAGE, Array, Prompt, Refusal, Settings, Unusable

DEFAULT_MAX_SEQ_LEN = 4096
# A token id, or an embedding as bytes, so that two prompts compare entry by entry.
Entry = int | bytes


class Decoder:
    def __init__(self, settings: Settings) -> None:
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        self.model = model = llama.llama_model_load_from_file(os.fsencode(settings.model), loading)
        if not model:
            raise Unusable(f"llama.cpp cannot load {settings.model}. Give the language model's file, whole.")
        self._vocabulary = llama.llama_model_get_vocab(model)
        self._vocab_size = llama.llama_vocab_n_tokens(self._vocabulary)
        self.width, self.weights = llama.llama_model_n_embd_inp(model), weights_name(llama.llama_model_ftype(model))
        trained = llama.llama_model_n_ctx_train(model)
        self.max_seq_len = settings.max_seq_len or min(trained, DEFAULT_MAX_SEQ_LEN)
        if self.max_seq_len > trained:
            raise Unusable(f"This model holds {trained} tokens, not {self.max_seq_len}. Lower --max-seq-len.")
        self._watcher = Watcher()
        options = llama.llama_context_default_params()
        # A call then runs one graph, whose rows the watcher can place.
        self._piece = options.n_batch = options.n_ubatch = min(options.n_ubatch, self.max_seq_len)
        options.n_threads = options.n_threads_batch = settings.threads
        options.n_ctx, options.cb_eval = self.max_seq_len, self._watcher.callback
        options.op_offload = options.offload_kqv = False
        self._context = llama.llama_init_from_model(model, options)
        if not self._context:
            raise Unusable(f"llama.cpp cannot make room for {self.max_seq_len} tokens. Lower --max-seq-len.")
        self._batch, self._sampler = llama.llama_batch_ext_init(self._context), llama.llama_sampler_init_greedy()
        self._cached: list[Entry] = []

    @property
    def template(self) -> str | None:
        template = llama.llama_model_chat_template(self.model, None)
        return template.decode(errors="replace") if template else None

    @property
    def special_tokens(self) -> dict[str, str]:
        tokens = {"bos_token": llama.llama_vocab_bos, "eos_token": llama.llama_vocab_eos}
        found = {name: token for name, find in tokens.items() if (token := find(self._vocabulary)) >= 0}
        return {name: llama.llama_vocab_get_text(self._vocabulary, token).decode() for name, token in found.items()}

    def detokenize(self, token_ids: Sequence[int]) -> str:
        self._check_tokens(token_ids)
        given = (self._vocabulary, (llama.llama_token * len(token_ids))(*token_ids), len(token_ids))
        room = max(-llama.llama_detokenize(*given, None, 0, False, False), 0)
        text = ctypes.create_string_buffer(room)
        length = llama.llama_detokenize(*given, text, room, False, False)
        return text.raw[:length].decode(errors="replace")

    def embeddings(self, prompt: Prompt) -> Array:
        """[tokens, hidden], as the first layer gets them. The graph is stopped there."""
        found: list[Array] = []

        def read(node: Tensor) -> bool:
            found.append(node.sources[0].values[0, 0].copy())
            return False

        entries = self._entries(prompt)
        with self._watcher.watching(lambda node: node.name == b"norm-0", read):
            for start in range(0, len(entries), self._piece):
                piece = entries[start : start + self._piece]
                self._keep(0)
                self._process(piece, [len(piece) - 1])
        self._keep(0)
        if sum(map(len, found)) != len(entries):
            raise Unusable("llama.cpp does not show this model's embeddings. Diagnose it behind llama-server.")
        return np.concatenate(found)

    def prompt_logits(self, prompt: Prompt, positions: Sequence[int]) -> Array:
        self._keep(0)
        return np.array(
            [self._logits(at) for outputs in self._feed(self._entries(prompt), positions) for at in outputs]
        )

    def layers(self, prompt: Prompt, positions: Sequence[int]) -> Array:
        """[layers, positions, hidden]."""
        latest: dict[int, Array] = {}
        states = defaultdict(list)

        def read(node: Tensor) -> bool:
            latest[int(node.name.removeprefix(b"l_out-"))] = node.values[0, 0].copy()
            return True

        self._keep(0)
        with self._watcher.watching(lambda node: node.name.removeprefix(b"l_out-").isdigit(), read):
            for outputs in self._feed(self._entries(prompt), positions):
                for layer, rows in latest.items():  # The last layer computes only the rows whose logits are wanted.
                    states[layer].append(rows if len(rows) == len(outputs) else rows[outputs])
                latest.clear()
        return np.array([np.concatenate(states[layer]) for layer in sorted(states)])

    def reply(self, prompt: Prompt, max_new_tokens: int, forced_ids: Sequence[int], cached: bool) -> dict[str, Any]:
        entries = self._entries(prompt)
        self._check_tokens(forced_ids)
        budget = min(len(forced_ids) or max_new_tokens, self.max_seq_len - len(entries))
        if budget < 1:
            raise Refusal(f"a prompt of {len(entries)} tokens leaves no room in {self.max_seq_len}")
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(self._cached, entries[:-1], strict=False))
        self._keep(sum(1 for _ in shared) if cached else 0)
        new, token_ids, logits = entries[len(self._cached) :], list[int](), []
        for step in range(budget):
            *_, (at,) = self._feed(new, [len(new) - 1])
            logits.append(self._logits(at))
            token = forced_ids[step] if forced_ids else llama.llama_sampler_sample(self._sampler, self._context, at)
            token_ids.append(token)
            new = [token]
            if not forced_ids and llama.llama_vocab_is_eog(self._vocabulary, token):
                break
        text = self.detokenize(token_ids)
        return {"output_ids": token_ids, "logits": np.array(logits), "text": text, "prompt_tokens": len(entries)}

    def _entries(self, prompt: Prompt) -> list[Entry]:
        self._check_tokens([token for token in prompt.token_ids if token != IMAGE])
        if len(prompt.rows) and (width := prompt.rows.shape[-1]) != self.width:
            raise Unusable(
                f"The GGUF file's embeddings are {self.width} wide, and the reference's {width}. "
                "Give --reference the checkpoint that it was converted from."
            )
        if len(prompt.token_ids) > self.max_seq_len:
            raise Refusal(f"a prompt of {len(prompt.token_ids)} tokens does not fit in {self.max_seq_len}")
        rows = iter(np.asarray(prompt.rows, np.float32))
        return [next(rows).tobytes() if token == IMAGE else token for token in prompt.token_ids]

    def _check_tokens(self, token_ids: Sequence[int]) -> None:
        """llama.cpp aborts on these."""
        if outside := [token for token in token_ids if not 0 <= token < self._vocab_size]:
            raise Refusal(f"token {outside[0]} is outside the GGUF file's vocabulary of {self._vocab_size}")

    def _keep(self, length: int) -> None:
        """Cut the KV cache."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, length, -1)
        del self._cached[length:]

    def _feed(self, entries: Sequence[Entry], positions: Sequence[int]) -> Iterator[list[int]]:
        """After each piece, yields the places in it of those positions that it holds."""
        for start in range(0, len(entries), self._piece):
            outputs = [at - start for at in positions if start <= at < start + self._piece]
            self._process(entries[start : start + self._piece], outputs)
            yield outputs

    def _process(self, entries: Sequence[Entry], outputs: Sequence[int]) -> None:
        batch = self._batch
        llama.llama_batch_ext_clear(batch)
        for position, entry in enumerate(entries, len(self._cached)):
            if isinstance(entry, bytes):
                row = llama.llama_embd(
                    ctypes.cast(ctypes.c_char_p(entry), ctypes.POINTER(ctypes.c_float)), 1, self.width
                )
                at = llama.llama_batch_ext_add_embd(batch, 0, row)
            else:
                at = llama.llama_batch_ext_add_token(batch, 0, entry)
            if at < 0:
                raise Refusal(f"llama.cpp refused position {position} of the prompt, with code {at}")
            llama.llama_batch_ext_set_pos(batch, at, ctypes.byref(llama.llama_pos(position)))
        for at in outputs:
            llama.llama_batch_ext_set_output_logits(batch, at, True)
        if status := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            self._keep(0)
            raise Refusal(f"llama_process failed with code {status}")
        self._cached += entries

    def _logits(self, at: int) -> Array:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, at), (self._vocab_size,)).copy()
