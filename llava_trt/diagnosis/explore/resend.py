"""The body of a report's script for a failing request. It uses only the standard library."""

import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from llava_trt.client.streams import joined
from llava_trt.diagnosis.explore.rules import Pair, Reply, Rule, Step

TRIES = 3


def post(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("LLAVA_TRT_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    return urlopen(Request(f"{url.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers), timeout=600)


def ask(url: str, body: dict[str, Any], delay: float = 0) -> Reply:
    def token(entry: dict[str, Any]) -> tuple[str, float]:
        return bytes(entry.get("bytes") or entry["token"].encode(errors="replace")).hex(), entry["logprob"]

    time.sleep(delay)
    with post(url, body) as response:
        completion = joined(response.read()) if body.get("stream") else json.load(response)
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    entries = [entry for entry in (choice.get("logprobs") or {}).get("content") or () if entry.get("top_logprobs")]
    steps = [Step(*token(one), sorted(map(token, one["top_logprobs"]), key=lambda top: -top[1])) for one in entries]
    message, counts = choice["message"], (usage.get("prompt_tokens"), usage.get("completion_tokens"))
    text = (message.get("reasoning_content") or message.get("reasoning") or "") + (message.get("content") or "")
    return Reply(text, choice.get("finish_reason"), *counts, steps)


def attempt(url: str, body: dict[str, Any], check: dict[str, Any]) -> Pair:
    if check["mark"]:  # No cache may know the request yet.
        fresh = json.dumps([body, check]).replace(check["mark"], f"Note {random.randrange(10**6):06}.")
        body, check = json.loads(fresh)
    twin, beside = check["twin"], check["beside"]
    other = ask(url, twin) if twin and not (beside or check["cancel"]) else None
    if check["cancel"]:
        with post(url, {**check["cancel"], "stream": True}) as response:
            for _ in range(check["lines before cancelling"]):
                response.readline()
        time.sleep(0.5)
    bodies = [*beside[:1], body, *beside[1:]]
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = [pool.submit(ask, url, one, 0.03 * at) for at, one in enumerate(bodies)]
    reply = replies[len(beside[:1])].result()
    if expected := check["expected"]:
        other = Reply(*expected)._replace(steps=[Step(*step) for step in expected[4]])
    return Pair(body, reply, other or (ask(url, twin) if twin else reply), check["noise"])


def main(rule: Rule) -> int:
    if len(sys.argv) != 2:
        print(f"Give the server's URL, as in: python {sys.argv[0]} http://localhost:8000/v1")
        return 255
    here = Path(__file__)
    body, check = (json.loads(here.with_name(here.stem + end).read_bytes()) for end in (".json", "-check.json"))
    try:
        found = [one for _ in range(TRIES) if (one := rule(attempt(sys.argv[1], body, check)))]
    except (OSError, ValueError, LookupError, TypeError) as error:
        print(f"The server gave no usable reply: {error!a}")
        return 125
    failures = [one for one in found if one[0] > 3]
    if 2 * len(failures) > len(found) or any(multiple > 10 for multiple, _ in failures):
        print(f"The fault is there: {max(failures)[1]!a}")
        return 1
    print("The fault is gone." if found else "The replies show nothing either way.")
    return 0 if found else 125
