"""Which hosts and addresses a remote image may come from. Nothing here touches the network."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self

from llava_trt.errors import UserError

Address = IPv4Address | IPv6Address

_NAME_PATTERN = re.compile(r"\*|(\*\.)?([a-z0-9_-]+\.)*[a-z0-9_-]+")
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")


def is_public(address: Address) -> bool:
    """Whether an address is on the open internet. An IPv4 address wrapped in IPv6 is judged as itself."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if wrapped := address.ipv4_mapped or address.sixtofour:
        return is_public(wrapped)
    return address in _GLOBAL_UNICAST and address.is_global


@dataclass(frozen=True)
class HostRules:
    """A name lets a URL through, but only to public addresses. A private address has to be listed too."""

    names: tuple[str, ...] = ()
    networks: tuple[IPv4Network | IPv6Network, ...] = ()

    @classmethod
    def parse(cls, entries: Iterable[str]) -> Self:
        names, networks = [], []
        for entry in entries:
            try:
                networks.append(ip_network(entry, strict=False))
            except ValueError:
                if not _NAME_PATTERN.fullmatch(_canonical(entry)):
                    raise UserError(
                        f"--allow-image-host {entry!r} is not a host. Give an ASCII name such as *.example.com, "
                        "an address or a network, with no scheme, port or path."
                    ) from None
                names.append(_canonical(entry))
        return cls(tuple(names), tuple(networks))

    def allows_host(self, host: str) -> bool:
        """Whether a URL's host may be looked up at all."""
        with suppress(ValueError):
            return self._lists(ip_address(host)) or "*" in self.names
        host = _canonical(host)
        return any(host.endswith(name[1:]) if name.startswith("*") else host == name for name in self.names)

    def allows_address(self, address: Address) -> bool:
        return is_public(address) or self._lists(address)

    def _lists(self, address: Address) -> bool:
        return any(address in network for network in self.networks)


def _canonical(name: str) -> str:
    return name.lower().removesuffix(".")
