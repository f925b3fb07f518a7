"""Tells faults of the infrastructure from the errors that a policy's reply can cause in an environment."""

import errno
import socket
import threading
from collections.abc import Iterator

from counterturn.envs.core.errors import RunError, Terminated, UnusableReply

UNAVAILABLE = (429, 502, 503, 504, 529)
"""The HTTP statuses of a server that is down or overloaded, whatever it was sent."""
OF_THE_MACHINE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
OF_AN_API = {"APIConnectionError", "InternalServerError", "AuthenticationError", "PermissionDeniedError"}
OF_HTTPX = {"ConnectTimeout", "PoolTimeout", "ReadError", "RemoteProtocolError"}
OF_CLIENTS = {
    "openai": OF_AN_API,
    "anthropic": OF_AN_API,
    "httpx": OF_HTTPX,
    "httpx2": OF_HTTPX,
    "requests": {"ConnectTimeout"},
    "aiohttp": {"ConnectionTimeoutError", "ServerDisconnectedError"},
}
"""The errors that mean an outage and stem from no `ConnectionError`, by client package.

A reply may crash or stall a tool's server, but not an LLM's API. So a time-out, HTTP 500 and a refused key count only
for the clients of such APIs.
"""


class EnvironmentCrash(RunError):
    """An environment in another process raised or crashed, and the infrastructure is not at fault."""


class EnvironmentKilled(RunError):
    """The process of an environment was killed from outside, by an operator or for lack of memory."""


def is_infrastructure(error: BaseException) -> bool:
    """Says whether an error is a fault of the infrastructure, for which the policy must not be punished.

    HTTP clients and agent frameworks wrap errors in their own, so those that led to this one count too.
    """
    for link in chain_of(error):
        if isinstance(link, UnusableReply | EnvironmentCrash):
            return False
        if isinstance(link, RunError) or _is_outage(link):
            return True
    return False


def is_interrupt(error: BaseException) -> bool:
    """Says whether an error stands for Ctrl-C or SIGTERM, which Python raises on the main thread only."""
    return isinstance(error, KeyboardInterrupt | Terminated) and threading.current_thread() is threading.main_thread()


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yields an error, and then each error that led to it or that it groups."""
    waiting = [error]
    seen = set()
    while waiting:
        if id(link := waiting.pop()) not in seen:
            seen.add(id(link))
            yield link
            beneath = (link.__cause__ or link.__context__, *grouped(link))
            waiting += [inner for inner in beneath if isinstance(inner, BaseException)]


def grouped(error: BaseException) -> tuple[BaseException, ...]:
    """Returns the members of an exception group. Python 3.10 has no class for one, and libraries bring their own."""
    members = getattr(error, "exceptions", ())
    return members if isinstance(members, tuple) else ()


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # A policy can end the shell that it was given.
        return False
    if isinstance(error, socket.gaierror):  # A policy can also make up a host, which has another code.
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno in OF_THE_MACHINE):
        return True
    if any(kind.__name__ in OF_CLIENTS.get(kind.__module__.partition(".")[0], ()) for kind in type(error).__mro__):
        return True
    # aiohttp and urllib name it `status`. requests, httpx and openai keep it on the response.
    response = getattr(error, "response", None)
    return getattr(response, "status_code", getattr(error, "status", None)) in UNAVAILABLE
