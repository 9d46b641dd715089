"""An app on a port, until a signal drains it."""

import errno
import gc
import logging
import signal
import socket
from functools import partial
from ipaddress import ip_address
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from llava_trt.errors import UserError
from llava_trt.server.protocol import TimedProtocol

logger = logging.getLogger(__name__)

# Longer than the usual clients and load balancers keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Claim the port, so that a mistake shows before the model loads. Nothing is accepted yet."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port {port} is not a port. Give a number from 1 to 65535, or 0 for any free one.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise UserError(f"--host {host!r} is not a known name or an address. Try 127.0.0.1.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        flag = "--host" if error.errno == errno.EADDRNOTAVAIL else "--port"
        raise UserError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another {flag}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def warn_if_exposed(address: str, api_key: str | None) -> None:
    if api_key is None and not ip_address(address).is_loopback:
        logger.warning("Anyone who can reach %s can use this server. Set LLAVA_TRT_API_KEY or --api-key.", address)


def http_server(app: ASGIApp, drain_seconds: int, client_timeout: float = 60) -> uvicorn.Server:
    protocol: Any = partial(TimedProtocol, client_timeout)
    # uvicorn's access log would show query strings, which are the client's text.
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listener: socket.socket, drain_seconds: int, client_timeout: float = 60) -> None:
    server = http_server(app, drain_seconds, client_timeout)
    # uvicorn raises the signal again after draining, which by default would kill the process before it cleans up.
    before = signal.signal(signal.SIGTERM, server.handle_exit)
    # A full collection of what the libraries have loaded would stall every client for up to a second.
    gc.collect()
    gc.freeze()
    try:
        listener.listen()
        logger.info("Serving on %s", url_of(listener))
        server.run([listener])
    finally:
        gc.unfreeze()
        signal.signal(signal.SIGTERM, before)
