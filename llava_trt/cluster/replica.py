"""A Ray Serve replica: one engine and its ASGI app. Requests come through Ray, so it opens no HTTP port."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Scope

from llava_trt.cluster.host import Host, Loaded
from llava_trt.cluster.loopback import keep_replica_on_loopback
from llava_trt.cluster.placement import ModelOrder
from llava_trt.engine.model import Model
from llava_trt.errors import EngineError, UserError

AppFactory = Callable[[Model], ASGIApp]


class Replica(Host):
    def __init__(self, order: ModelOrder, driver_version: str, create_app: AppFactory) -> None:
        super().__init__()
        keep_replica_on_loopback()
        self._reported = False
        # If this raised, Serve would try again and again, and bury the message in its log.
        self._loaded: Loaded | UserError
        try:
            self._loaded = self.load(order, driver_version)
            self._app = create_app(self.model)
        except UserError as error:
            self._loaded = error

    async def pulse(self, seconds: float) -> tuple[Loaded, list[str]]:
        """The engine and its new warnings, after a wait: a call that is open learns of a death at once."""
        await asyncio.sleep(seconds)
        self._reported = True
        return self._running(), self.take_warnings()

    async def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if self._reported:
            self._running()

    async def request(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The app's messages. Cancelling the call is the client leaving."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, inbox.get, outbox.put))
        work.add_done_callback(lambda _: outbox.put_nowait({}))
        try:
            start = await outbox.get()
            if start:
                yield {**start, "route": getattr(scope.get("route"), "path", None)}
                while message := await outbox.get():
                    # Pieces that are waiting travel together. A client hangs up at [DONE], so the end must not lag.
                    while message.get("more_body") and outbox.qsize():
                        if not (later := outbox.get_nowait()):
                            outbox.put_nowait(later)
                            break
                        message = {**later, "body": message["body"] + later["body"]}
                    yield message
            await work
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    def _running(self) -> Loaded:
        if isinstance(self._loaded, UserError):
            raise self._loaded
        if failure := self.model.pipeline.language.failure:
            raise EngineError(failure)
        return self._loaded

    def __del__(self) -> None:
        """Serve calls this before it ends the process."""
        with suppress(AttributeError):
            self.model.close()
