"""llama.cpp's server as a side in a speed comparison."""

import base64
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import httpx2
import numpy as np

from eval.engines.servers import started
from eval.speed.contestants import Timing
from llava_trt.client.chat import chat_request
from llava_trt.cores import usable_cores
from llava_trt.prompt.conversation import Conversation

SLOTS, SLOT_TOKENS = 8, 1024


def llama_server(
    build: Path, model: Path, mmproj: Path, flags: Sequence[object] = (), threads: int | None = None
) -> AbstractContextManager[str]:
    """The URL of a server on loopback."""
    room = ("-t", threads or usable_cores(), "-np", SLOTS, "-c", SLOTS * SLOT_TOKENS)
    return started([build / "llama-server", "-m", model, "--mmproj", mmproj, *room, *flags, "--offline", "--no-ui"])


class LlamaServer:
    """Replies are not streamed, which would cost the server time, so only the last token's time is known."""

    def __init__(self, url: str, vocab_size: int = 0) -> None:
        """Only `first_logits` needs `vocab_size`."""
        self.url, self._vocab_size = url, vocab_size
        self._client = httpx2.Client(base_url=url, timeout=600, trust_env=False)

    def answer(self, questions: Sequence[str], image: bytes | None, new_tokens: int) -> list[Timing]:
        start = time.perf_counter()
        url = image and f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"

        def ask(question: str) -> Timing:
            content = [{"type": "image_url", "image_url": {"url": url}}] * bool(url) + [
                {"type": "text", "text": question}
            ]
            settings = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
            body = {"messages": [{"role": "user", "content": content}], **settings}
            usage = self._client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
            if usage["completion_tokens"] != new_tokens:
                raise SystemExit(f"llama-server gave {usage['completion_tokens']} tokens, not {new_tokens}.")
            return Timing(usage["prompt_tokens"], [time.perf_counter() - start])

        with ThreadPoolExecutor(len(questions)) as clients:
            return list(clients.map(ask, questions))

    def continue_ids(self, token_ids: Sequence[int], new_tokens: int, cached: bool) -> list[int]:
        settings = {"n_predict": new_tokens, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        reply = self._client.post("/completion", json={"prompt": token_ids, "cache_prompt": cached, **settings})
        return reply.raise_for_status().json()["tokens"]

    def first_logits(self, conversation: Conversation) -> np.ndarray:
        settings = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": self._vocab_size}
        reply = self._client.post("/v1/chat/completions", json=chat_request(conversation) | settings)
        [first] = reply.raise_for_status().json()["choices"][0]["logprobs"]["content"]
        listed = {token["id"]: token["logprob"] for token in first["top_logprobs"]}
        # It takes the log of a float32 probability, which can be 0.
        return np.maximum([listed[token] for token in range(self._vocab_size)], np.log(np.finfo(np.float32).tiny))
