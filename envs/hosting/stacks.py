"""Finds the line of a user's code at which a thread or a task stands, to name a call that does not return."""

import asyncio
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from counterturn.envs.hosting.tracebacks import is_users

MOST_PLACES = 3


def frames_of_thread(thread: int | None) -> list[FrameType]:
    """Returns the frames of the thread with this id, from the outermost on."""
    top = sys._current_frames().get(thread or 0)
    return [frame for frame, _ in traceback.walk_stack(top)][::-1] if top else []


def frames_of_task(task: asyncio.Task[Any]) -> list[FrameType]:
    """Returns the frames of the coroutines that a task awaits, from the outermost on."""
    frames = []
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append(frame)
        awaited = awaited.cr_await
    return frames


def users_places(stacks: Iterable[list[FrameType]]) -> str:
    """Returns a sentence that names the innermost line of the user's code in each stack, or "" if none has any."""
    innermost = (next(filter(is_users, reversed(stack)), None) for stack in stacks)
    places = list(dict.fromkeys(_place(frame) for frame in innermost if frame))
    return f"It was at {', and at '.join(places[:MOST_PLACES])}." if places else ""


def _place(frame: FrameType) -> str:
    file = frame.f_code.co_filename
    line = frame.f_lineno or frame.f_code.co_firstlineno
    return f"{file}, line {line}, in {frame.f_code.co_name}: `{linecache.getline(file, line).strip():.200}`"
