"""Keeps groups in flight ahead of the learner, and forms each step's batch within the staleness bound."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from counterturn.cluster.runtime.batch import Batch, PlayedGroup

PlayGroups = Callable[[Sequence[int]], Coroutine[Any, Any, list[PlayedGroup]]]
"""Plays the groups with these numbers."""
SPARE_SHARE = 1 / 8
"""The share of a batch that is started in addition, so that a few slow groups do not leave the next batch short."""
REMEMBERED_BATCHES = 8
"""The usual rollout time is taken from the groups of this many batches."""
CHECKS_PER_ROLLOUT = 4
"""How often in a usual rollout's time a waiting step looks whether to start more groups."""
LEAST_SECONDS = 0.01
"""A shorter time counts as this one, which bounds ratios of times and how often a wait wakes up."""


@dataclass
class _Entry:
    """A group that has been started, with the step and the event loop's time at which it was."""

    step: int
    began: float
    played: PlayedGroup | None = None


class GroupQueue:
    """Owns the groups that have been started and not yet taken for training.

    With `max_lag` 0, a step's groups are played in one call, in order, so a run repeats exactly. Above 0, each group is
    a call of its own and a step takes the first that finish. These always hold:

    - Every group that is started is taken exactly once. None is dropped, so long episodes are not selected against.
    - A group that starts during step `s` is taken by step `s + max_lag`. A step waits for one particular group only
      when that group could not otherwise keep this bound.

    The queue runs only as far ahead as keeps the learner busy. A large `max_lag` therefore gives slow episodes time,
    without making every other episode stale.
    """

    def __init__(
        self, play: PlayGroups, numbers: Iterator[int], *, batch_size: int, max_lag: int, max_bytes: int, steps: int
    ) -> None:
        self._play = play
        self._numbers = numbers
        self._batch_size = batch_size
        self._max_lag = max_lag
        self._max_bytes = max_bytes
        self._steps = steps
        self._now = asyncio.get_running_loop().time
        self._entries: dict[int, _Entry] = {}
        """By the group's number, oldest first."""
        self._finished = 0
        """How many of them have finished."""
        self._calls: set[asyncio.Task[None]] = set()
        self._progress = asyncio.Event()
        self._error: Exception | None = None
        """The first error of a call, which `take` raises."""
        self._largest_batch = 0
        """Its size in bytes stands for the batches that are still being played."""
        self._rollout_seconds: deque[float] = deque(maxlen=REMEMBERED_BATCHES * batch_size)
        self._step_seconds = math.inf
        """How long the caller took between the last two batches."""
        self._last_taken = -math.inf

    async def take(self, step: int) -> Batch:
        """Returns the batch of `step`. The replicas must already hold the weights of the step before."""
        asked = self._now()
        self._step_seconds = max(LEAST_SECONDS, asked - self._last_taken)
        next_start = asked
        while len(chosen := self._choose(step)) < self._batch_size:
            if (now := self._now()) >= next_start:  # Groups become stragglers during a wait, which makes room for more.
                self._start_groups(step, next_batch=step, waited=now - asked)
                next_start = now + max(self._usual_seconds(), now - asked) / CHECKS_PER_ROLLOUT
            self._progress.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(next_start):
                    await self._progress.wait()

        batch = Batch([chosen[number] for number in sorted(chosen)])
        for number in chosen:
            del self._entries[number]
        self._finished -= len(chosen)
        self._largest_batch = max(self._largest_batch, batch.total.counts["bytes"])
        self._last_taken = self._now()
        self._start_groups(step, next_batch=step + 1, waited=self._last_taken - asked)
        return batch

    def queued_bytes(self) -> int:
        """Returns the size of the groups that have finished and wait for the learner."""
        return sum(self._finished_bytes())

    def _choose(self, step: int) -> dict[int, PlayedGroup]:
        """Returns the oldest finished groups, up to a batch. It stops at a running group that cannot be passed over.

        A running group can be passed over if the later steps within its bound have room for it and all older ones.
        """
        if self._error:
            raise self._error
        if self._finished < self._batch_size:
            return {}
        chosen: dict[int, PlayedGroup] = {}
        passed_over = 0
        for number, entry in self._entries.items():
            if entry.played:
                chosen[number] = entry.played
            else:
                passed_over += 1
            later_places = (entry.step + self._max_lag - step) * self._batch_size
            if len(chosen) == self._batch_size or passed_over > later_places:
                break
        return chosen

    def _start_groups(self, step: int, next_batch: int, waited: float) -> None:
        """Starts as many groups as keep the learner busy, as far as the staleness bound and memory allow.

        In batches, it aims at ceil(usual rollout time / step time) + floor(`waited` / step time) + `SPARE_SHARE`,
        where `waited` is how long the learner has been idle in this step. Finished groups count toward that, and so do
        running ones, except stragglers that have already taken longer than usual.
        """
        usual, now = self._usual_seconds(), self._now()
        batches = max(1, math.ceil(usual / self._step_seconds)) + int(waited / self._step_seconds)
        wanted = math.ceil((batches + SPARE_SHARE) * self._batch_size)
        counted_on = sum(bool(entry.played) or now - entry.began <= usual for entry in self._entries.values())

        last_batch = min(self._steps, step + self._batches_ahead())
        room = (last_batch - next_batch + 1) * self._batch_size - len(self._entries)
        numbers = list(islice(self._numbers, max(0, min(room, wanted - counted_on))))
        self._entries |= {number: _Entry(step, now) for number in numbers}
        calls = [[number] for number in numbers] if self._max_lag else [numbers]
        for call in filter(None, calls):
            self._calls.add(task := asyncio.create_task(self._run(call)))
            task.add_done_callback(self._calls.discard)

    async def _run(self, numbers: Sequence[int]) -> None:
        try:
            for group in await self._play(numbers):
                entry = self._entries[group.request.id]
                entry.played = group
                self._finished += 1
                if group.stats.counts["failed"] < group.request.size:  # A failure says nothing of a rollout's time.
                    self._rollout_seconds.append(self._now() - entry.began)
        except Exception as error:
            self._error = self._error or error
        self._progress.set()

    def _usual_seconds(self) -> float:
        """Returns the time within which three of four recent groups have finished."""
        seconds = sorted(self._rollout_seconds) or [0]
        return max(LEAST_SECONDS, seconds[len(seconds) * 3 // 4])

    def _batches_ahead(self) -> int:
        """Returns how many batches may be queued behind the current one.

        The first groups to finish tend to be the smallest, so until a whole batch has been seen it is at most 1.
        """
        sizes = self._finished_bytes()
        batch_bytes = self._largest_batch or self._batch_size * max(sizes, default=0)
        if not batch_bytes or sum(sizes) > self._max_bytes:
            return 0
        ahead = min(self._max_lag, self._max_bytes // batch_bytes)
        return ahead if self._largest_batch else min(ahead, 1)

    def _finished_bytes(self) -> list[int]:
        return [entry.played.stats.counts["bytes"] for entry in self._entries.values() if entry.played]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Abandons the groups in flight. A resumed run plays them again."""
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
