import asyncio
import random
from types import SimpleNamespace

import pytest

from counterturn.actors.rpc.actor import ActorDied, PoolActor
from counterturn.actors.rpc.client import BatchedRpcClient


class Sleeper(PoolActor):
    async def nap(self, seconds):
        await (asyncio.Event().wait() if seconds is None else asyncio.sleep(abs(seconds)))
        if seconds < 0:
            raise KeyError("negative")
        return seconds


def connected(delay=lambda: 0):
    """Returns a client, the actor's instances (the last one serves), and the calls of each exchange."""
    instances, exchanges = [Sleeper()], []
    instances[0].begin()

    async def exchange(caller, calls):
        exchanges.append(calls)
        await asyncio.sleep(delay())
        results = await instances[-1].exchange(caller, calls)
        await asyncio.sleep(delay())
        return results

    return BatchedRpcClient(SimpleNamespace(exchange=SimpleNamespace(remote=exchange))), instances, exchanges


def test_calls_travel_together_and_one_that_never_ends_holds_up_no_other():
    async def run():
        client, _, exchanges = connected()
        stuck = asyncio.create_task(client.call("nap", None))
        calls = (client.call("nap", seconds) for seconds in [0] * 50 + [-0.01])
        *results, error = await asyncio.gather(*calls, return_exceptions=True)
        assert results == [0] * 50 and "KeyError: 'negative'" in str(error)
        assert len(exchanges[0]) == 52 and not stuck.done()

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(5))
def test_each_call_gets_its_own_result_however_the_messages_overtake_each_other(seed):
    rng = random.Random(seed)

    async def run():
        client, _, exchanges = connected(lambda: rng.random() * 0.02)

        async def caller():
            for seconds in [rng.random() * 0.02 for _ in range(6)]:
                assert await client.call("nap", seconds) == seconds

        await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(8))), 60)
        assert sum(map(len, exchanges)) == 48

    asyncio.run(run())


def test_a_call_that_is_given_up_ends_in_the_actor():
    async def run():
        (client, (actor,), _), began, ended = connected(), asyncio.Event(), asyncio.Event()

        async def hold(_):
            try:
                began.set()
                await asyncio.Event().wait()
            finally:
                ended.set()

        actor.hold = hold
        call = asyncio.create_task(client.call("hold", None))
        await began.wait()
        call.cancel()
        await asyncio.wait_for(ended.wait(), 60)
        assert await client.call("nap", 0) == 0

    asyncio.run(run())


@pytest.mark.parametrize("started", [False, True])
def test_a_restart_between_two_exchanges_is_a_loss(started):
    async def run():
        client, instances, _ = connected()
        stuck = asyncio.create_task(client.call("nap", None))
        await client.call("nap", 0)
        instances.append(Sleeper())
        if started:
            instances[-1].begin()
        with pytest.raises(ActorDied):
            await asyncio.wait_for(stuck, 60)

    asyncio.run(run())
