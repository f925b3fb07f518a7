"""Implements `check --conformance`, which runs a recipe's environments and tests that they follow the protocol."""

import json
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import psutil

from counterturn.actors.rollout.branching import RecordedEpisode, rebuild, replay
from counterturn.actors.rollout.episode import Agent, Failed, Rollout, Stop, demonstrator, play_episode
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.actors.sandbox.overdue import Overdue
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.local_envs import LocalEnvs, open_envs
from counterturn.cluster.planning.plan import Plan
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.faults import EnvironmentCrash
from counterturn.envs.core.protocol import Message
from counterturn.envs.hosting.plugins import PROMPTS
from counterturn.envs.prompts.game import NONE_APPLIES
from counterturn.learner.chat.renderer import Chat

TEXTS = ("", " \n", "qzx vlorp 0", '{"name": [', "Action: \x00 ]click[", "Answer:", "何も\n分からない 🙂", "a" * 3000)
UNKNOWN_TOOL = {"id": "call_0", "type": "function", "function": {"name": "qzx", "arguments": {"vlorp": 0}}}
MOST_TURNS = 20
CLOSING_SECONDS = 5


class Nonconformance(InputError):
    """The error for an environment that fails a conformance test."""

    pass


def conform(plan: Plan) -> dict[str, str]:
    """Tests each training environment on its first and last task, and returns each test's verdict.

    A test that fails raises `InputError`.
    """
    found: dict[str, str] = {}
    for component in plan.train_tasks:
        plugin = plan.recipe.environments[component.part].plugin
        alone = replace(plan.recipe, env=plugin, parts={})
        tasks = sorted({component.tasks[0], component.tasks[-1]})
        verdicts = conform_environment(alone, [int(task) for task in tasks])
        found |= {f"{component.part}/{name}" if component.part else name: verdict for name, verdict in verdicts.items()}
    return found


