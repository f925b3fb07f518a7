"""Runs in the jail: makes each call, and writes a line for its result. It is passed as text, so it stands alone.

A line is a digest of the value. Two plain values have the same digest if they are equal in Python, so nothing that the
policy's code wrote has to be parsed outside, and its `__eq__` is never asked.
"""

import collections
import contextlib
import datetime
import decimal
import hashlib
import numbers
import os
import random
import signal
import sys
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

VALUE, NONE, RAISED, LIMIT = "value", "none", "raised", "limit"


class OutOfTime(BaseException):
    pass


def canonical(value: Any) -> str:
    if value is None or isinstance(value, str):
        return ascii(value if value is None else str.__str__(value))
    if isinstance(value, bytes | bytearray):
        return repr(bytes(value))
    package = type(value).__module__.partition(".")[0]
    if package == "numpy" and hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return canonical(plain)
    if isinstance(value, numbers.Rational | float | decimal.Decimal):
        return _number(value)
    if isinstance(value, complex):
        return f"{_number(value.real)}+{_number(value.imag)}j" if value.imag else _number(value.real)
    if isinstance(value, Mapping):
        return f"dict({','.join(sorted(map(canonical, value.items())))})"
    if isinstance(value, Set):
        return f"set({','.join(sorted(map(canonical, value)))})"
    for kind in (list, tuple, range, collections.deque, Iterator):
        if isinstance(value, kind):
            return f"{kind.__name__}({','.join(map(canonical, value))})"
    if isinstance(value, datetime.datetime):
        return f"datetime({(value.astimezone(datetime.timezone.utc) if value.tzinfo else value).isoformat()})"
    if package == "pandas" and hasattr(value, "to_dict"):
        return f"table({canonical(value.to_dict())})"
    if package == "answer" and hasattr(value, "__dict__"):
        fields = {name: own for name, own in vars(value).items() if not name.startswith("__")}
        return f"object({type(value).__name__!a},{canonical(fields)})"
    return f"other({value!r})"


def _number(value: Any) -> str:
    """1, 1.0 and True are one number. So are any two NaNs, or a reference that gives one would differ from itself."""
    try:
        return "{:x}/{:x}".format(*value.as_integer_ratio())
    except (ValueError, OverflowError):
        return str(float(value))


def outcome(code: str, call: str, seconds: float) -> str:
    """Each call gets a fresh module and the same random numbers."""
    module = sys.modules["answer"] = types.ModuleType("answer")
    random.seed(0)
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            exec(compile(code, "answer", "exec"), vars(module))
            value = eval(call, vars(module))
            text = canonical(value).encode(errors="backslashreplace")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except OutOfTime:
        return f"{LIMIT} time"
    except MemoryError:
        return f"{LIMIT} memory"
    except BaseException as error:
        return f"{RAISED} {type(error).__name__!a}"
    return NONE if value is None else f"{VALUE} {hashlib.sha256(text).hexdigest()}"


def _interrupt(number: int, frame: Any) -> None:
    raise OutOfTime


def main(request: dict[str, Any]) -> None:
    results = os.dup(1)
    os.dup2(2, 1)
    signal.signal(signal.SIGPROF, _interrupt)
    for call in request["calls"]:
        line = outcome(request["code"], call, request["seconds"])
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os.write(results, f"{line}\n".encode())
    os._exit(0)
