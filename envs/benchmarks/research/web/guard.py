"""Keeps the addresses that a policy or a page chooses away from this machine and its networks."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import psutil
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.resolver import ThreadedResolver

from counterturn.envs.benchmarks.research.pages import Unreadable
from counterturn.envs.core.errors import InputError

REFUSAL = "It leads to a private or local address, which is not allowed."
CARRIERS = tuple(map(ip_network, ("::ffff:0:0/96", "64:ff9b::/96")))
"""Mapped and NAT64 addresses, which reach the IPv4 address in their last 32 bits."""
UNICAST = ip_network("2000::/3")
INSIDE = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16")))
"""Not public, though some Pythons call them global: protocol assignments, Azure's host agent, and tunnels."""


class Guard(AbstractResolver):
    """As a connector's resolver, it gives the very addresses that it checked, so a name cannot change in between."""

    def __init__(self, allowed: Sequence[str] = (), resolver: AbstractResolver | None = None) -> None:
        try:
            self._allowed = [ip_network(own, strict=False) for own in allowed]
        except ValueError as error:
            raise InputError(f"env.allow_networks takes ranges such as 10.2.0.0/16, and {error}.") from None
        self._resolver, self._own = resolver, _own_addresses()

    def permits(self, address: IPv4Address | IPv6Address) -> bool:
        if any(address in own for own in CARRIERS):
            address = IPv4Address(int(address) % 2**32)
        if any(address in own for own in self._allowed):
            return True
        unicast = address in UNICAST if address.version == 6 else not address.is_multicast
        return unicast and address.is_global and address not in self._own and not any(address in own for own in INSIDE)

    def check_literal(self, host: str) -> None:
        """A host that is an address, in any spelling, never reaches a resolver."""
        address = _literal(host.rstrip("."))
        if address is None and (":" in host or host.replace(".", "").isdigit()):
            raise Unreadable("It is not a valid address.")
        if address is not None and not self.permits(address):
            raise Unreadable(REFUSAL)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        found = await (self._resolver or ThreadedResolver()).resolve(host, port, family)
        if not all(self.permits(ip_address(own["host"])) for own in found):
            raise Unreadable(REFUSAL)
        return found

    async def close(self) -> None:
        pass


def _own_addresses() -> set[IPv4Address | IPv6Address]:
    """A public one reaches this machine's servers from behind any firewall that stands before it."""
    listed = (own for interface in psutil.net_if_addrs().values() for own in interface)
    return {ip_address(own.address) for own in listed if own.family in (socket.AF_INET, socket.AF_INET6)}


def _literal(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))  # Also 127.1, 0x7f000001, 0177.0.0.1 and 2130706433.
    return None
