"""uvicorn's HTTP/1.1, with limits on a connection that has no request for the gate to time."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 2**16


class TimedProtocol(HttpToolsProtocol):
    """uvicorn's only timer starts after a reply, and any byte stops it."""

    def __init__(self, client_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._client_timeout = client_timeout
        self._closing: asyncio.TimerHandle | None = None
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        # Closing waits until the reply is sent, which is never if the client has stopped reading.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            milliseconds = min(round(self._client_timeout * 1000), 2**31 - 1)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES // 1024} KiB.")
        elif self.cycle is None or self.cycle.response_complete:
            # Part of a header, or of a body that was refused.
            self._start_timer()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def _start_timer(self) -> None:
        self._closing = self._closing or self.loop.call_later(self._client_timeout, self.transport.close)

    def _stop_timer(self) -> None:
        if self._closing:
            self._closing.cancel()
            self._closing = None
