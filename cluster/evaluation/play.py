"""Runs an environment in this process with no policy: by hand, from a list of actions, or by its demonstrator."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from counterturn.actors.rollout.episode import Agent, Stop, demonstrator, play_episode
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.local_envs import LocalEnvs, open_envs
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.data.files import open_text, parse_json, require_whole_characters
from counterturn.envs.hosting.plugins import PROMPTS

if TYPE_CHECKING:
    from counterturn.learner.chat.renderer import Chat

MOST_ACTION_BYTES = 64 * 2**20


def _episode(
    envs: LocalEnvs,
    task: int,
    seed: int,
    context: EpisodeContext,
    agent: Agent,
    max_turns: int,
    steps: int | None = None,
) -> Episode:
    episode = envs.run(play_episode("", task, seed, context, agent, envs.ask, max_turns))
    if episode.turns and envs.call(context.part, "ranks_groups"):
        envs.run(rank_episodes("", task, seed, context, envs.ask, [episode], steps))
    return episode


def demonstrate(envs: LocalEnvs, request: GroupRequest, max_turns: int, evaluating: bool = False) -> Group:
    """Returns the requested group, with every episode run by the environment's demonstrator."""
    episodes = []
    task = request.task - request.first
    for index in range(request.size):
        agent = demonstrator("", derive_seed(request.sampling_seed, index), envs.ask)
        context = request.context(index, evaluating)
        episodes.append(_episode(envs, task, request.seed, context, agent, max_turns))
    return Group(episodes=episodes, id=request.id, task=request.task, seed=request.seed)


def read_actions(path: Path) -> list[str]:
    """Reads a file that holds a JSON list of action texts."""
    advice = 'must hold a JSON list of action texts, such as ["Is age over 40?", "Answer: P2"].'
    with open_text(path, MOST_ACTION_BYTES) as file:
        actions = parse_json(file.read(), str(path), f" It {advice}")
    require(isinstance(actions, list) and all(isinstance(action, str) for action in actions), f"{path} {advice}")
    require_whole_characters(actions, str(path))
    return list(actions)


def play(recipe: Recipe, task: int, act: Callable[[list[Message]], str | None]) -> Episode:
    """Runs one episode of a task with the actions that `act` gives, and returns it.

    `act` gets the messages since its last action, and returns the next action, or None to stop.
    """

    @cache
    def chat() -> "Chat":
        """Loads the tokenizer, which takes seconds, and so waits until an action needs it."""
        from counterturn.learner.chat.renderer import Chat

        return Chat.load(recipe.model)

    async def agent(episode: Episode) -> Turn | Stop:
        text = act(episode.turns[-1].observation if episode.turns else episode.prompt)
        if text is None:
            return Stop("The actions ran out.")
        message = {"role": "assistant", "content": text}
        return Turn(message=message, action=chat().action(message, episode) if reads_ids and recipe.model.path else [])

    with open_envs(recipe) as envs:
        count = envs.task_count
        require(0 <= task < count, f"There is no task {task}. The environment has {count}, numbered from 0.")
        part, first = envs.locate(task)
        seed = derive_seed("play", recipe.seed, task)
        reads_ids = recipe.environments[part].plugin.name == PROMPTS  # TRL's reward functions get them.
        steps = recipe.schedule_length(0) if reads_ids else None
        episode = _episode(envs, task - first, seed, EpisodeContext(part, seed), agent, recipe.rollout.max_turns, steps)
    # Errors propagate here, so an episode with no turn is one that the user gave up at once.
    return episode if episode.turns else replace(episode, end="truncated")
