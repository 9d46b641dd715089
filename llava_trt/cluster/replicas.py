"""Replicas on Ray Serve, from the driver's side.

Each is an application of its own, so that the caller chooses which one gets a request. Serve places, checks and
replaces them.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from starlette.types import Message, Scope

from llava_trt import __version__
from llava_trt.cluster.connection import connect
from llava_trt.cluster.host import Loaded, admit, own_error, place_on_cluster, show_warnings
from llava_trt.cluster.library import ray
from llava_trt.cluster.options import LOCAL, ReplicaOptions
from llava_trt.cluster.placement import ModelOrder, Placement
from llava_trt.cluster.replica import AppFactory, Replica
from llava_trt.errors import UserError, first_line, import_extra
from llava_trt.progress import progress

logger = logging.getLogger(__name__)
serve: Any = import_extra("ray.serve", "ray", "--replicas")

PULSE_SECONDS = 1.0
OPEN_SECONDS = 10.0
SILENCE_SECONDS = 30.0
_SCOPE_KEYS = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers")
# Serve's access log would show the client's text.
_LOGGING = {"log_level": "ERROR", "enable_access_log": False}


class ReplicaLostError(Exception):
    """The replica died or fell silent before its reply was complete."""


class RemoteApp:
    """One replica's app. Only the event loop touches it."""

    def __init__(self, number: int, handle: Any, loaded: Loaded) -> None:
        self.number = number
        self.loaded = loaded
        self._handle = handle
        self._streams = handle.options(stream=True)
        self._down = asyncio.Event()
        self._complaint = ""

    @property
    def up(self) -> bool:
        return not self._down.is_set()

    async def watch(self) -> None:
        """Keep `up` true to the replica, until cancelled."""
        while True:
            try:
                await self._pulse(0)
                await self._keep_pulses_open()
            except Exception as error:
                self._fell(error)
            await asyncio.sleep(PULSE_SECONDS)

    async def _keep_pulses_open(self) -> None:
        """They overlap: an open call fails as its replica dies, but Serve holds a new one for the successor."""
        pulses: set[asyncio.Task[None]] = set()
        try:
            while True:
                pulses.add(asyncio.create_task(self._pulse(OPEN_SECONDS)))
                done, pulses = await asyncio.wait(pulses, timeout=PULSE_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
                await asyncio.gather(*done)
        finally:
            for pulse in pulses:
                _drop(pulse)

    async def _pulse(self, seconds: float) -> None:
        call = self._handle.pulse.remote(seconds)
        try:
            loaded, warnings = await asyncio.wait_for(_awaited(call), seconds + SILENCE_SECONDS)
        except BaseException:
            _cancel(call)
            raise
        admit(loaded, self.loaded)
        show_warnings(warnings)
        if not self.up:
            self._down.clear()
            self._complaint = ""
            logger.info("Replica %d is back, on %s.", self.number, loaded.node)

    async def request(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """The reply's ASGI messages. The first also names the `route`. Closing this cancels the request."""
        call = self._streams.request.remote({key: scope[key] for key in _SCOPE_KEYS if key in scope}, body)
        # Serve would hold a request for a dead replica until its successor had loaded.
        down = asyncio.ensure_future(self._down.wait())
        coming, finished = None, False
        try:
            while not finished:
                coming = asyncio.ensure_future(anext(call))
                await asyncio.wait([coming, down], return_when=asyncio.FIRST_COMPLETED)
                if not coming.done():
                    raise ReplicaLostError
                message = coming.result()
                finished = message["type"] == "http.response.body" and not message.get("more_body")
                yield message
        except StopAsyncIteration:
            raise ReplicaLostError from None
        except ray.exceptions.RayTaskError:
            raise
        except (ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            self._fell(error)
            raise ReplicaLostError from None
        finally:
            down.cancel()
            if coming:
                _drop(coming)
            if not finished:
                _cancel(call)

    def _fell(self, error: Exception) -> None:
        cause = own_error(error)
        if isinstance(cause, UserError):
            if str(cause) != self._complaint:
                logger.warning("Replica %d cannot serve. %s", self.number, cause)
            self._complaint = str(cause)
        elif self.up:
            logger.warning("Lost replica %d (%s). Ray Serve is replacing it.", self.number, first_line(cause))
        self._down.set()


def _drop(task: asyncio.Future[Any]) -> None:
    """Serve answers a cancellation with an error of its own, which asyncio would print if nobody took it."""
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    task.cancel()


def _cancel(call: Any) -> None:
    with suppress(Exception):  # A call that never reached a replica raises its error again.
        call.cancel()


async def _awaited(call: Any) -> Any:
    return await call


@contextmanager
def open_replicas(
    options: ReplicaOptions, order: ModelOrder, create_app: AppFactory, label: str
) -> Iterator[list[RemoteApp]]:
    """Loaded replicas, for as long as the block runs. Any that a killed server left under `label` are replaced."""
    with connect(options.ray), ExitStack() as stack:
        placement = place_on_cluster(order, options.replicas)
        if placement.count > placement.fitting:
            raise UserError(
                f"There is room for {placement.fitting} of {placement.count} replicas, at {placement.each} each. "
                "Lower --replicas or --threads, or give --ray a larger cluster."
            )
        # Serve sets this logger's level and handlers itself, and tells of every step.
        logging.getLogger("ray.serve").addFilter(_critical)
        stack.callback(logging.getLogger("ray.serve").removeFilter, _critical)
        prefix = f"llava-trt-{label}-"
        if any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True)):
            _delete(prefix)
        else:
            serve.start(proxy_location="Disabled", logging_config=_LOGGING)
            if options.ray not in (None, LOCAL):
                stack.callback(_stop_serve_if_idle)
        stack.callback(_delete, prefix)
        with progress(f"Loading {order.name} on Ray Serve ({placement})"):
            apps = _deploy(placement, create_app, prefix)
        yield apps


def _deploy(placement: Placement, create_app: AppFactory, prefix: str) -> list[RemoteApp]:
    deployment = serve.deployment(
        Replica,
        ray_actor_options=placement.actor_options,
        max_ongoing_requests=2**20,  # The app bounds its own queue, and says so with status 429.
        health_check_period_s=2 * PULSE_SECONDS,
        health_check_timeout_s=2 * SILENCE_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=3,
        logging_config=_LOGGING,
    )
    targets = [
        serve.RunTarget(deployment.bind(placement.order, __version__, create_app), f"{prefix}{number}", None)
        for number in range(placement.count)
    ]
    try:
        handles = serve.run_many(targets)
    except RuntimeError as error:
        raise UserError(
            f"A replica did not start ({first_line(error)}). Check that each node has llava-trt and enough memory."
        ) from None
    apps: list[RemoteApp] = []
    for number, handle in enumerate(handles):
        try:
            loaded, _ = handle.pulse.remote(0).result()
        except ray.exceptions.RayTaskError as error:
            raise own_error(error) from None
        admit(loaded, apps[0].loaded if apps else None)
        apps.append(RemoteApp(number, handle, loaded))
    return apps


def _critical(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.CRITICAL


def _delete(prefix: str) -> None:
    for name in serve.status().applications:
        if name.startswith(prefix):
            serve.delete(name)


def _stop_serve_if_idle() -> None:
    """It was started without an HTTP proxy, which the cluster's next user may want."""
    if not serve.status().applications:
        serve.shutdown()
