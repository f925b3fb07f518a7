"""Defines how the mirror and the trackers hear of changes to a run's folder."""

from collections.abc import Sequence
from typing import Any


class RunObserver:
    """Is told of each change after it has been written. Training waits for these methods, so they must be quick."""

    def recorded(self, row: dict[str, Any]) -> None:
        """Takes a new row of metrics, or more metrics for the last row's step."""

    def rewound(self, rows: Sequence[dict[str, Any]]) -> None:
        """Takes all the rows that remain after the run has gone back to its last checkpoint."""

    def saved(self) -> None:
        """Notes that there is a new checkpoint."""
