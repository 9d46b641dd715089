"""An `Engine` behind the plain OpenAI API, on loopback. It shows no token ids, and takes none."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from PIL import UnidentifiedImageError
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eval.bug_engine import Engine, Step

MODEL_NAME = "model"
MAX_TOP_LOGPROBS = 20
_FIELDS = {"model", "messages", "max_tokens", "temperature", "logprobs", "top_logprobs", "stream", "stream_options"}
_FIELDS |= {"continue_final_message", "add_generation_prompt"}
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class BadRequest(Exception):
    pass


def complete(engine: Engine, request: dict[str, Any]) -> dict[str, Any]:
    """One chat completion."""
    top, continuing = request.get("top_logprobs") or 0, bool(request.get("continue_final_message"))
    if unknown := set(request) - _FIELDS:
        raise BadRequest(f"Unrecognized request argument: {min(unknown)}")
    if request.get("temperature") or top > MAX_TOP_LOGPROBS:
        raise BadRequest(f"temperature must be 0, and top_logprobs at most {MAX_TOP_LOGPROBS}")
    if request.get("add_generation_prompt", not continuing) == continuing:
        raise BadRequest("Exactly one of continue_final_message and add_generation_prompt must be true")
    try:
        prepared = engine.prepare(request["messages"], continuing)
    except (UnidentifiedImageError, ValueError) as error:
        raise BadRequest(str(error)) from error
    length = len(prepared.input_ids)
    room = engine.decoder.config.max_position_embeddings - length
    if room < 1:
        raise BadRequest(f"The prompt's {length} tokens do not fit the model's context")
    steps = list(engine.generate(prepared, min(request.get("max_tokens") or room, room)))
    reply = [step.token for step in steps]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": engine.text(reply)},
        "logprobs": {"content": [_position(engine, step, top) for step in steps]} if request.get("logprobs") else None,
        "finish_reason": "stop" if engine.ended(reply) else "length",
    }
    usage = {"prompt_tokens": length, "completion_tokens": len(reply), "total_tokens": length + len(reply)}
    header = {"id": "chat", "object": "chat.completion", "created": 0, "model": MODEL_NAME}
    return {**header, "choices": [choice], "usage": usage}


def _position(engine: Engine, step: Step, top: int) -> dict[str, Any]:
    def entry(token: int) -> dict[str, Any]:
        piece = engine.tokenizer.convert_ids_to_tokens(token) or ""
        data = b"".join(bytes([_BYTE_OF[letter]]) if letter in _BYTE_OF else letter.encode() for letter in piece)
        logprob = max(float(step.logprobs[token]), _IMPOSSIBLE)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}

    return {**entry(step.token), "top_logprobs": [entry(token) for token in step.logprobs.topk(top).indices.tolist()]}


def _events(completion: dict[str, Any], with_usage: bool) -> str:
    """The finished reply as a stream, a character at a time."""
    (choice,) = completion["choices"]
    deltas = [{"role": "assistant", "content": ""}, *({"content": letter} for letter in choice["message"]["content"])]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]})
    header = {**completion, "object": "chat.completion.chunk", "usage": None}
    chunks = [{**header, "choices": [each]} for each in choices]
    chunks += [{**header, "choices": [], "usage": completion["usage"]}] * with_usage
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


@contextmanager
def serving(engine: Engine, logprobs: bool = True) -> Iterator[str]:
    """Yield the URL of a server that runs in a thread. Without `logprobs`, it ignores requests for them."""
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != "/v1/models":
                return self._refuse(404, "Not found")
            card = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "someone"}
            return self._send(200, json.dumps({"object": "list", "data": [card]}))

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/chat/completions":
                return self._refuse(404, "Not found")
            try:
                with one_at_a_time:
                    completion = complete(engine, request if logprobs else request | {"logprobs": False})
            except BadRequest as error:
                return self._refuse(400, str(error))
            if request.get("stream"):
                with_usage = bool((request.get("stream_options") or {}).get("include_usage"))
                return self._send(200, _events(completion, with_usage), "text/event-stream")
            return self._send(200, json.dumps(completion))

        def _refuse(self, status: int, message: str) -> None:
            self._send(status, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}))

        def _send(self, status: int, body: str, media_type: str = "application/json") -> None:
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
