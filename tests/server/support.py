"""Servers on loopback, and the pieces of a request."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from llava_trt.server.app import create_app
from llava_trt.server.listen import bind, http_server, url_of
from llava_trt.server.options import ServeOptions
from tests.support import tiny

CHAT = "/v1/chat/completions"
FULL = bool(os.environ.get("LLAVA_TRT_TEST_FULL"))
"""Run the soak and the fuzzing at full length."""


class Server(httpx2.Client):
    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, verify=False, timeout=300)
        self.url = url

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self)

    def chat(self, *parts, **fields):
        return self.post(CHAT, json=question(*parts, **fields))

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples)
        return sum(s.value for s in samples if s.name == f"llava_trt_{name}" and labels.items() <= s.labels.items())

    def slots_in_use(self):
        return self.metric("replies_running") + self.metric("replies_waiting")

    def connect(self):
        return socket.create_connection((self.base_url.host, self.base_url.port), timeout=60)

    def send_raw(self, body, missing_bytes=0):
        """An open socket on which a chat request has been sent."""
        content = json.dumps(body).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        connection = self.connect()
        connection.sendall(f"{head}Content-Length: {len(content) + missing_bytes}\r\n\r\n".encode() + content)
        return connection


@contextmanager
def serving(model, **options):
    """The app under uvicorn, in a thread of this process."""
    chosen = ServeOptions(**options)
    server = http_server(create_app(model, chosen), 1, chosen.client_timeout)
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with Server(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)
    assert not thread.is_alive()


@contextmanager
def serve_command(model, log, *flags, env=None):
    """`llava-trt serve` in a process of its own, writing to the file `log`."""
    command = [Path(sys.executable).with_name("llava-trt"), "serve", model, "--port", 0, "--threads", 1, *flags]
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=os.environ | (env or {}))
    try:
        wait_until(lambda: process.poll() is not None or re.search(r"Serving on \S+\n", log.read_text()), seconds=120)
        assert process.poll() is None, log.read_text()
        with Server(re.search(r"Serving on (\S+)", log.read_text())[1]) as client:
            yield process, client
    finally:
        process.kill()
        process.wait()


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image(source=0, **fields):
    """A content part, from a picture's seed, a file's bytes or a URL."""
    data = tiny.picture(source) if isinstance(source, int) else source
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data), **fields}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def question(*parts, **fields):
    return {"messages": [user(*parts or ["what is this"])], "max_tokens": 4, **fields}


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


class Valve:
    """A detokeniser whose replies stop after `free` tokens until `open` is set, so that a test can act part-way."""

    def __init__(self, model, free=2):
        self.open = threading.Event()
        self.model = model.replace(detokenize=lambda: _HeldDecoder(self.open, free))


class _HeldDecoder:
    def __init__(self, released, free):
        self._released = released
        self._free = free

    def push(self, token_id):
        self._free -= 1
        if self._free < 0:
            assert self._released.wait(60)
        return f"{token_id} "

    def flush(self):
        return ""