def conform_environment(recipe: Recipe, tasks: Sequence[int]) -> dict[str, str]:
    """Tests one environment on these tasks, and returns each test's verdict.

    Helper LLMs are called only when an episode is first run. Its replays get the recorded replies.
    """
    with _testing(recipe, "close"), open_envs(recipe, bounded=True) as envs:
        with _testing(recipe, "nonsense"):
            records = list(_nonsense(envs, tasks[0]))
            if recipe.env.name == PROMPTS:
                _score(envs, recipe, records)
        with _testing(recipe, "demonstrator"), suppress(InputError):  # It may have none.
            records += [_record(envs, task, demonstrator("", task, envs.ask)) for task in tasks]
        safe = envs.instances[""].replay_safe

    held = _open_resources()  # Only now, since a library may start a thread or fill a cache on its first use.
    replaying = partial(open_envs, stub_llms=True, bounded=True)
    with _testing(recipe, "close"), replaying(recipe) as envs, _testing(recipe, "same_seed"):
        for record in reversed(records):
            envs.run(_replay_from(envs, replace(record, snapshots=()), 0, to_the_end=safe))
    with _testing(recipe, "close"):
        _require_freed(held)

    # Sandboxes are other processes, in which a set of strings has another order.
    in_subprocess = replace(recipe, env=replace(recipe.env, python=recipe.env.python or sys.executable))
    longest = max(records, key=lambda record: len(record.episode.turns))
    states = {json.dumps(state) for record in (longest, records[-1]) for state in record.snapshots if state is not None}
    with _testing(recipe, "close"), replaying(in_subprocess) as envs:
        with _testing(recipe, "same_seed"):
            envs.run(_replay_from(envs, replace(records[-1], snapshots=()), 0, to_the_end=safe))
        with _testing(recipe, "fork"):
            for record in (longest, records[-1]) if safe or states else ():
                envs.run(_replay_from(envs, record, len(record.episode.turns) // 2, to_the_end=True))
    by_snapshot = "passed by snapshot" if len(states) > 1 else "not tested: no action changed the snapshot"
    return {
        "nonsense": "passed",
        "same_seed": "passed" if safe else "passed for the start; it is not replay_safe",
        "fork": by_snapshot if states else "passed by replay" if safe else "not offered",
        "close": "passed",
    }


@contextmanager
def _testing(recipe: Recipe, test: str) -> Iterator[None]:
    """Reports any error in the block as a failure of the named test."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Nonconformance):
            raise
        cause = str(error) if isinstance(error, Failed | Overdue | EnvironmentCrash) else f"It raised {error!r}."
        raise Nonconformance(f"{recipe.env.name} fails the conformance test {test}. {cause}") from error


def _record(envs: LocalEnvs, task: int, agent: Agent) -> RecordedEpisode:
    """Runs one episode, and returns it with the environment's snapshots."""
    snapshots: list[Any] = []
    episode = envs.run(play_episode("", task, task, EpisodeContext(), agent, envs.ask, MOST_TURNS, snapshots=snapshots))
    return RecordedEpisode(task, task, episode, snapshots)


def _nonsense(envs: LocalEnvs, task: int) -> Iterator[RecordedEpisode]:
    """Sends the environment malformed actions, and yields as many episodes as it takes to use them all."""
    left: list[Message] = [{"role": "assistant", "content": text} for text in TEXTS]
    left.append({"role": "assistant", "content": "", "tool_calls": [UNKNOWN_TOOL]})

    async def agent(episode: Episode) -> Turn | Stop:
        if episode.turns and not (episode.turns[-1].observation or episode.turns[-1].history):
            raise ValueError(f"no observation and no end for the action {episode.turns[-1].message['content']!r:.40}")
        return Turn(message=left.pop(0)) if left else Stop("The actions ran out.")

    while left:
        yield _record(envs, task, agent)


def _score(envs: LocalEnvs, recipe: Recipe, records: Sequence[RecordedEpisode]) -> None:
    """Gives the reward functions of `env.name=prompts` these episodes of one task, as a group."""
    chat = Chat.load(recipe.model)
    episodes = [deepcopy(record.episode) for record in records]
    for turn in (turn for episode in episodes for turn in episode.turns):
        turn.action = chat.encode(turn.message["content"]) + list(chat.stops[:1])
    first, steps = records[0], recipe.schedule_length(0)
    try:
        envs.run(rank_episodes("", first.task, first.seed, EpisodeContext(), envs.ask, episodes, steps))
    except RunError as error:
        if str(error) != NONE_APPLIES:  # Functions may well apply to no nonsense.
            raise


async def _replay_from(envs: LocalEnvs, record: RecordedEpisode, turn: int, to_the_end: bool) -> None:
    """Rebuilds a recorded episode up to `turn`, optionally replays the rest, and raises `Failed` if it differs."""
    rollout = Rollout("", envs.ask)
    await rebuild(rollout, record, turn, EpisodeContext())
    if record.snapshots and record.snapshots[turn] not in (None, await rollout.sandbox.snapshot()):
        raise Failed("After restore, snapshot gives another state than restore was given.")
    if to_the_end:
        await replay(rollout, record.episode, range(turn, len(record.episode.turns)))


def _open_resources() -> dict[str, int]:
    process = psutil.Process()
    return {
        "processes": len(process.children(recursive=True)),
        "threads": threading.active_count(),
        "open files and sockets": process.num_fds(),
    }


def _require_freed(before: dict[str, int]) -> None:
    """Raises `Failed` if more processes, threads or files than `before` are still open after `CLOSING_SECONDS`."""
    deadline = time.monotonic() + CLOSING_SECONDS
    while left := {kind: count - before[kind] for kind, count in _open_resources().items() if count > before[kind]}:
        if time.monotonic() > deadline:
            raise Failed(f"It left behind: {', '.join(f'{kind} ({count})' for kind, count in left.items())}.")
        time.sleep(0.05)
