"""What an API request passes before a route sees it: the key, the queue and the body's size."""

import asyncio
import hashlib
import hmac
import logging
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llava_trt.options import MIB
from llava_trt.server.answers import EVENT_STREAM, failed_ending
from llava_trt.server.errors import ApiError, to_api_error
from llava_trt.server.metrics import Metrics
from llava_trt.server.options import ServeOptions
from llava_trt.server.slots import Slots, Ticket

logger = logging.getLogger(__name__)

TICKET = "llava_trt.ticket"
ABANDONED = 499  # nginx's status for a client that left.


class Gate:
    """ASGI middleware. A POST runs only while its client is connected, and its slots are freed however it ends."""

    def __init__(self, app: ASGIApp, options: ServeOptions, slots: Slots, metrics: Metrics) -> None:
        self._app = app
        self._options = options
        self._slots = slots
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not `startswith`: behind a proxy or a mount, the path has a prefix.
        if scope["type"] != "http" or "/v1/" not in scope["path"]:
            return await self._app(scope, receive, send)
        ticket = scope[TICKET] = Ticket(self._slots)
        reply = _Reply(send, ticket, self._options.client_timeout)
        try:
            self._check_key(Headers(scope=scope))
            if scope["method"] == "POST":
                ticket.hold(1)
                await self._run_while_connected(scope, receive, reply)
            else:
                await self._app(scope, receive, reply.send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # Draining has run out of time. This is the request's own task, so the cancellation ends here.
            await reply.fail(ApiError(503, "The server is shutting down. Send the request again."), scope, receive)
        except Exception as error:
            await reply.fail(to_api_error(error), scope, receive)
        finally:
            ticket.release()
            self._record(scope, reply.status if reply.complete else ABANDONED, time.perf_counter() - ticket.arrived)
        return None

    def _check_key(self, headers: Headers) -> None:
        if self._options.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests are of equal length, so the time taken does not reveal the key's.
        given, wanted = (hashlib.sha256(text.encode()).digest() for text in (key.strip(), self._options.api_key))
        if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _run_while_connected(self, scope: Scope, receive: Receive, reply: "_Reply") -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": await self._read_body(Request(scope, receive))})
        work = asyncio.ensure_future(self._app(scope, inbox.get, reply.send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or reply.complete:
                await work
        finally:
            work.cancel()
            disconnect.cancel()

    async def _read_body(self, request: Request) -> bytes:
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        chunks, size = [], 0
        try:
            async with asyncio.timeout(self._options.client_timeout):
                async for chunk in request.stream():
                    size += len(chunk)
                    self._check_size(size)
                    chunks.append(chunk)
        except TimeoutError:
            message = "The request took too long to arrive. Send it faster, or raise --client-timeout."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > self._options.max_body_mib * MIB:
            limit = f"The request is larger than {self._options.max_body_mib} MiB."
            raise ApiError(413, f"{limit} Send smaller images, or raise --max-body-mib.", code="request_too_large")

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        if scope["method"] == "POST":
            self._metrics.requests.labels(status).inc()
            if status == 200:
                self._metrics.request_seconds.observe(seconds)
            # The route's pattern and not the URL, which is the client's text.
            route = getattr(scope.get("route"), "path", "/v1")
            logger.info("POST %s %d %.3f s", route, status, seconds)


class _Reply:
    """The sending side of one request."""

    def __init__(self, send: Send, ticket: Ticket, timeout: float) -> None:
        self.status = 0
        self.complete = False
        self._streaming = False
        self._send = send
        self._ticket = ticket
        self._timeout = timeout

    async def send(self, message: Message) -> None:
        if self.complete:  # `fail` has ended it, and the cancelled route had one more piece.
            return
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._streaming = Headers(scope=message).get("content-type", "").startswith(EVENT_STREAM)
        elif not message.get("more_body"):
            # Before the last byte, so that the client's next request finds the slot free.
            self._ticket.release()
            self.complete = True
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    async def fail(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        with suppress(ClientDisconnect):
            if not self.status:
                await error.response()(scope, receive, self.send)
            elif self._streaming:
                await self.send({"type": "http.response.body", "body": failed_ending(error).encode()})
