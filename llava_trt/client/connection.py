"""HTTP to a server: its URL, its key, its model, and further tries."""

import logging
import os
import random
import threading
import time
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2

from llava_trt.client.chat import RequestFailed
from llava_trt.client.network import http_client, is_this_machine
from llava_trt.client.options import ServerOptions
from llava_trt.errors import UserError, first_line

logger = logging.getLogger(__name__)

LONGEST_WAIT = 600
FIRST_WAIT = 0.5
_WORTH_RETRYING = (408, 409, 425, 429, 500, 502, 503, 504, 529)
_NOT_READY = (429, 502, 503, 504)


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
            wait = min(FIRST_WAIT * 2**attempt, 30) * random.uniform(0.75, 1)
            try:
                reply = self._client.request("POST" if body else "GET", url, json=body)
            except httpx2.HTTPError as error:
                timed_out = isinstance(error, httpx2.TimeoutException)
                failure = RequestFailed(f"no reply in {self.options.timeout:g} s" if timed_out else first_line(error))
            else:
                if reply.is_success:
                    return _json(reply)
                failure = self._failure(reply, body, essential)
                wait = max(wait, _retry_after(reply))
                if not self._may_pass(reply.status_code, attempt, probing) or wait > LONGEST_WAIT:
                    break
            if attempt == self.options.retries or self._closed.wait(wait):
                break
        raise failure

    def _may_pass(self, status: int, attempt: int, probing: bool) -> bool:
        if status != 500:
            return status in _WORTH_RETRYING
        # llama-server gives this status to a request's own mistakes too.
        return not (probing or (attempt and self.card.get("owned_by") == "llamacpp"))

    def _failure(self, reply: httpx2.Response, body: dict[str, Any] | None, essential: bool) -> RequestFailed:
        """Raises what no other request could get past."""
        text = reply.text.replace(self._key, "***") if self._key else reply.text
        message = f"HTTP {reply.status_code}: {' '.join(text.split())[:300]}".rstrip(": ")
        if not essential:
            return RequestFailed(message, reply.status_code)
        # A good key may still be denied log-probabilities, or the list of models.
        dispensable = "logprobs" in body and "logprobs" in message.lower() if body else self.options.served_model
        if reply.status_code in (401, 403) and not (dispensable and (reply.status_code == 403 or not body)):
            raise UserError(f"{self.url} refused the request ({message}). Give its key with --api-key.")
        if body and (reply.status_code in (404, 405) or reply.is_redirect):
            raise UserError(f"{reply.url} gave {message}. Check the URL and --served-model.")
        return RequestFailed(message, reply.status_code)


def _key_for(url: str, options: ServerOptions) -> str:
    chosen = options.api_key or os.environ.get("LLAVA_TRT_API_KEY")
    key = (chosen or os.environ.get("OPENAI_API_KEY") or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("The API key has a character that a header cannot hold. Copy it again.")
    if key and not chosen and url.startswith("http://") and not is_this_machine(url):
        logger.warning(
            "$OPENAI_API_KEY is being sent to %s unencrypted. If it is not that server's key, unset it or give "
            "--api-key. If it is, prefer https://.",
            urlsplit(url).hostname,
        )
    return key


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


def _json(reply: httpx2.Response) -> Any:
    try:
        return reply.json()
    except (ValueError, RecursionError):
        raise RequestFailed("the reply is not JSON", reply.status_code) from None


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
