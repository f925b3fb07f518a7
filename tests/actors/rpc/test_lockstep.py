import asyncio
import random
from functools import partial

import pytest

from counterturn.actors.rpc.callers import DirectCaller, LockstepCaller


@pytest.mark.parametrize("seed", range(5))
def test_lockstep_batches_of_nested_jobs_do_not_depend_on_timing(seed):
    rng, batches = random.Random(seed), []

    async def dawdle():
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)

    async def echo(items):
        batches.append(items)
        return items

    async def episode(name, turns, caller):
        for _ in range(turns):
            await dawdle()
            assert await caller.call(echo, name) == name
        await dawdle()
        return name

    async def group(name, lengths, caller):
        jobs = [partial(episode, f"{name}{index}", turns) for index, turns in enumerate(lengths)]
        names = await caller.gather(jobs)
        assert await caller.gather([]) == []
        await episode(name, 1, caller)
        await caller.gather(jobs[:1])
        return names

    groups = [partial(group, "a", [1, 0]), partial(group, "b", [1, 3])]
    assert asyncio.run(asyncio.wait_for(LockstepCaller().gather(groups), 60)) == [["a0", "a1"], ["b0", "b1"]]
    assert batches == [["a0", "b0", "b1"], ["a", "b1"], ["a0", "b1"], ["b"], ["b0"]]


@pytest.mark.parametrize("kind", [DirectCaller, LockstepCaller])
def test_an_error_among_the_results_is_raised_in_its_own_job_only(kind):
    async def invert(numbers):
        return [1 / number if number else ZeroDivisionError() for number in numbers]

    async def job(number, caller):
        try:
            return await caller.call(invert, number)
        except ZeroDivisionError:
            return None

    assert asyncio.run(kind().gather([partial(job, number) for number in (2, 0, 4)])) == [0.5, None, 0.25]
