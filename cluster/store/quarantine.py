"""Tracks the tasks that a run no longer rolls out, because they kill their actors or always fail."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

logger = logging.getLogger(__name__)

SET_ASIDE = "The task has been set aside."
STRIKES = 3


@dataclass
class TaskQuarantine:
    """The quarantined tasks, and the strikes against the others. Checkpoints store it under the key `poison`."""

    set_aside: dict[int, str] = field(default_factory=dict)
    """The reason for each quarantined task."""
    deaths: dict[int, int] = field(default_factory=dict)
    """For each task, the number of its batches in a row in which an actor died while running it."""
    failures: dict[int, int] = field(default_factory=dict)
    """For each task, the number of its batches in a row in which all its episodes failed."""

    @classmethod
    def restored(cls, state: Mapping[str, Mapping[str, Any]]) -> Self:
        """Rebuilds a quarantine from its `vars` as read from JSON, where the task numbers have become strings."""
        return cls(**{name: {int(task): value for task, value in by_task.items()} for name, by_task in state.items()})

    def add_task(self, task: int, reason: str) -> None:
        """Quarantines a task for the rest of the run, and warns the first time."""
        if task not in self.set_aside:
            self.set_aside[task] = reason
            logger.warning(f"Task {task} is set aside for the rest of the run: {reason}.")

    def suspects(self, task: int) -> bool:
        """Returns whether one more actor death would be the task's last strike."""
        return self.deaths.get(task, 0) >= STRIKES - 1

    def note_deaths(self, died: Mapping[int, bool]) -> None:
        """Adds a strike for each task during which an actor died, and clears the strikes of the others given."""
        _strike(self.deaths, died)

    def note_failures(self, causes: Mapping[int, str | None]) -> None:
        """Adds a strike for each task whose episodes all failed, and quarantines it at `STRIKES` in a row.

        `causes` gives the reason for each such task, and None for the others. If every task failed, the fault is not
        theirs and nothing is counted.
        """
        if all(causes.values()):
            return
        _strike(self.failures, causes)
        for task, cause in causes.items():
            if cause and self.failures[task] >= STRIKES:
                self.add_task(task, f"all its episodes failed {STRIKES} times in a row ({cause.splitlines()[-1]})")


def _strike(counts: dict[int, int], struck: Mapping[int, object]) -> None:
    for task, is_struck in struck.items():
        if is_struck:
            counts[task] = counts.get(task, 0) + 1
        else:
            counts.pop(task, None)
