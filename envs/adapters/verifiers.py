"""Adapts a taskset of the `verifiers` library, which runs in a subprocess.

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
    """Checks the keys, and forwards each call to a `verifiers_episode.Episodes` in a subprocess that it owns."""

    python: Path | None = None
    """The taskset runs under the interpreter at this path, which must have verifiers. The default is Counterturn's."""

    def __post_init__(self) -> None:
        require(bool(self.taskset) != bool(self.file), "env.name=verifiers needs either env.taskset or env.file.")
        require(not self.file or self.file.is_file(), f"There is no file env.file={self.file}.")
        require(self.limit >= 1, "env.limit must be at least 1.")
        keys = {key.name: getattr(self, key.name) for key in dataclasses.fields(Keys)}
        Remote.__init__(self, str(self.python or sys.executable), PLAYED, keys)
