"""The HTTP client for downloads and for servers under test."""

from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import httpx2


def http_client(url: str, **settings: Any) -> "httpx2.Client":
    import httpx2

    # A proxy from the environment cannot reach this machine's own ports.
    return httpx2.Client(trust_env=not _is_this_machine(url), **settings)


def _is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
