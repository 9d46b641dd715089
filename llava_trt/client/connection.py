"""HTTP to a server: its URL, its key, its model, and further tries."""

import itertools
import logging
import math
import os
import random
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2

from llava_trt.client.chat import RequestFailed
from llava_trt.client.messages import Echoes, message_in
from llava_trt.client.network import http_client
from llava_trt.client.options import ServerOptions
from llava_trt.client.streams import joined
from llava_trt.errors import UserError, first_line

logger = logging.getLogger(__name__)

LONGEST_WAIT = 600
FIRST_WAIT = 0.5
_WORTH_RETRYING = (408, 409, 425, 429, 500, 502, 503, 504, 529)
_NOT_READY = (429, 502, 503, 504)
_OPENAI = "https://api.openai.com"
_ABOUT_KEYS = "Give its key with --api-key or $LLAVA_TRT_API_KEY."
_ABOUT_OPENAIS_KEY = " $OPENAI_API_KEY is sent only to OpenAI and to $OPENAI_BASE_URL."


class _Failure(RequestFailed):
    def __init__(self, message: str, status: int | None = None, retry_after: float = 0, timed_out: bool = False):
        super().__init__(message, status)
        self.retry_after, self.timed_out = retry_after, timed_out

    @property
    def disconnected(self) -> bool:
        return self.status is None and not self.timed_out


class Connection:
    """Threads may share one. Opening it checks that the server is there, and finds its model."""

    def __init__(self, url: str, options: ServerOptions | None = None) -> None:
        self.options = options = options or ServerOptions()
        self.url = _base_url(url)
        self._key = _key_for(self.url, options)
        self._client = http_client(
            self.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=options.timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=options.concurrency),
        )
        self._closed = threading.Event()
        self._waiting = threading.Lock()
        self._answered: tuple[str, dict[str, Any]] | None = None
        """The first request that got a reply. While it fails too, the server is down."""
        self._answered_at = -math.inf
        self._lost: _Failure | None = None
        """How the server failed when it did not come back in time."""
        self._echoes = Echoes(self._key)
        self.outages: list[str] = []
        """Why requests failed for want of a server."""
        self.card: dict[str, Any] = {}
        try:
            self.card = self._find_model()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def request(self, route: str, body: dict[str, Any] | None = None, probing: bool = False) -> Any:
        """A route that the server may lack. One that starts with a slash lies beside /v1, not under it.

        When `probing`, status 500 is taken as an answer.
        """
        return self._request(route, body, essential=False, probing=probing)

    def hang_up(self, body: dict[str, Any], at_once: bool) -> None:
        """Start a streamed chat, and close the connection once it is accepted, or once the reply has begun."""
        url, events = f"{self.url}/chat/completions", 0
        with suppress(httpx2.HTTPError), self._client.stream("POST", url, json={**body, "stream": True}) as reply:
            for chunk in () if at_once else reply.iter_bytes():
                if (events := events + chunk.count(b"data:")) > 2:
                    return

    def named(self, body: dict[str, Any]) -> dict[str, Any]:
        return {**body, "model": self.card["id"]} if "id" in self.card else body

    def _find_model(self) -> dict[str, Any]:
        wanted = self.options.served_model
        try:
            listing = self._request("models", None)
        except RequestFailed as error:
            if error.status is None or (error.status in _NOT_READY and not wanted):
                raise UserError(
                    f"Cannot reach {self.url}: {error}. Check the URL, and that the server is up."
                ) from None
            listing = None
        entries = listing.get("data") if isinstance(listing, dict) else None
        cards = (
            [card for card in entries if isinstance(card, dict) and "id" in card] if isinstance(entries, list) else []
        )
        if wanted:
            return next((card for card in cards if card["id"] == wanted), {"id": wanted})
        if len(cards) > 1:
            names = ", ".join(str(card["id"]) for card in cards[:10])
            raise UserError(f"{self.url} serves {len(cards)} models ({names}). Choose one with --served-model.")
        return cards[0] if cards else {}

    def _request(self, route: str, body: dict[str, Any] | None, essential: bool = True, probing: bool = False) -> Any:
        url = self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"
        for attempt in range(self.options.retries + 1):
            try:
                return self._try(url, body)
            except _Failure as error:
                failure, failed_at = error, time.monotonic()
            if essential:
                self._check_set_up(failure, url, body)
            wait = max(_backoff(attempt), failure.retry_after)
            hopeless = self._lost or wait > LONGEST_WAIT or not self._may_pass(failure.status, attempt, probing)
            if hopeless or attempt == self.options.retries or self._closed.wait(wait):
                break
            if attempt + 1 == self.options.retries:
                self._wait_for_restart(failure, failed_at, url, body)
        if body and failure.status in (None, *_NOT_READY):
            self.outages.append(str(failure))
        raise RequestFailed(str(failure), failure.status)

    def _try(self, url: str, body: dict[str, Any] | None) -> Any:
        if self._lost and self._lost.timed_out:
            raise _Failure(str(self._lost), timed_out=True)  # Each further request would wait as long.
        self._echoes.remember(body)
        try:
            reply = self._client.request("POST" if body else "GET", url, json=body)
        except httpx2.TimeoutException:
            raise _Failure(f"no reply in {self.options.timeout:g} s", timed_out=True) from None
        except httpx2.HTTPError as error:
            raise _Failure(self._echoes.removed(first_line(error), body)) from None
        try:
            content = joined(reply.content) if body and body.get("stream") and reply.is_success else reply.json()
        except (ValueError, RecursionError, AttributeError, TypeError):
            if reply.is_success:
                raise _Failure("the reply is cut short, or is not JSON", reply.status_code) from None
            content = reply.text
        if (problem := _error_in(content) if reply.is_success else content) or not reply.is_success:
            message = f"HTTP {reply.status_code}: {self._echoes.removed(message_in(problem), body)}"
            raise _Failure(message.rstrip(": "), reply.status_code, _retry_after(reply))
        if body:
            self._answered, self._answered_at, self._lost = self._answered or (url, body), time.monotonic(), None
        return content

    def _may_pass(self, status: int | None, attempt: int, probing: bool) -> bool:
        if status != 500:
            return status in (None, *_WORTH_RETRYING) or (status == 200 and not probing)
        # llama-server gives this status to a request's own mistakes too.
        return not (probing or (attempt and self.card.get("owned_by") == "llamacpp"))

    def _wait_for_restart(self, failure: _Failure, failed_at: float, url: str, body: dict[str, Any] | None) -> None:
        """Before a last try. One thread watches the server, for as long as a reply may take, and the others wait."""
        if not (self._answered or failure.status in _NOT_READY or (self.card and failure.disconnected)):
            return  # It may never have been there.
        with self._waiting:
            deadline = time.monotonic() + self.options.timeout
            for attempt in itertools.count():
                if self._lost or self._answered_at > failed_at or self._is_up(*self._answered or (url, body)):
                    return
                if attempt == 0:
                    logger.info("Waiting up to %g s for %s to come back (%s).", self.options.timeout, self.url, failure)
                if self._closed.wait(min(_backoff(attempt), 5)) or time.monotonic() > deadline:
                    self._lost = failure

    def _is_up(self, url: str, body: dict[str, Any] | None) -> bool:
        try:
            self._try(url, body)
        except _Failure as failure:
            return not self._may_pass(failure.status, 0, False)
        return True

    def _check_set_up(self, failure: RequestFailed, url: str, body: dict[str, Any] | None) -> None:
        """Raises what no other request could get past."""
        status = failure.status or 0
        # A good key may still be denied log-probabilities, or the list of models.
        dispensable = "logprobs" in body and "logprobs" in str(failure).lower() if body else self.options.served_model
        if status in (401, 403) and not (dispensable and (status == 403 or not body)):
            withheld = _ABOUT_OPENAIS_KEY * bool(os.environ.get("OPENAI_API_KEY") and not self._key)
            raise UserError(f"{self.url} refused the request ({failure}). {_ABOUT_KEYS}{withheld}")
        if body and (status in (404, 405) or 300 <= status < 400):
            raise UserError(f"{url} gave {failure}. Check the URL and --served-model.")


