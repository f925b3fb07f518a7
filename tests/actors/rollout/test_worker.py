import asyncio
from types import SimpleNamespace

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.group import GroupRequest
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.rpc.registry import Endpoints
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.model.loading import ModelOptions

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
            order = GroupRequest(id=number, task=0, seed=0, sampling_seed=number, size=3)
            return worker.play([order], RolloutParams(max_tokens=1, max_turns=5, max_context=100), "first")

        slow = asyncio.create_task(play(0))
        await asyncio.sleep(0)
        for number in (1, 2, 3):
            await asyncio.wait_for(play(number), 60)
        stuck.set()
        await slow

    asyncio.run(run())
    assert served == [{"0"}, {"1", "2", "3"}]
