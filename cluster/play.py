"""Plays an environment in this process, with no model: by hand, from a list of actions, or by its demonstrator."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterturn.actors.rollout import Ask, Stop, demonstrator, play_episode
from counterturn.actors.sandbox import Call, checked
from counterturn.actors.worker import Order
from counterturn.cluster.options import Recipe
from counterturn.envs.episode import Episode, Group, Turn
from counterturn.envs.errors import require
from counterturn.envs.files import open_text, parse_json
from counterturn.envs.plugins import build_environment
from counterturn.envs.protocol import Environment, Message, Start
from counterturn.envs.seeds import derive_seed


def directly(environment: Environment) -> Ask:
    """Calls the environment with no sandbox around it, so its errors propagate."""

    async def ask(call: Call) -> Any:
        if call.method == "leave":
            return None
        result = getattr(environment, call.method)(*call.arguments)
        return checked(call.method, await result if inspect.isawaitable(result) else result)

    return ask


def first_messages(environment: Environment, task: int) -> Start:
    """Starts a task, and closes the environment."""

    async def reset() -> Any:
        return await directly(environment)(Call("", "reset", (task, 0)))

    try:
        start: Start = asyncio.run(reset())
        return start
    finally:
        environment.close()


async def demonstrate(environment: Environment, order: Order, max_turns: int) -> Group:
    ask = directly(environment)
    players = (demonstrator("", derive_seed(order.sampling_seed, index), ask) for index in range(order.size))
    episodes = [await play_episode("", order.task, order.seed, player, ask, max_turns) for player in players]
    return Group(episodes=episodes, id=order.id, task=order.task, seed=order.seed)


def read_actions(path: Path) -> list[str]:
    with open_text(path) as file:
        actions = parse_json(file.read(), str(path))
    require(
        isinstance(actions, list) and all(isinstance(action, str) for action in actions),
        f'{path} must hold a JSON list of action texts, such as ["Is age over 40?", "Answer: P2"].',
    )
    return list(actions)


def play(recipe: Recipe, task: int, act: Callable[[list[Message]], str | None]) -> Episode:
    """`act` gets the messages since its last action, and gives the next one or None."""
    environment = build_environment(recipe.env)

    async def player(episode: Episode) -> Turn | Stop:
        text = act(episode.turns[-1].observation if episode.turns else episode.prompt)
        return Stop("The actions ran out.") if text is None else Turn(message={"role": "assistant", "content": text})

    try:
        count = environment.task_count()
        require(0 <= task < count, f"There is no task {task}. The environment has {count}, numbered from 0.")
        seed = derive_seed("play", recipe.seed, task)
        # `asyncio.run` would hold a Ctrl-C back until the prompt for the next action returns.
        loop = asyncio.new_event_loop()
        with contextlib.closing(loop):
            episode = loop.run_until_complete(
                play_episode("", task, seed, player, directly(environment), recipe.rollout.max_turns)
            )
        # Faults propagate here, so an episode with no turn is one that the person gave up at once.
        return episode if episode.turns else replace(episode, end="truncated")
    finally:
        environment.close()
