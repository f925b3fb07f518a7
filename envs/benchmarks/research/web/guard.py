"""Blocks requests to this machine and its private networks (SSRF), whether the policy or a page chose the URL."""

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
"""IPv4-mapped and NAT64 addresses reach the IPv4 address in their last 32 bits."""
UNICAST = ip_network("2000::/3")
INSIDE = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16")))
"""These ranges are not public, though some Pythons say so: protocol assignments, Azure's host agent, and tunnels."""


class Guard(AbstractResolver):
    """Resolves host names for aiohttp, and refuses those with an address that is neither public nor allowed.

    The connector uses the very addresses that were checked, so DNS rebinding cannot change them in between.
    """

    def __init__(self, allowed: Sequence[str] = (), resolver: AbstractResolver | None = None) -> None:
        try:
            self._allowed = [ip_network(network, strict=False) for network in allowed]
        except ValueError as error:
            raise InputError(f"env.allow_networks takes ranges such as 10.2.0.0/16, and {error}.") from None
        self._resolver = resolver
        self._local = _local_addresses()

    def permits(self, address: IPv4Address | IPv6Address) -> bool:
        """Returns whether an address is in an allowed range, or is public and not one of this machine's."""
        if any(address in network for network in CARRIERS):
            address = IPv4Address(int(address) % 2**32)
        if any(address in network for network in self._allowed):
            return True
        unicast = address in UNICAST if address.version == 6 else not address.is_multicast
        return (
            unicast
            and address.is_global
            and address not in self._local
            and not any(address in network for network in INSIDE)
        )

    def check_literal(self, host: str) -> None:
        """Raises `Unreadable` if `host` is a forbidden or malformed IP address, in any spelling.

        Such a host never reaches a resolver, so it needs this check of its own.
        """
        address = _literal(host.rstrip("."))
        if address is None and (":" in host or host.replace(".", "").isdigit()):
            raise Unreadable("It is not a valid address.")
        if address is not None and not self.permits(address):
            raise Unreadable(REFUSAL)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        found = await (self._resolver or ThreadedResolver()).resolve(host, port, family)
        if not all(self.permits(ip_address(result["host"])) for result in found):
            raise Unreadable(REFUSAL)
        return found

    async def close(self) -> None:
        pass


def _local_addresses() -> set[IPv4Address | IPv6Address]:
    """Returns this machine's addresses. Even a public one would reach its servers from behind the firewall."""
    listed = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
    return {ip_address(entry.address) for entry in listed if entry.family in (socket.AF_INET, socket.AF_INET6)}


def _literal(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))  # Also 127.1, 0x7f000001, 0177.0.0.1 and 2130706433.
    return None
