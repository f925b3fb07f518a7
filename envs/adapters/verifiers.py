"""A taskset of verifiers, played in a process of its own.

Its graders must run on a main thread: elsewhere their time-outs raise, and `verify_boxed_math_answer` then scores every
answer as wrong.
"""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs.adapters.verifiers_keys import Keys
from counterturn.envs.core.errors import require
from counterturn.envs.hosting.remote import Remote

PLAYED = "counterturn.envs.adapters.verifiers_episode:Episodes"


@dataclass
class Verifiers(Keys, Remote):
    python: Path | None = None
    """The path of an interpreter that has verifiers. By default, Counterturn's own."""

    def __post_init__(self) -> None:
        require(bool(self.taskset) != bool(self.file), "env.name=verifiers needs either env.taskset or env.file.")
        require(not self.file or self.file.is_file(), f"There is no file env.file={self.file}.")
        require(self.limit >= 1, "env.limit must be at least 1.")
        keys = {own.name: getattr(self, own.name) for own in dataclasses.fields(Keys)}
        Remote.__init__(self, str(self.python or sys.executable), PLAYED, keys)
