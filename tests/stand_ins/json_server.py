"""HTTP on loopback for the stand-in servers."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refusal(Exception):
    """With a message, or with the whole reply."""

    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@contextmanager
def json_server(handle):
    """Yield a URL. `handle(path, body)` gives a reply or raises `Refusal`; a GET has no body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                status, reply = 200, handle(self.path, json.loads(content) if content else None)
            except Refusal as refusal:
                status, (said,) = refusal.status, refusal.args
                reply = {"error": {"message": said}} if isinstance(said, str) else said
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
