"""A call of any environment that never returns is ended at the deadline, and its line is named."""

import asyncio
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EnvCall
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.user_code import import_file

from support.commands import here
from support.simulators import simulator

FILE = Path(__file__).parents[2] / "support" / "blockers.py"
BLOCKED = f"{FILE}, line 15, in look_up: `RELEASED.wait()`"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def blockers():
    module = import_file(FILE)
    module.RELEASED.clear()
    module.BLOCKING.clear()
    yield module
    module.RELEASED.set()


async def started(kind, *episodes, python="", owns_process=False):
    """Returns a sandbox that has reset these episodes, and whose calls have a short deadline from then on."""
    await (sandbox := Sandbox()).start(SandboxOptions({"": Plugin(f"{FILE}:{kind}", {}, python)}, 300))
    await sandbox.run([EnvCall(name, "reset", (0, 0)) for name in episodes])
    sandbox._options = replace(sandbox._options, deadline=3 if python else 1, owns_process=owns_process)
    return sandbox


async def step(sandbox, episode, text):
    return (await sandbox.run([EnvCall(episode, "step", ({"content": text},))]))[0]


@pytest.mark.parametrize(
    ("kind", "python", "text", "words"),
    [
        ("Plain", "", "block", BLOCKED),
        ("Async", "", "wait", "in step: `await asyncio.Event().wait()`"),
        ("Async", sys.executable, "block", BLOCKED),
    ],
    ids=["plain", "waiting", "subprocess"],
)
def test_a_step_that_never_returns_forfeits_and_is_named(blockers, kind, python, text, words):
    async def run():
        sandbox = await started(kind, "one", python=python)
        answer = await step(sandbox, "one", text)
        blockers.RELEASED.set()
        await sandbox.close()
        return answer

    answer = asyncio.run(run())
    assert answer.forfeits and "rollout.step_deadline" in answer.failure and words in answer.failure


@pytest.mark.parametrize("on_ray", [False, True])
def test_a_step_that_blocks_the_loop_is_blamed_alone_and_new_episodes_get_another_loop(blockers, on_ray):
    async def run():
        sandbox = await started("Async", "culprit", "beside", "later", owns_process=on_ray)
        blocking = asyncio.create_task(step(sandbox, "culprit", "block"))
        await asyncio.to_thread(blockers.BLOCKING.wait)
        held_up = [await step(sandbox, name, "win") for name in ("beside", "later")]
        culprit = await blocking
        sandbox._options = replace(sandbox._options, deadline=300, owns_process=False)
        await sandbox.run([EnvCall("new", "reset", (0, 0))])
        assert (await step(sandbox, "new", "win")).result.reward == 1 and sandbox.work["hung"]
        blockers.RELEASED.set()
        await sandbox.close()
        return culprit, held_up

    culprit, held_up = asyncio.run(run())
    assert culprit.forfeits and "It blocks the event loop" in culprit.failure and BLOCKED in culprit.failure
    for answer in held_up:
        assert isinstance(answer, ActorDied) if on_ray else not answer.forfeits and BLOCKED in answer.failure


@pytest.mark.parametrize("kind", ["Plain", "Async"])
def test_check_names_a_reset_that_never_returns(kind):
    result = here("check", "demo", f"env.name={FILE}:{kind}", "env.at_reset=true", "rollout.step_deadline=1")
    assert result.code == 1 and "line 15, in look_up: `RELEASED.wait()`" in " ".join(result.err.split())


def test_an_evaluation_of_a_url_outlasts_a_step_that_blocks_the_loop():
    replies = itertools.chain(["block"], itertools.repeat("win"))
    keys = [f"env.name={FILE}:Async", "model.name=served", "model.concurrency=1", "eval.episodes=3"]
    with simulator(lambda _: next(replies)) as server:
        result = here("eval", "demo", *keys, f"model.url={server.url}", "rollout.step_deadline=3", "--json")
    assert (result.json()["forfeited"], result.json()["failed"]) == (1, 0) and "in look_up" in result.err
