"""Fetching an image from a URL that a stranger chose, in a request or a log of requests."""

import asyncio
import socket
import ssl
from functools import cache
from ipaddress import ip_address

import httpx2

from llava_trt import __version__
from llava_trt.client.addresses import HostRules
from llava_trt.errors import UserError
from llava_trt.options import MIB

MAX_REDIRECTS = 3
INLINE = "Send it as a data URL"
# A compressed body could unpack to any size.
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": f"llava-trt/{__version__}"}


async def fetch_image(url: str, name: str, rules: HostRules, max_bytes: int, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            target = httpx2.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                result = await _get(target, await _checked_addresses(target, name, rules), name, max_bytes)
                if isinstance(result, bytes):
                    return result
                target = result
    except TimeoutError:
        raise UserError(f"Fetching {name} took over {seconds:g} s. {INLINE}, or raise --image-timeout.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        raise UserError(f"Cannot fetch {name} ({type(error).__name__}). Check its URL.") from None
    raise UserError(f"The URL of {name} redirects more than {MAX_REDIRECTS} times. Give its final URL.")


async def _checked_addresses(url: httpx2.URL, name: str, rules: HostRules) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or not 0 < (url.port or 1) < 2**16:
        raise UserError(f"The URL of {name} must be a data URL, or plain http or https. {INLINE}.")
    host = url.raw_host.decode("ascii")
    if not rules.allows_host(host):
        raise UserError(f"llava-trt does not fetch {name} from {host}. {INLINE}, or use --allow-image-host.")
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    if allowed := [address for address in addresses if rules.allows_address(ip_address(address))]:
        return allowed
    raise UserError(f"The host of {name} has no public address. {INLINE}, or add its network to --allow-image-host.")


async def _get(url: httpx2.URL, addresses: list[str], name: str, max_bytes: int) -> bytes | httpx2.URL:
    """The body, or where it has moved. Connects to an address that was checked, never to a fresh look-up."""
    request = httpx2.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={**_HEADERS, "host": url.netloc.decode("ascii")},
        extensions={"sni_hostname": url.raw_host.decode("ascii")},
    )
    # A bare transport has no proxies, cookies or redirects.
    async with httpx2.AsyncHTTPTransport(verify=_tls(), trust_env=False) as transport:
        try:
            response = await transport.handle_async_request(request)
        except httpx2.ConnectError:
            if len(addresses) == 1:
                raise
            return await _get(url, addresses[1:], name, max_bytes)
        if response.has_redirect_location:
            return url.join(response.headers["location"])
        if response.status_code != 200:
            raise UserError(f"Fetching {name} gave status {response.status_code}. Check its URL.")
        return await _read(response, name, max_bytes)


async def _read(response: httpx2.Response, name: str, max_bytes: int) -> bytes:
    too_large = UserError(
        f"Fetching {name} would take over the {max_bytes / MIB:.1f} MiB left to it. "
        "Use a smaller file, or raise --max-image-mib and, on a server, --max-body-mib."
    )
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > max_bytes:
            raise too_large
    return bytes(data)


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
