"""Regroups asynchronous batches by the order in which their groups started, so that failures are judged fairly."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.learner.training.minibatches import REPLACEMENTS


class Cohorts:
    """Collects groups into cohorts, which are the batches that a synchronous run would have had.

    Groups that fail tend to finish first, so they cluster in an asynchronous batch, whose share of failures then says
    little about the environment. A cohort is a fair sample of the tasks. `numbers` is the order in which groups start.
    """

    def __init__(self, numbers: Iterator[int], size: int) -> None:
        self._positions = enumerate(numbers)
        self._size = size
        self._cohort_of: dict[int, int] = {}
        self._members: defaultdict[int, list[PlayedGroup]] = defaultdict(list)

    def completed_by(self, batch: Batch) -> list[Batch]:
        """Adds a step's groups, and returns the cohorts that are now complete, without their episodes."""
        touched = set()
        for group in batch.groups:
            number = group.request.id % REPLACEMENTS  # A replacement joins the group that it replaces.
            while number not in self._cohort_of:
                position, started = next(self._positions)
                self._cohort_of[started] = position // self._size
            touched.add(self._cohort_of[number])
            self._members[self._cohort_of[number]].append(replace(group, payload=None))

        complete = []
        for cohort in sorted(touched):
            numbers = {group.request.id % REPLACEMENTS for group in self._members[cohort]}
            if len(numbers) == self._size:
                complete.append(Batch(self._members.pop(cohort)))
                for number in numbers:
                    del self._cohort_of[number]
        return complete