def _backoff(attempt: int) -> float:
    return min(FIRST_WAIT * 2 ** min(attempt, 16), 30) * random.uniform(0.75, 1)


def _error_in(reply: Any) -> Any:
    """A server that has begun its reply can no longer change the status."""
    with suppress(LookupError, TypeError, AttributeError):
        return reply.get("error") or reply["choices"][0].get("error")
    return None


def _key_for(url: str, options: ServerOptions) -> str:
    key = options.api_key or os.environ.get("LLAVA_TRT_API_KEY")
    if not key and _origin(url) in map(_origin, (_OPENAI, os.environ.get("OPENAI_BASE_URL", ""))):
        key = os.environ.get("OPENAI_API_KEY")
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("The API key has a character that a header cannot hold. Copy it again.")
    return key


def _origin(url: str) -> tuple[str, str, int | None] | None:
    """Another port may be someone else's server, and plain HTTP would show the key on the way."""
    with suppress(httpx2.InvalidURL):
        parsed = httpx2.URL(url.strip())
        return parsed.scheme, parsed.host, parsed.port
    return None


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = httpx2.URL(url.strip()).host and parts.port != 0
    except (ValueError, httpx2.InvalidURL):
        valid = False
    if not valid:
        raise UserError("The server's URL is not valid. Write it like http://localhost:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise UserError("The server's URL holds a login or a query, which a run would record. Use --api-key.")
    path = (parts.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path}"


def _retry_after(reply: httpx2.Response) -> float:
    """In seconds, from a number or a date."""
    value = reply.headers.get("retry-after", "")
    try:
        return float(value)
    except ValueError:
        try:
            return parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
