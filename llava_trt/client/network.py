"""The HTTP client for downloads and for servers under test."""

from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import httpx2


def http_client(url: str, **settings: Any) -> "httpx2.Client":
    import httpx2

    # A proxy from the environment cannot reach this machine's own ports.
    local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    return httpx2.Client(trust_env=not local, **settings)
