"""Serves an environment in the subprocess of a `Remote`. It needs only the standard library of Python 3.10."""

import asyncio
import base64
import dataclasses
import enum
import inspect
import json
import os
import queue
import signal
import socket
import threading
import types
import typing
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import HelperError, InputError
from counterturn.envs.core.faults import is_infrastructure
from counterturn.envs.core.llm import LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL, Environment, Start, Step
from counterturn.envs.core.reads import RECORDING, start_recording
from counterturn.envs.hosting.plugins import ENVIRONMENTS, find_class
from counterturn.envs.hosting.results import checked, fields_of
from counterturn.envs.hosting.stacks import frames_of_task, frames_of_thread, users_places
from counterturn.envs.hosting.tracebacks import cause_of, explained
from counterturn.envs.hosting.writes import VARIABLE, report_writes

PLAIN = {kind.__name__: kind for kind in (str, int, float, bool, Path, list, tuple)}
"""The types of keys that the other side checks."""
BYTES = "counterturn:base64"
"""The one key of a JSON object that stands for an image."""
WHERE = b"?\n"
"""The request for the line that the environment stands at, which is answered even while a call blocks."""


def _kind(hint: Any) -> Any:
    """Returns a field's type, without its `| None` and its items' types."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kinds = [member for member in typing.get_args(hint) if member is not type(None)]
        return _kind(kinds[0]) if len(kinds) == 1 else Any
    return typing.get_origin(hint) or hint


def _keys(kind: type) -> dict[str, Any]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields if field.init}


def _plain_type(hint: Any) -> list[str]:
    """Returns the names of a type and of its items' type, each empty unless it is in `PLAIN`."""
    items = {item for item in typing.get_args(hint) if item is not ...}
    kinds = [_kind(hint), items.pop() if len(items) == 1 else Any]
    return [kind.__name__ if kind in PLAIN.values() else "" for kind in kinds]


def _typed(kind: Any, value: Any) -> Any:
    """Turns a JSON value back into the path, tuple or enum that its field expects."""
    converts = kind in (Path, tuple) or (isinstance(kind, type) and issubclass(kind, enum.Enum))
    return kind(value) if converts and value is not None else value


def _as_json(value: object) -> dict[str, str]:
    if not isinstance(value, bytes):
        raise TypeError(f"{value!r:.80} is not JSON data.")
    return {BYTES: base64.b64encode(value).decode()}


def from_json(value: dict[str, Any]) -> Any:
    """Decodes the JSON object that stands for an image's bytes, and returns any other as it is."""
    return base64.b64decode(value[BYTES]) if BYTES in value else value


class _Child:
    """Owns the subprocess's environment, which it builds from the first request, and its event loop."""

    def __init__(self) -> None:
        self._environment: Environment | None = None
        report_writes(os.environ.get(VARIABLE))
        self._reads = start_recording()
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def whereabouts(self) -> str:
        tasks = map(frames_of_task, asyncio.all_tasks(self._loop))
        return users_places([frames_of_thread(threading.main_thread().ident), *tasks])

    def answer(self, request: dict[str, Any]) -> Any:
        method = request["method"]
        if "name" in request:
            kind = find_class(request["name"], ENVIRONMENTS, Environment)
            keys = _keys(kind)
            if method == "keys":
                return {key: _plain_type(hint) for key, hint in keys.items()}
            self._environment = kind(
                **{key: _typed(_kind(keys[key]), value) for key, value in request["options"].items()}
            )
        if method == "reads":
            return [list(paths) for paths in vars(self._reads).values()]
        if method == "step":  # Only what is read at the start ties a run to its data.
            RECORDING.set(None)
        if method == "close" and not self._environment:
            return None
        if "line" in request:
            setattr(self._environment, LLM_CHANNEL, LLMChannel(**request["line"]))
        member = getattr(self._environment, method)
        result = member(*request["arguments"]) if callable(member) else member
        result = checked(method, self._loop.run_until_complete(result) if inspect.isawaitable(result) else result)
        if method in ("tasks", "helper_roles"):
            return list(map(int if method == "tasks" else str, result))
        if method == "rank":
            return list(map(fields_of, result))
        if isinstance(result, Start | Step):
            return fields_of(result)
        return None if method in ("close", "restore") else result


def error_report(error: BaseException) -> dict[str, Any]:
    """Returns an error as JSON data, from which `remote.raise_reported` raises one that ends the episode alike."""
    ours = isinstance(error, InputError | HelperError)
    kind = type(error).__name__ if ours else "RunError" if is_infrastructure(error) else "EnvironmentCrash"
    return {"error": explained(error) if ours else cause_of(error), "kind": kind}


def serve(descriptor: int) -> None:
    """Answers requests on a socket, one line of JSON each. When the socket closes, it kills its process group."""
    os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=descriptor)
    child = _Child()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """Reads requests on a thread, so that the sandbox's death is noticed during a step too."""
        try:
            for line in connection.makefile("rb"):
                if line == WHERE:
                    connection.sendall(json.dumps({"where": child.whereabouts()}).encode() + b"\n")
                else:
                    requests.put(line)
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            reply = json.dumps({"result": child.answer(json.loads(requests.get()))}, default=_as_json)
        except BaseException as error:  # No signal of the terminal reaches this process, so any of them is the code's.
            reply = json.dumps(error_report(error))
        connection.sendall(reply.encode() + b"\n")
