import asyncio
import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import pytest

from counterturn.actors.rpc.actor import ActorDied, PoolActor
from counterturn.actors.rpc.socket_client import SocketRpcClient


class Echo(PoolActor):
    def __init__(self):
        self.began, self.ended, self.released = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.begin()

    async def echo(self, value):
        return value

    async def refuse(self, _):
        raise KeyError("refused")

    async def lock(self, _):
        return threading.Lock()

    async def hold(self, _):
        self.began.set()
        try:
            await self.released.wait()
        finally:
            self.ended.set()


class Handle:
    """Stands for Ray. `lose` fails the pending call and leaves the socket open, as a dead actor's child would."""

    def __init__(self, elsewhere=False):
        self.actor, self.offers, self.exchanges = Echo(), [], []

        async def attach(path):
            self.offers.append(path)
            self.lost = asyncio.get_running_loop().create_future()
            self.serving = asyncio.create_task(self.actor.attach(path + "-elsewhere" * elsewhere))
            return await next(asyncio.as_completed([self.serving, self.lost]))

        def exchange(caller, calls):
            self.exchanges.append(calls)
            return self.actor.exchange(caller, calls)

        self.attach, self.exchange = SimpleNamespace(remote=attach), SimpleNamespace(remote=exchange)

    def lose(self):
        self.lost.set_exception(ActorDied("Ray says so."))


def run(scenario, **options):
    async def bounded():
        handle = Handle(**options)
        await asyncio.wait_for(scenario(SocketRpcClient(handle), handle), 60)
        return handle

    return asyncio.run(bounded())


async def talk(client, handle):
    held = asyncio.create_task(client.call("hold", None))
    values = [*range(50), b"x" * 2**22]
    assert await asyncio.gather(*(client.call("echo", value) for value in values)) == values
    with pytest.raises(RuntimeError, match="KeyError: 'refused'"):
        await client.call("refuse", None)
    assert not held.done()
    held.cancel()
    await handle.actor.ended.wait()


def test_an_actor_nearby_needs_one_ray_call_and_its_socket_leaves_no_file(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp())

    async def scenario(client, handle):
        await talk(client, handle)
        Path(tempfile.tempdir).rmdir()  # It is empty while the socket is still in use.

    handle = run(scenario)
    assert len(handle.offers) == 1
    assert not handle.exchanges


def test_an_actor_that_cannot_open_the_socket_is_asked_once_and_then_called_through_ray():
    handle = run(talk, elsewhere=True)
    assert len(handle.offers) == 1
    assert handle.exchanges


def test_an_actor_does_not_open_a_socket_in_another_users_folder(monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert run(talk).exchanges


def test_a_temporary_folder_too_deep_for_a_socket_leaves_the_calls_to_ray(tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    assert not run(talk).offers
    assert not list(deep.iterdir())


def test_a_death_fails_the_calls_in_flight_though_the_socket_stays_open_and_the_next_call_connects_anew():
    async def scenario(client, handle):
        held = asyncio.create_task(client.call("hold", None))
        await handle.actor.began.wait()
        handle.lose()
        with pytest.raises(ActorDied, match="Ray says so"):
            await held
        # The actor was only out of reach. Its call goes on, so a step that hangs still meets its deadline.
        await handle.serving
        assert not handle.actor.ended.is_set()
        handle.actor.released.set()
        assert await client.call("echo", 1) == 1

    assert len(run(scenario).offers) == 2


def test_an_actor_that_has_not_been_started_is_dead_until_it_is():
    async def scenario(client, handle):
        handle.actor._work = None
        with pytest.raises(ActorDied, match="restarted"):
            await client.call("echo", 1)
        handle.actor.begin()
        assert await client.call("echo", 1) == 1

    assert not run(scenario).exchanges


@pytest.mark.parametrize(("method", "argument"), [("echo", threading.Lock()), ("lock", None)])
def test_what_cannot_be_pickled_raises_and_does_not_hang(method, argument):
    async def scenario(client, _):
        with pytest.raises(TypeError, match="cannot pickle"):
            await client.call(method, argument)
        assert await client.call("echo", 1) == 1

    run(scenario)


def test_what_plain_pickle_refuses_travels_as_it_does_through_ray():
    @dataclass
    class Local:
        value: int

    async def scenario(client, _):
        assert (await client.call("echo", Local(3))).value == 3
        assert await client.call("echo", MappingProxyType({"value": 3})) == {"value": 3}

    run(scenario)
