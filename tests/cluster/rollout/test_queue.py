"""The queue of groups, on an event loop whose clock jumps to the next timer, so that no test depends on real time."""

import asyncio
import itertools
import selectors
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.cluster.rollout.cohorts import Cohorts
from counterturn.cluster.rollout.queue import GroupQueue
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.learner.training.minibatches import REPLACEMENTS

GROUP_BYTES = 100


class JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None and self.now < 1e9, "The queue waits for nothing."
        self.now += timeout
        return []


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.selector = JumpingSelector()
        super().__init__(self.selector)

    def time(self):
        return self.selector.now


def simulate(seconds, *, max_lag, steps, batch_size=4, max_bytes=10**9, numbers=None):
    """Takes every batch, with a learner that needs 1 s a step. `seconds` gives each group's time by its number."""
    run = SimpleNamespace(step=0, calls=[], started={}, batches=[], waits=[], ahead=[])

    async def play(call):
        run.calls.append(list(call))
        run.started |= dict.fromkeys(call, run.step)
        await asyncio.sleep(max(map(seconds, call)))
        stats = RolloutStats(counts=Counter(bytes=GROUP_BYTES))
        return [PlayedGroup(SimpleNamespace(id=number, part="", size=1), None, stats) for number in call]

    async def train():
        now = asyncio.get_running_loop().time
        limits = {"batch_size": batch_size, "max_lag": max_lag, "max_bytes": max_bytes, "steps": steps}
        async with GroupQueue(play, numbers or itertools.count(), **limits) as queue:
            for run.step in range(1, steps + 1):
                began = now()
                run.batches.append([group.request.id for group in (await queue.take(run.step)).groups])
                run.waits.append(now() - began)
                await asyncio.sleep(1)
                run.ahead.append(len(run.started) - run.step * batch_size)

    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        runner.run(train())
    run.lags = {number: step - run.started[number] for step, batch in enumerate(run.batches, 1) for number in batch}
    return run


@settings(max_examples=200)
@given(
    times=st.lists(st.sampled_from([0, 0.1, 0.5, 1, 3, 10, 100]), min_size=1, max_size=30),
    max_lag=st.integers(0, 6),
    batch_size=st.integers(1, 5),
    max_bytes=st.sampled_from([0, 450, 10**9]),
    steps=st.integers(1, 15),
)
@pytest.mark.slow
def test_every_group_is_taken_once_and_within_the_staleness_bound(times, max_lag, batch_size, max_bytes, steps):
    limits = {"max_lag": max_lag, "steps": steps, "batch_size": batch_size, "max_bytes": max_bytes}
    run = simulate(lambda number: times[number % len(times)], **limits)
    everything = list(range(steps * batch_size))
    assert sorted(itertools.chain(*run.batches)) == everything
    assert list(itertools.chain(*run.calls)) == everything
    assert {len(batch) for batch in run.batches} == {batch_size}
    assert max(run.lags.values()) <= max_lag
    assert max(run.ahead) * GROUP_BYTES <= max_bytes


def test_a_synchronous_step_is_one_call_in_order():
    run = simulate(lambda number: 10 - number, max_lag=0, steps=2)
    assert run.calls == run.batches == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_faster_groups_overtake_a_slow_one_and_stay_fresh():
    run = simulate(lambda number: 9.5 if number == 5 else 0.5, max_lag=20, steps=30)
    assert run.lags.pop(5) == 10
    assert max(run.lags.values()) <= 2
    assert sum(run.waits[1:]) <= 0.5


def test_a_slow_group_is_waited_for_only_at_its_bound():
    run = simulate(lambda number: 50 if number == 5 else 0.5, max_lag=3, steps=10)
    assert run.lags[5] == 3
    assert [step for step, wait in enumerate(run.waits, 1) if wait > 1] == [run.started[5] + 3]


def test_rollouts_that_take_several_steps_run_that_far_ahead_and_no_further():
    run = simulate(lambda _: 3.5, max_lag=20, steps=40)
    assert sum(run.waits[10:]) == 0
    assert max(run.ahead[20:]) <= 5 * 4


@pytest.mark.parametrize(("max_lag", "max_bytes", "ahead"), [(0, 10_000, 0), (3, 10_000, 3), (3, 250, 2), (3, 0, 0)])
def test_rollouts_run_ahead_only_as_far_as_lag_and_bytes_allow(max_lag, max_bytes, ahead):
    assert max(simulate(lambda _: 20, max_lag=max_lag, steps=9, batch_size=1, max_bytes=max_bytes).ahead) == ahead


@pytest.mark.parametrize("max_lag", [0, 2])
def test_the_groups_that_a_checkpoint_left_pending_are_played_first(max_lag):
    run = simulate(lambda _: 0.5, max_lag=max_lag, steps=2, numbers=itertools.chain([3, 6], itertools.count(10)))
    assert run.batches == [[3, 6, 10, 11], [12, 13, 14, 15]]


def test_the_error_of_a_group_that_runs_ahead_ends_the_run():
    def seconds(number):
        if number == 6:
            raise LookupError("Planted.")
        return 0.5

    with pytest.raises(LookupError, match="Planted"):
        simulate(seconds, max_lag=2, steps=5)


def test_cohorts_are_the_batches_of_a_synchronous_run_and_hold_no_episodes():
    cohorts = Cohorts(itertools.chain([1], itertools.count(4)), size=2)

    def add(*ids):
        batch = Batch([PlayedGroup(SimpleNamespace(id=number), "episodes", RolloutStats()) for number in ids])
        return [[(group.request.id, group.payload) for group in one.groups] for one in cohorts.completed_by(batch)]

    assert add(4, 6, 4 + REPLACEMENTS) == []
    assert add(1, 5) == [[(4, None), (4 + REPLACEMENTS, None), (1, None)], [(6, None), (5, None)]]
