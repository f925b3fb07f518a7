"""Hosts agents in a real sandbox in this process, with a function of the messages in place of the policy."""

import asyncio
import json
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil

from counterturn.actors.rollout.episode import play_episode
from counterturn.actors.rpc.callers import call_directly
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.envs import Turn
from counterturn.envs.agent.process.launcher import ForkServer, Source
from counterturn.envs.hosting.plugins import Plugin


@contextmanager
def imported_once(file):
    """Keeps the fork server of an agent's file alive, so that the block's sandboxes do not each import it."""
    server = ForkServer.acquire(Source("", file and str(Path(file).resolve()), "", None))
    try:
        asyncio.run(server.loaded())
        yield server
    finally:
        asyncio.run(server.release())


def logged(path):
    """Returns the processes that still exist, of those whose ids are in a file."""
    found = []
    for pid in path.read_text().split():
        with suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(int(pid)))
    return found


async def expire_at(words, sandbox, episode):
    """Lets the deadline of an episode's step pass, once its agent stands where the words say."""
    agent = sandbox._playing[episode][1].environment
    async with asyncio.timeout(120):
        while words not in await agent.whereabouts():
            await asyncio.sleep(0.01)
    sandbox._deadlines[episode].reschedule(asyncio.get_running_loop().time())


async def echo(messages):
    return messages[-1]["content"]


@asynccontextmanager
async def hosted(folder, tasks, /, deadline=300, **keys):
    """Yields a function that plays the task of a number, whose `sandbox` is the one that it plays in."""
    (data := folder / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    plugin = Plugin("agent", {"data": data, "forfeit": -1} | keys)
    await (sandbox := Sandbox()).start(SandboxOptions({"": plugin}, deadline))

    def ask(call):
        return call_directly(sandbox.run, call)

    async def play(task, policy=echo, turns=20):
        async def player(episode):
            return Turn(message={"role": "assistant", "content": await policy(episode.shown().messages)})

        return await play_episode(str(task), task, 0, EpisodeContext(), player, ask, turns)

    play.sandbox = sandbox
    try:
        yield play
    finally:
        await sandbox.close()


def played(folder, tasks, /, policy=echo, turns=20, **keys):
    """Plays all the tasks at once, and returns their episodes."""

    async def run():
        async with hosted(folder, tasks, **keys) as play:
            return await asyncio.gather(*(play(task, policy, turns) for task in range(len(tasks))))

    return asyncio.run(run())
