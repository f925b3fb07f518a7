"""Which tasks are no longer played, because they kill their actors or always fail."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

logger = logging.getLogger(__name__)

SET_ASIDE = "The task has been set aside."
STRIKES = 3


@dataclass
class TaskQuarantine:
    set_aside: dict[int, str] = field(default_factory=dict)
    """The reason, by task."""
    deaths: dict[int, int] = field(default_factory=dict)
    """In how many batches in a row an actor died under each task."""
    failures: dict[int, int] = field(default_factory=dict)
    """In how many batches in a row all its episodes failed."""

    @classmethod
    def restored(cls, state: Mapping[str, Mapping[str, Any]]) -> Self:
        """From `vars`, after JSON has made text of the tasks."""
        return cls(**{name: {int(task): value for task, value in own.items()} for name, own in state.items()})

    def put_aside(self, task: int, reason: str) -> None:
        if task not in self.set_aside:
            self.set_aside[task] = reason
            logger.warning(f"Task {task} is set aside for the rest of the run: {reason}.")

    def suspects(self, task: int) -> bool:
        return self.deaths.get(task, 0) >= STRIKES - 1

    def note_deaths(self, died: Mapping[int, bool]) -> None:
        _strike(self.deaths, died)

    def note_failures(self, causes: Mapping[int, str | None]) -> None:
        """Why all of each task's episodes failed, or None. Where every task failed, the fault is not theirs."""
        if all(causes.values()):
            return
        _strike(self.failures, causes)
        for task, cause in causes.items():
            if cause and self.failures[task] >= STRIKES:
                self.put_aside(task, f"all its episodes failed {STRIKES} times in a row ({cause.splitlines()[-1]})")


def _strike(counts: dict[int, int], struck: Mapping[int, object]) -> None:
    for task, own in struck.items():
        if own:
            counts[task] = counts.get(task, 0) + 1
        else:
            counts.pop(task, None)
