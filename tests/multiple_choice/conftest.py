import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.multiple_choice.files import question_rows, save


class StandInServer(ThreadingHTTPServer):
    """A loopback server. `reply(body)` gives (status, content) or (status, content, headers) for a POST."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {"/v1/models": {"data": [{"id": "stand-in"}]}}
        self.reply = lambda body: self.completion("B")
        self.posts, self.gets, self.keys = [], [], set()
        self.absent_status = 404

    @staticmethod
    def completion(text, **choice):
        return 200, {"choices": [{"message": {"content": text}, **choice}], "usage": {"prompt_tokens": 7}}

    def handle_error(self, *_):
        """Clients that time out hang up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.gets.append(self.path)
        self._send(
            200 if self.path in self.server.pages else self.server.absent_status, self.server.pages.get(self.path, b"")
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append(body)
        self.server.keys.add(self.headers["Authorization"])
        self._send(*self.server.reply(body))

    def _send(self, status, content, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("llava_trt.client.connection.FIRST_WAIT", 0.001)
    for name in ("LLAVA_TRT_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with StandInServer() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def data(tmp_path):
    return save(tmp_path / "questions.tsv", question_rows())
