"""Reads a table as labelled rows, in splits that hold each label equally often."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from counterturn.envs.core.errors import require, suggest
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.records import choose_columns
from counterturn.envs.data.splits import split_by_content
from counterturn.envs.data.table import read_table

MOST_LABELS = 20
SMOOTHING = 5
"""The classifier adds this to each value's count, so that a rare value is weak evidence."""


def spaced(name: str) -> str:
    """Returns a column's name with spaces between its words, which copies of one table join with `_`, `-` or `.`."""
    return re.sub(r"[_.-]+", " ", name)


class LabelledRows:
    """Holds each row's fields and label, the tasks of each split, and the value counts of the training split."""

    def __init__(self, data: Path, target: str, columns: Sequence[str], labels: Sequence[str], holdout: float) -> None:
        table = read_table(data)
        names = [spaced(name) for name in table.columns]
        (label,) = choose_columns(names, [spaced(target)], data)
        shown = [place for place in choose_columns(names, [spaced(name) for name in columns], data) if place != label]
        require(shown, f"{data} has no column to ask for beside env.target={target}.")
        self.target = names[label]
        self.columns = [names[place] for place in shown]
        self.fields = [[row[place] for place in shown] for row in table.rows]
        self.labels = [row[label] for row in table.rows]

        present = sorted(set(self.labels) - {""})
        for choice in labels:
            require(
                choice in present, f"No row of {data} has the {self.target} {choice!r}. {suggest(choice, present):.500}"
            )
        self.choices = list(dict.fromkeys(labels)) or present
        require(
            2 <= len(self.choices) <= MOST_LABELS,
            f"The interview needs 2 to {MOST_LABELS} labels, and has {len(self.choices)} in {self.target} of {data}. "
            "Choose another env.target, or name some of its values in env.labels.",
        )

        identities = [derive_seed(*row) for row in table.rows]
        self.splits = {split: split_by_content(identities, split, holdout, table.splits) for split in ("train", "test")}
        for tasks in self.splits.values():
            # A repeated row is one task, and the order of the file decides nothing.
            distinct = {identities[task]: task for task in tasks}
            tasks[:] = self._balanced([task for _, task in sorted(distinct.items())])
        self._counts = Counter(
            (self.labels[task], column, value)
            for task in self.splits["train"]
            for column, value in zip(self.columns, self.fields[task], strict=True)
        )

    def likeliest_label(self, seen: Mapping[str, str]) -> str:
        """Returns the label that naive Bayes, fitted to the training split, gives a row with these fields."""

        def likelihood(label: str) -> float:
            return sum(math.log(self._counts[label, column, value] + SMOOTHING) for column, value in seen.items())

        return max(self.choices, key=likelihood)

    def _balanced(self, tasks: list[int]) -> list[int]:
        """Keeps as many tasks of each label as the rarest has, so that a constant answer earns no more than chance."""
        by_label = ([task for task in tasks if self.labels[task] == choice] for choice in self.choices)
        return [task for one_of_each in zip(*by_label, strict=False) for task in one_of_each]


@shared
def read_rows(
    data: Path, target: str, columns: tuple[str, ...], labels: tuple[str, ...], holdout: float
) -> LabelledRows:
    """Reads a table once for all instances in a process."""
    return LabelledRows(data, target, columns, labels, holdout)
