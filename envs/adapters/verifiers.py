"""A taskset of verifiers, played in a process of its own.

Its graders must run on a main thread: elsewhere their time-outs raise, and `verify_boxed_math_answer` then scores every
answer as wrong.
"""

import dataclasses
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterturn.envs.errors import require
from counterturn.envs.remote import Remote

PLAYED = "counterturn.envs.adapters.verifiers_episode:Episodes"


@dataclass
class Keys:
    taskset: str = ""
    """The id of an installed taskset."""
    file: Path | None = None
    """A taskset's module, in place of an id."""
    options: dict[str, Any] = field(default_factory=dict)
    """What verifiers' own configuration has in `[env]`."""
    limit: int = 100_000
    """Tasks that are read, since a taskset may be endless."""
    max_turns: int = 50
    """After so many, verifiers ends the episode and scores it."""
    success_reward: float = 1.0
    replay_safe: bool = False


@dataclass
class Verifiers(Keys, Remote):  # type: ignore[misc]
    python: Path | None = None
    """An interpreter that has verifiers. By default, Counterturn's own."""

    def __post_init__(self) -> None:
        require(bool(self.taskset) != bool(self.file), "env.name=verifiers needs either env.taskset or env.file.")
        require(not self.file or self.file.is_file(), f"There is no file env.file={self.file}.")
        require(min(self.limit, self.max_turns) >= 1, "env.limit and env.max_turns must be at least 1.")
        keys = {own.name: getattr(self, own.name) for own in dataclasses.fields(Keys)}
        Remote.__init__(self, str(self.python or sys.executable), PLAYED, keys)
