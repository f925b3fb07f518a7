"""Loads and calls an agent that is a Python function, whether plain or async, with or without a client."""

import asyncio
import functools
import importlib.util
import inspect
import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from counterturn.envs.agent.process.addresses import STAND_IN
from counterturn.envs.agent.process.tether import Tether
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.hosting.user_code import import_file


def call_function(file: str, name: str, task: dict[str, Any], tether: Tether) -> Any:
    """Calls the function of this name in the user's file, and returns its result."""
    function: Any = getattr(import_file(Path(file)), name, None)
    require(callable(function), f"{file} has no function {name}(task).")
    if not takes_client(function):
        require(_accepts(function, 1), f"{name} in {file} must take the task, and may take a client after it.")
    arguments = (task, _client(_is_async(function))) if takes_client(function) else (task,)
    result = function(*arguments)
    return _complete(result, tether) if inspect.isawaitable(result) else result


def takes_client(function: Any) -> bool:
    """Returns whether a function needs a second argument, or has one that is named `client`."""
    function = _decorated(function)
    if not _accepts(function, 2):
        return False
    return not _accepts(function, 1) or list(inspect.signature(function).parameters)[1:2] == ["client"]


def _decorated(function: Any) -> Any:
    """Returns the function inside a decorator that passes all arguments on and has not used `functools.wraps`."""
    while inspect.isfunction(function) and not function.__code__.co_argcount and not hasattr(function, "__wrapped__"):
        inner = [own for own in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(own)]
        if len(inner) != 1 or inner[0] is function:
            break
        function = inner[0]
    return function


def _accepts(function: Any, count: int) -> bool:
    with suppress(TypeError, ValueError):
        return inspect.signature(function).bind(*range(count)) is not None
    return False


def _is_async(function: Any) -> bool:
    """Returns whether a function is async, looking also behind decorators and into callable objects."""
    inner = inspect.unwrap(_decorated(function))
    return any(map(inspect.iscoroutinefunction, (function, inner, type(function).__call__)))


def _client(asynchronous: bool) -> object:
    """Returns an OpenAI client that waits for the policy as long as it takes."""
    if not importlib.util.find_spec("openai"):
        raise InputError("A function that takes a client needs openai: pip install 'counterturn[agent]'")
    import openai

    options: dict[str, Any] = {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": STAND_IN}
    options |= {"timeout": None, "max_retries": 0}
    if asynchronous:
        return openai.AsyncOpenAI(**options, http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=tls()))
    return openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(trust_env=False, verify=tls()))


@functools.cache
def tls() -> ssl.SSLContext:
    """Returns one shared TLS context. Each episode's client would otherwise read the system's certificates again."""
    return ssl.create_default_context()


def _complete(work: Awaitable[Any], tether: Tether) -> Any:
    """Runs an awaitable on a new event loop. It is asyncio's own, since uvloop connects without Python's sockets."""
    loop = tether.loop = asyncio.SelectorEventLoop()
    asyncio.set_event_loop(loop)
    task = asyncio.ensure_future(work, loop=loop)
    cancel: Callable[[], object] = task.cancel
    tether.stop = lambda: loop.call_soon_threadsafe(cancel)
    return loop.run_until_complete(task)
