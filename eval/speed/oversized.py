"""How soon is an oversized request refused, what memory does it take, and how long does it hold up another client?

Run `python -m eval.speed.oversized`, on Linux. It starts `llava-trt serve` on loopback with a tiny model, caps its
memory at 2 GiB above what it has once loaded, and sends each request three times while another client reads stream
after stream. It fails unless every request is refused within half a second and every stream is whole.
"""

import json
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from llava_trt.options import MIB
from tests.server.support import CHAT, Server, image, question, serve_command, user
from tests.support import tiny

CAP = 2048 * MIB
TARGET_SECONDS = 0.5
TRIES = 3
LONG = 30 * MIB

# Each is as large as the limits before its own allow. One with a `prompt` goes to /v1/completions.
REQUESTS: dict[str, Callable[[], dict[str, Any]]] = {
    "249,000 empty prompts": lambda: {"prompt": [[]] * 249_000},
    "499,000 empty strings": lambda: {"prompt": [""] * 499_000},
    "499,000 token ids": lambda: {"prompt": [1] * 499_000},
    "499,000 negative token ids": lambda: {"prompt": [[-1] * 499_000]},
    "499,000 nulls for token ids": lambda: {"prompt": [[None] * 499_000]},
    "7,000 token ids of 4,000 digits": lambda: {"prompt": [10**3999] * 7000},
    "160,000 messages": lambda: {"messages": [{"role": "user", "content": "a"}] * 160_000},
    "160,000 parts": lambda: question(*"a" * 160_000),
    "2,048 messages of 2 parts": lambda: {"messages": [user("a", "b")] * 2048},
    "499,000 unknown fields": lambda: question(**dict.fromkeys(map(str, range(499_000)), 0)),
    "2,000 unknown fields": lambda: question(**dict.fromkeys(map(str, range(2000)), 0)),
    "2,000 wrong biases": lambda: question(logit_bias={f"x{number}": "x" for number in range(2000)}),
    "190 levels of nesting": lambda: question(metadata=json.loads("[" * 190 + "]" * 190)),
    "10,000,000 values": lambda: {"prompt": [0] * 10**7},
    "a body of 64 MiB": lambda: question("a" * 64 * MIB),
    "30 MiB of text": lambda: question("<" * LONG),
    "30 MiB of choices": lambda: question(guided_choice=["a" * (LONG // 1000)] * 1000),
    "30 MiB of schema": lambda: question(
        response_format={"type": "json_schema", "json_schema": {"schema": {"const": "a" * LONG}}}
    ),
    "30 MiB of escapes in an image": lambda: question(image("data:;base64," + "%" * LONG)),
    "30 MiB of spaced embeddings": lambda: {"prompt": "", "prompt_embeds": "ab " * (LONG // 3)},
    "4,000 images": lambda: question(*[image()] * 4000),
    "an image of 400 megapixels": lambda: question(image(b"P6 20000 20000 255 " + bytes(20 * MIB))),
    "64 replies with 20 alternatives": lambda: question(n=64, logprobs=True, top_logprobs=20, max_tokens=4096),
}


def read_streams(url: str, arrivals: list[float], done: threading.Event) -> None:
    with Server(url) as client:
        while not done.is_set():
            with client.stream("POST", CHAT, json=question(stream=True, max_tokens=400, ignore_eos=True)) as reply:
                events = []
                for line in filter(None, reply.iter_lines()):
                    arrivals.append(time.perf_counter())
                    events.append(line)
            if events[-1] != "data: [DONE]" or '"finish_reason":"length"' not in events[-2]:
                raise RuntimeError(f"A stream was cut: {events[-2:]}")


def peak_memory(process: psutil.Process) -> int:
    """Since the last call."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return int(peak) * 1024


def measure(server: Server, process: psutil.Process, arrivals: list[float], name: str) -> bool:
    body = REQUESTS[name]()
    route, content = "/v1/completions" if "prompt" in body else CHAT, json.dumps(body, separators=(",", ":")).encode()
    del body
    time.sleep(0.2)  # Making the body held up this process's own reader.
    peak_memory(process)
    before, first, statuses, seconds = process.memory_info().rss, len(arrivals) - 1, set(), 0.0
    for _ in range(TRIES):
        started = time.perf_counter()
        statuses.add(server.post(route, content=content, headers={"Content-Type": "application/json"}).status_code)
        seconds = max(seconds, time.perf_counter() - started)
    time.sleep(0.1)
    pause = max(later - earlier for earlier, later in pairwise([*arrivals[first:], time.perf_counter()]))
    growth = max(peak_memory(process) - before, 0) / MIB
    print(f"| {name} | {len(content) / MIB:.1f} | {min(statuses)} | {seconds:.2f} | {growth:.0f} | {pause:.2f} |")
    return statuses <= {400, 413} and seconds <= TARGET_SECONDS


def main() -> int:
    arrivals: list[float] = []
    done = threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as threads:
        model, cache = tiny.llava(Path(folder, "model")), {"LLAVA_TRT_CACHE": str(Path(folder, "cache"))}
        flags = ("--backend", "onnx", "--allow-prompt-embeds")
        with serve_command(model, Path(folder, "log"), *flags, env=cache) as (started, server):
            process = psutil.Process(started.pid)
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + CAP,) * 2)
            streams = threads.submit(read_streams, server.url, arrivals, done)
            try:
                time.sleep(1)
                print("| request | MiB | status | slowest refusal, s | memory, MiB | the stream's longest pause, s |")
                print("|---|---:|---:|---:|---:|---:|")
                missed = [name for name in REQUESTS if not measure(server, process, arrivals, name)]
            finally:
                done.set()
            streams.result()
    print(f"\nNot refused within {TARGET_SECONDS} s: {', '.join(missed) or 'none'}.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
