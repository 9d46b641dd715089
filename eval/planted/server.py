"""An `Engine` behind the plain OpenAI API, on loopback. It shows no token ids, and takes none."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eval.planted.engine import Engine, Job, Step
from eval.planted.sampling import Sampling
from eval.planted.scheduler import BadRequest, Order, Output, Scheduler

Json = dict[str, Any]

MODEL_NAME = "model"
MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
_SAMPLING_FIELDS = {field.name for field in fields(Sampling)}
_FIELDS = {"model", "messages", "max_tokens", "max_completion_tokens", "n", "stop", "logprobs", "top_logprobs"}
_FIELDS |= {"stream", "stream_options", "continue_final_message", "add_generation_prompt", *_SAMPLING_FIELDS}
_HEADER = {"id": "chat", "created": 0, "model": MODEL_NAME}
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def _jobs(request: Json) -> list[Job]:
    if unknown := set(request) - _FIELDS:
        raise BadRequest(f"Unrecognized request argument: {min(unknown)}")
    given = {name: value for name, value in request.items() if value is not None}
    continuing, count = bool(given.get("continue_final_message")), given.get("n", 1)
    limit = given.get("max_completion_tokens", given.get("max_tokens"))
    stops = (stop,) if isinstance(stop := given.get("stop", ()), str) else tuple(stop)
    if not given.get("messages"):
        raise BadRequest("messages must not be empty")
    if given.get("add_generation_prompt", not continuing) == continuing:
        raise BadRequest("Exactly one of continue_final_message and add_generation_prompt must be true")
    if given.get("top_logprobs", 0) not in range(MAX_TOP_LOGPROBS + 1):
        raise BadRequest(f"top_logprobs must be at most {MAX_TOP_LOGPROBS}")
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise BadRequest("max_tokens must be at least 1")
    if not all(stop and isinstance(stop, str) for stop in stops):
        raise BadRequest("Each stop must be a string that is not empty")
    try:
        sampling = Sampling(**{name: given[name] for name in _SAMPLING_FIELDS & set(given)})
    except (TypeError, ValueError) as error:
        raise BadRequest(str(error)) from error
    if count not in range(1, 2 if sampling.greedy else MAX_CHOICES + 1):
        raise BadRequest(f"n must be 1 at temperature 0, and otherwise from 1 to {MAX_CHOICES}")
    streamed = bool(given.get("stream"))
    return [Job(given["messages"], continuing, sampling, stops, limit, streamed, index) for index in range(count)]


def _completion(engine: Engine, request: Json, order: Order) -> Json:
    outputs = list(order.outputs())

    def choice(job: Job) -> Json:
        own = [output for output in outputs if output.job is job]
        return {
            "index": job.index,
            "message": {"role": "assistant", "content": "".join(output.text for output in own)},
            "logprobs": _logprobs(engine, request, own),
            "finish_reason": job.finish_reason,
        }

    return {**_HEADER, "object": "chat.completion", "choices": list(map(choice, order.jobs)), "usage": _usage(order)}


def _chunks(engine: Engine, request: Json, order: Order) -> Iterator[Json]:
    """One for each token, as it comes. As in vLLM, the role goes out with the first token."""
    header, begun = {**_HEADER, "object": "chat.completion.chunk", "usage": None}, set[int]()
    for output in order.outputs():
        if (index := output.job.index) not in begun:
            begun.add(index)
            opening = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield {**header, "choices": [opening]}
        choice = {"index": index, "delta": {"content": output.text}, "finish_reason": output.finish_reason}
        yield {**header, "choices": [{**choice, "logprobs": _logprobs(engine, request, [output])}]}
    if (request.get("stream_options") or {}).get("include_usage"):
        yield {**header, "choices": [], "usage": _usage(order)}


def _usage(order: Order) -> Json:
    prompt, replies = len(order.jobs[0].prepared.input_ids), sum(len(job.reply) for job in order.jobs)
    return {"prompt_tokens": prompt, "completion_tokens": replies, "total_tokens": prompt + replies}


def _logprobs(engine: Engine, request: Json, outputs: list[Output]) -> Json | None:
    if not request.get("logprobs"):
        return None
    return {"content": [_position(engine, output.step, request.get("top_logprobs") or 0) for output in outputs]}


def _position(engine: Engine, step: Step, top: int) -> Json:
    def entry(token: int) -> Json:
        piece = engine.tokenizer.convert_ids_to_tokens(token) or ""
        data = b"".join(bytes([_BYTE_OF[letter]]) if letter in _BYTE_OF else letter.encode() for letter in piece)
        logprob = max(float(step.logprobs[token]), _IMPOSSIBLE)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}

    return {**entry(step.token), "top_logprobs": [entry(token) for token in step.logprobs.topk(top).indices.tolist()]}


def _error(message: str, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind}}


def _hung_up(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True


@contextmanager
def serving(engine: Engine, logprobs: bool = True) -> Iterator[str]:
    """Yield the URL of a server that runs in a thread. Without `logprobs`, it ignores requests for them.

    The model runs on a GPU if there is one, since its kernels round as those of real servers do.
    """
    if torch.cuda.is_available():
        engine.move_to_gpu()
    scheduler = Scheduler(engine)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            if self.path != "/v1/models":
                return self._send(404, _error("Not found"))
            card = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "someone"}
            return self._send(200, {"object": "list", "data": [{**card, "max_model_len": engine.context}]})

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/v1/chat/completions":
                return self._send(404, _error("Not found"))
            try:
                return self._complete(json.loads(body) | ({} if logprobs else {"logprobs": False}))
            except ConnectionError:
                return None
            except (BadRequest, json.JSONDecodeError) as error:
                return self._send(400, _error(str(error)))
            except Exception as error:
                return self._send(500, _error(repr(error), "server_error"))

        def _complete(self, request: Json) -> None:
            scheduler.submit(order := Order(_jobs(request), lambda: _hung_up(self.connection)))
            order.wait_until_accepted()
            if request.get("stream"):
                self._stream(_chunks(engine, request, order))
            else:
                self._send(200, _completion(engine, request, order))

        def _stream(self, chunks: Iterator[Json]) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            try:
                for chunk in chunks:
                    self._event(json.dumps(chunk))
            except Exception as error:
                self._event(json.dumps(_error(repr(error), "server_error")))
            self._event("[DONE]")

        def _event(self, data: str) -> None:
            self.wfile.write(f"data: {data}\n\n".encode())

        def _send(self, status: int, content: Json) -> None:
            body = json.dumps(content).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        (worker := threading.Thread(target=scheduler.run, daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            scheduler.close()
            worker.join()
