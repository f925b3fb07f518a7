"""`check --conformance`: plays a recipe's environments, and tests that they keep the protocol."""

import json
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil

from counterturn.actors.rollout.branching import RecordedEpisode, rebuild, replay
from counterturn.actors.rollout.episode import Agent, Failed, Rollout, Stop, demonstrator, play_episode
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.local_envs import LocalEnvs, staged
from counterturn.cluster.planning.plan import Plan
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.protocol import Message

TEXTS = ("", " \n", "qzx vlorp 0", '{"name": [', "Action: \x00 ]click[", "Answer:", "何も\n分からない 🙂", "a" * 3000)
UNKNOWN_TOOL = {"id": "call_0", "type": "function", "function": {"name": "qzx", "arguments": {"vlorp": 0}}}
MOST_TURNS = 20
CLOSING_SECONDS = 5


class Nonconformance(InputError):
    pass


def conform(plan: Plan) -> dict[str, str]:
    """What each test found. One that fails raises `InputError`."""
    found: dict[str, str] = {}
    for share in plan.train_tasks:
        plugin = plan.recipe.environments[share.part].plugin
        alone, tasks = replace(plan.recipe, env=plugin, parts={}), sorted({share.tasks[0], share.tasks[-1]})
        own = conform_environment(alone, [int(task) for task in tasks])
        found |= {f"{share.part}/{name}" if share.part else name: verdict for name, verdict in own.items()}
    return found


def conform_environment(recipe: Recipe, tasks: Sequence[int]) -> dict[str, str]:
    """Helper LLMs are asked in the first play alone, and the repeats get their recorded replies."""
    with _testing(recipe, "close"), staged(recipe) as stage:
        with _testing(recipe, "nonsense"):
            records = list(_nonsense(stage, tasks[0]))
        with _testing(recipe, "demonstrator"), suppress(InputError):  # It may have none.
            records += [_record(stage, task, demonstrator("", task, stage.ask)) for task in tasks]
        safe = stage.instances[""].replay_safe

    held = _holdings()  # After the first play, since a library may start a thread or fill a cache once.
    with _testing(recipe, "close"), staged(recipe, rehearsal=True) as stage, _testing(recipe, "same_seed"):
        for record in reversed(records):
            stage.run(_again(stage, replace(record, snapshots=()), 0, to_the_end=safe))
    with _testing(recipe, "close"):
        _require_freed(held)

    # Sandboxes are other processes, in which a set of strings has another order.
    apart = replace(recipe, env=replace(recipe.env, python=recipe.env.python or sys.executable))
    longest = max(records, key=lambda record: len(record.episode.turns))
    states = {json.dumps(own) for record in (longest, records[-1]) for own in record.snapshots if own is not None}
    with _testing(recipe, "close"), staged(apart, rehearsal=True) as stage:
        with _testing(recipe, "same_seed"):
            stage.run(_again(stage, replace(records[-1], snapshots=()), 0, to_the_end=safe))
        with _testing(recipe, "fork"):
            for record in (longest, records[-1]) if safe or states else ():
                stage.run(_again(stage, record, len(record.episode.turns) // 2, to_the_end=True))
    by_snapshot = "passed by snapshot" if len(states) > 1 else "not tested: no action changed the snapshot"
    return {
        "nonsense": "passed",
        "same_seed": "passed" if safe else "passed for the start; it is not replay_safe",
        "fork": by_snapshot if states else "passed by replay" if safe else "not offered",
        "close": "passed",
    }


@contextmanager
def _testing(recipe: Recipe, test: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Nonconformance):
            raise
        cause = str(error) if isinstance(error, Failed) else f"It raised {error!r}."
        raise Nonconformance(f"{recipe.env.name} fails the conformance test {test}. {cause}") from error


def _record(stage: LocalEnvs, task: int, player: Agent) -> RecordedEpisode:
    snapshots: list[Any] = []
    episode = stage.run(
        play_episode("", task, task, EpisodeContext(), player, stage.ask, MOST_TURNS, snapshots=snapshots)
    )
    return RecordedEpisode(task, task, episode, snapshots)


def _nonsense(stage: LocalEnvs, task: int) -> Iterator[RecordedEpisode]:
    """As many episodes as it takes to play every action."""
    left: list[Message] = [{"role": "assistant", "content": text} for text in TEXTS]
    left.append({"role": "assistant", "content": "", "tool_calls": [UNKNOWN_TOOL]})

    async def player(episode: Episode) -> Turn | Stop:
        if episode.turns and not (episode.turns[-1].observation or episode.turns[-1].history):
            raise ValueError(f"no observation and no end for the action {episode.turns[-1].message['content']!r:.40}")
        return Turn(message=left.pop(0)) if left else Stop("The actions ran out.")

    while left:
        yield _record(stage, task, player)


async def _again(stage: LocalEnvs, record: RecordedEpisode, turn: int, to_the_end: bool) -> None:
    rollout = Rollout("", stage.ask)
    await rebuild(rollout, record, turn, EpisodeContext())
    if record.snapshots and record.snapshots[turn] not in (None, await rollout.call("snapshot")):
        raise Failed("After restore, snapshot gives another state than restore was given.")
    if to_the_end:
        await replay(rollout, record.episode, range(turn, len(record.episode.turns)))


def _holdings() -> dict[str, int]:
    process = psutil.Process()
    return {
        "processes": len(process.children(recursive=True)),
        "threads": threading.active_count(),
        "open files and sockets": process.num_fds(),
    }


def _require_freed(before: dict[str, int]) -> None:
    deadline = time.monotonic() + CLOSING_SECONDS
    while left := {kind: count - before[kind] for kind, count in _holdings().items() if count > before[kind]}:
        if time.monotonic() > deadline:
            raise Failed(f"It left behind: {', '.join(f'{kind} ({count})' for kind, count in left.items())}.")
        time.sleep(0.05)
