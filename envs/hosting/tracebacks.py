"""Tells the errors of a user's code from ours, and gives their traceback without the frames that led to their code."""

import inspect
import itertools
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.faults import grouped

PROTOCOLS = {"counterturn.envs.core.protocol", "counterturn.credit.core.protocol"}
INSTALLED = {"site-packages", "dist-packages"}
IMPORTING = {"counterturn.envs.hosting.user_code", "importlib._bootstrap", "importlib._bootstrap_external"}
RESULTS = "counterturn.envs.hosting.results"
LONGEST_CAUSE = 20_000
"""The most characters of a cause. An exception's message can be as long as a web page."""


def users_traceback(error: BaseException) -> str:
    """Returns the traceback from the first frame of the user's code on, or "" if it never passed through that code."""
    report = traceback.TracebackException.from_exception(error)
    return "".join(report.format()).strip() if _trim(report, error) else ""


def cause_of(error: BaseException) -> str:
    """Returns why an episode failed or was forfeited, as text of bounded length that UTF-8 can hold."""
    if isinstance(error, InputError | RunError):
        cause = str(error) or type(error).__name__
    else:
        cause = _users_fault(error) or "".join(traceback.format_exception(error, limit=-3)).strip()
    if len(cause) > LONGEST_CAUSE:
        cause = f"{cause[: LONGEST_CAUSE // 2]} [...] {cause[-LONGEST_CAUSE // 2 :]}"
    return cause.encode(errors="backslashreplace").decode()


def kind_of(cause: str) -> str:
    """Returns what the causes of one bug have in common, though their messages may quote the policy or the task.

    For a traceback, that is the line that raised and the exception's type. For a message, it is the opening words.
    """
    place = kind = ""
    for line in cause.splitlines():
        line = re.sub(r"^ +\| ", "", line)  # The margin of an exception group.
        if frame := re.match(r' +File (".*", line \d+)', line):
            place = frame[1]
        elif place and (name := re.match(r"[\w.<>]+", line)):
            place, kind = "", f"{place} {name[0]}"
    return kind or re.sub(r"\d+", "0", cause.partition(": ")[0])[:60]


def explained(error: BaseException) -> str:
    """Returns the message to show for an error, or "" for a bug of ours, which needs its whole traceback."""
    if not isinstance(error, InputError | RunError):
        return _users_fault(error) and f"Your code failed.\n{_users_fault(error)}"
    # An error of ours that their code ran into is clear by itself. One raised outside their code may wrap theirs.
    stands_for = error.__cause__ and not any(map(is_users, _frames(error))) and users_traceback(error.__cause__)
    return f"{error}\n{stands_for}" if stands_for and stands_for not in str(error) else str(error)


@contextmanager
def users_errors() -> Iterator[None]:
    """Turns an error in the user's code into a `RunError` whose message holds their traceback.

    An actor needs this, since an error leaves its process with no frames, and perhaps with no class.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError) or not (message := explained(error)):
            raise
        raise RunError(message) from None


def _users_fault(error: BaseException) -> str:
    if any(_module(frame) == RESULTS for frame in _frames(error)):
        return f"What the environment returned cannot be used: {error}"
    return users_traceback(error)


def _trim(report: traceback.TracebackException, error: BaseException) -> bool:
    """Cuts the report down to the user's frames, and returns whether the error, or one that caused it, is theirs."""
    frames = _frames(error)
    first = next((index for index, frame in enumerate(frames) if is_users(frame)), len(frames))
    shown = [index >= first and _module(frame) not in IMPORTING for index, frame in enumerate(frames)]
    report.stack[:] = itertools.compress(report.stack, shown)
    found = bool(report.stack) or (isinstance(error, SyntaxError) and is_users_file(error.filename or ""))
    if report.__context__ and error.__context__:
        _trim(report.__context__, error.__context__)
    causes = [(report.__cause__, error.__cause__)]
    causes += zip(getattr(report, "exceptions", None) or (), grouped(error), strict=False)
    caused = [_trim(part, cause) for part, cause in causes if part and cause]
    return found or any(caused)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).startswith("counterturn.")


def is_users(frame: FrameType) -> bool:
    """Returns whether a frame runs the user's code.

    An installed package is a library, except in the methods of an environment or a credit method.
    """
    bases = {base.__module__ for base in inspect.getmro(type(frame.f_locals.get("self")))}
    return not _is_ours(frame) and bool(bases & PROTOCOLS or is_users_file(frame.f_code.co_filename))


def is_users_file(name: str) -> bool:
    """Returns whether a path is that of a Python file outside the standard library and the installed packages."""
    path = Path(name)
    library = INSTALLED & set(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))
    return path.is_absolute() and path.suffix == ".py" and not library
