import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.rpc.registry import Endpoints
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.options.model import ModelOptions

from support.commands import GAMES


def handle(member):
    return SimpleNamespace(exchange=SimpleNamespace(remote=member.exchange))


def test_a_group_stays_with_one_replica_and_new_groups_avoid_a_busy_one(tiny):
    served, stuck = [set(), set()], asyncio.Event()

    def replica(number):
        async def generate(requests):
            served[number].update(request.episode.partition("/")[0] for request in requests)
            if "0" in served[number]:
                await stuck.wait()
            return [GenerationOutput(ids=[70], logprobs=[-1.0], first_version=0, last_version=0) for _ in requests]

        member = PoolActor()
        member.generate = generate
        member.begin()
        return handle(member)

    async def run():
        sandbox, worker = Sandbox(), Worker()
        await sandbox.start(SandboxOptions({"": Plugin(f"{GAMES}:Tail", {"shortest": 3, "longest": 3})}))
        pools = {"replicas": {"0": replica(0), "1": replica(1)}, "sandboxes": {"0": handle(sandbox)}}
        await worker.start(ModelOptions(path=tiny), lockstep=False)
        await worker.use(Endpoints(1, pools))

        def play(number):
            request = GroupRequest(id=number, task=0, seed=0, sampling_seed=number, size=3)
            return worker.play([request], RolloutParams(max_tokens=1, max_turns=5, max_context=100), "first")

        slow = asyncio.create_task(play(0))
        await asyncio.sleep(0)
        for number in (1, 2, 3):
            await asyncio.wait_for(play(number), 60)
        stuck.set()
        await slow

    asyncio.run(run())
    assert served == [{"0"}, {"1", "2", "3"}]


class HeldReplica(PoolActor):
    """Records its calls, and answers none until it is released."""

    def __init__(self):
        self.calls = []
        self.released = asyncio.Event()
        self.begin()

    async def generate(self, requests):
        self.calls.append(requests)
        await self.released.wait()
        return [GenerationOutput(ids=[70], logprobs=[-1.0], first_version=0, last_version=0) for _ in requests]


async def start_worker(model, replicas, sandboxes, *, lockstep=False):
    for sandbox in sandboxes:
        await sandbox.start(SandboxOptions({"": Plugin(f"{GAMES}:Tail", {"shortest": 3, "longest": 3})}))
    pools = {"replicas": replicas, "sandboxes": sandboxes}
    handles = {pool: {str(i): handle(actor) for i, actor in enumerate(actors)} for pool, actors in pools.items()}
    worker = Worker()
    await worker.start(ModelOptions(path=model), lockstep)
    await worker.use(Endpoints(1, handles))
    return worker


def start_groups(worker, numbers, name):
    requests = [GroupRequest(id=number, task=0, seed=0, sampling_seed=number, size=3) for number in numbers]
    return asyncio.create_task(worker.play(requests, RolloutParams(max_tokens=1, max_turns=5, max_context=100), name))


async def until_called(replicas, calls):
    async with asyncio.timeout(60):
        while sum(len(replica.calls) for replica in replicas) < calls:
            await asyncio.sleep(0.01)


def test_one_call_for_each_group_spreads_evenly_and_can_be_abandoned_alone(tiny):
    async def run():
        replicas, sandboxes = [HeldReplica(), HeldReplica()], [Sandbox() for _ in range(4)]
        worker = await start_worker(tiny, replicas, sandboxes)
        plays = [start_groups(worker, [number], f"call-{number}") for number in range(8)]
        await until_called(replicas, 24)
        assert [len(replica.calls) for replica in replicas] == [12, 12]
        assert [len(sandbox._playing) for sandbox in sandboxes] == [6] * 4
        for sandbox in sandboxes:
            await sandbox.abandon("call-5")
        for replica in replicas:
            replica.released.set()
        results = await asyncio.wait_for(asyncio.gather(*plays), 60)
        assert [stats.counts["failed"] for (stats,), _ in results] == [0, 0, 0, 0, 0, 3, 0, 0]
        assert not any(sandbox._playing for sandbox in sandboxes)
        assert worker.playing == Counter()

    asyncio.run(run())


@pytest.mark.parametrize("lockstep", [False, True])
def test_requests_come_as_ordered_lists_in_lockstep_and_are_mergeable_otherwise(tiny, lockstep):
    async def run():
        replica = HeldReplica()
        replica.released.set()
        worker = await start_worker(tiny, [replica], [Sandbox()], lockstep=lockstep)
        group_stats, *_ = await asyncio.wait_for(start_groups(worker, [2, 1], "call"), 60)
        assert [stats.groups[0] for stats in group_stats] == [2, 1]
        return replica.calls

    calls = asyncio.run(run())
    assert {request.mergeable for call in calls for request in call} == {not lockstep}
    names = [f"{group}/{index}/call" for group in (1, 2) for index in range(3)]
    if lockstep:
        assert [[request.episode for request in call] for call in calls] == [names] * 3
    else:
        assert sorted(request.episode for (request,) in calls) == sorted(names * 3)
