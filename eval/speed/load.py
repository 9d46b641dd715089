"""Throughput and latency of an OpenAI-compatible server, with a new image in every request.

    python -m eval.speed.load http://127.0.0.1:8000
    python -m eval.speed.load HuggingFaceTB/SmolVLM-256M-Instruct --no-tiling

Given a model, it starts `llava-trt serve` and also sends the same requests through the Python API, for the ratio.
"""

import argparse
import base64
import io
import json
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from PIL import Image

import llava_trt
from llava_trt.cli.output import note, say_json, say_table
from llava_trt.errors import UserError, first_line

Messages = list[dict[str, Any]]
LATENCIES = {"first_token": "first token", "token_gap": "between tokens", "request": "request"}


@dataclass
class Timing:
    started: float
    pieces: list[float]
    """When each piece of text arrived."""
    ended: float
    prompt_tokens: int
    tokens: int


Ask = Callable[[Messages], Timing]


def new_question(random: np.random.Generator, with_image: bool) -> Messages:
    """Neither the image nor the start of the text can be in any cache."""
    content: list[dict[str, Any]] = [{"type": "text", "text": f"{random.integers(10**9)}. Describe a scene in detail."}]
    if with_image:
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8))
        file = io.BytesIO()
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": content}]


@contextmanager
def over_http(url: str, name: str | None, max_tokens: int) -> Iterator[Ask]:
    key = os.environ.get("LLAVA_TRT_API_KEY")
    with httpx2.Client(
        base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        limits=httpx2.Limits(max_connections=None),
        timeout=600,
        trust_env=False,
    ) as client:
        settings = {
            "model": name or client.get("models").raise_for_status().json()["data"][0]["id"],
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

        def ask(messages: Messages) -> Timing:
            started, pieces, usage = time.perf_counter(), [], None
            with client.stream("POST", "chat/completions", json={**settings, "messages": messages}) as response:
                if response.status_code != 200:
                    raise UserError(f"The server answered {response.status_code}: {response.read().decode():.300}")
                for line in response.iter_lines():
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        event = json.loads(data)
                        if "error" in event:
                            raise UserError(f"The server failed part-way: {data:.300}")
                        usage = event.get("usage") or usage
                        if any(choice["delta"].get("content") for choice in event["choices"]):
                            pieces.append(time.perf_counter())
            if usage is None:
                raise UserError("The server's stream has no usage, so its tokens cannot be counted.")
            return Timing(started, pieces, time.perf_counter(), usage["prompt_tokens"], usage["completion_tokens"])

        yield ask


def in_process(model: "llava_trt.Model", max_tokens: int) -> Ask:
    sampling = {"max_new_tokens": max_tokens, "temperature": 0, "eos_token_ids": ()}

    def ask(messages: Messages) -> Timing:
        started = time.perf_counter()
        stream = model.start(messages, (), None, None, False, sampling)
        arrivals = [(piece.text, time.perf_counter()) for piece in stream]
        pieces = [at for text, at in arrivals if text]
        return Timing(started, pieces, time.perf_counter(), stream.prompt_tokens, len(arrivals))

    return ask


@contextmanager
def own_server(model: str, flags: list[str]) -> Iterator[str]:
    command = [str(Path(sys.executable).with_name("llava-trt")), "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = server.stderr or io.StringIO()
            line = ""
            for line in log:
                if serving := re.match(r"Serving on (\S+)", line):
                    break
            else:
                raise UserError(f"The server did not start: {line.strip()}")
            threading.Thread(target=log.read, daemon=True).start()  # A full pipe would stop it.
            yield serving[1]
        finally:
            server.terminate()


def measure(ask: Ask, questions: list[Messages], concurrency: int) -> dict[str, Any]:
    """Each client sends its next request as soon as its last one has ended."""
    with ThreadPoolExecutor(concurrency) as clients:
        timings = list(clients.map(ask, questions))
    seconds = max(timing.ended for timing in timings) - min(timing.started for timing in timings)
    latencies = {
        "first_token": [(timing.pieces or [timing.ended])[0] - timing.started for timing in timings],
        "token_gap": [gap for timing in timings for gap in np.diff(timing.pieces)],
        "request": [timing.ended - timing.started for timing in timings],
    }
    tokens = sum(timing.tokens for timing in timings)
    return {
        "concurrency": concurrency,
        "requests": len(timings),
        "prompt_tokens": sum(timing.prompt_tokens for timing in timings),
        "completion_tokens": tokens,
        "requests_per_second": len(timings) / seconds,
        "tokens_per_second": tokens / seconds,
        **{
            name: {"median": float(np.median(values)), "p99": float(np.percentile(values, 99))} if values else None
            for name, values in latencies.items()
        },
    }


def run(options: argparse.Namespace) -> list[dict[str, Any]]:
    random = np.random.default_rng(secrets.randbits(64))
    rows = []
    with ExitStack() as stack:
        sides, url = {}, options.target
        if not url.startswith(("http://", "https://")):
            model = stack.enter_context(llava_trt.load(url, backend=options.backend, tiling=not options.no_tiling))
            sides["in-process"] = in_process(model, options.max_tokens)
            flags = ["--backend", model.backend, "--max-queue", str(max(options.concurrency))]
            url = stack.enter_context(own_server(url, flags + ["--no-tiling"] * options.no_tiling))
        elif options.backend or options.no_tiling:
            raise UserError("--backend and --no-tiling apply to a model, not to a URL. Give them to the server.")
        sides["server"] = stack.enter_context(over_http(url, options.model, options.max_tokens))
        for ask in sides.values():
            ask(new_question(random, not options.text_only))  # Warm up.
        for concurrency in options.concurrency:
            count = max(options.min_requests, options.rounds * concurrency)
            questions = [new_question(random, not options.text_only) for _ in range(count)]
            note(f"{count} requests at concurrency {concurrency}...")
            results = {side: measure(ask, questions, concurrency) for side, ask in sides.items()}
            if baseline := results.get("in-process"):
                results["server"]["share"] = results["server"]["tokens_per_second"] / baseline["tokens_per_second"]
            rows += [{"side": side, **result} for side, result in results.items()]
    return rows


def show(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        latencies = (f"{row[name]['median']:.3f} / {row[name]['p99']:.3f}" if row[name] else "" for name in LATENCIES)
        return [
            *(row[name] for name in ("side", "concurrency", "requests")),
            f"{row['prompt_tokens']} + {row['completion_tokens']}",
            f"{row['requests_per_second']:.2f}",
            f"{row['tokens_per_second']:.1f}",
            f"{row['share']:.1%}" if "share" in row else "",
            *latencies,
        ]

    header = ["side", "clients", "requests", "tokens in + out", "requests/s", "tokens/s", "of in-process"]
    say_table([*header, *(f"{title}, s\nmedian / p99" for title in LATENCIES.values())], map(cells, rows))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="a server's URL, or a model; an API key comes from $LLAVA_TRT_API_KEY")
    parser.add_argument("--model", help="the served name (default: the first that the server lists)")
    parser.add_argument("--concurrency", type=positive, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=positive, default=1, help="requests per client")
    parser.add_argument("--min-requests", type=positive, default=8, help="at each concurrency")
    parser.add_argument("--max-tokens", type=positive, default=32, help="the length of every reply")
    parser.add_argument("--text-only", action="store_true", help="no images, so the server's own cost weighs more")
    parser.add_argument("--backend")
    parser.add_argument("--no-tiling", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    try:
        rows = run(options)
    except (UserError, httpx2.HTTPError) as error:
        note(f"error: {first_line(error)}.")
        return 2
    if options.json:
        say_json({"results": rows})
    else:
        show(rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
