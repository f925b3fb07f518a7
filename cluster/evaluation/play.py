"""Plays an environment in this process, with no policy: by hand, from a list of actions, or by its demonstrator."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from counterturn.actors.rollout.episode import Agent, Stop, demonstrator, play_episode
from counterturn.actors.rollout.group import GroupRequest
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.local_envs import LocalEnvs, staged
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.data.files import open_text, parse_json, require_whole_characters

MOST_ACTION_BYTES = 64 * 2**20


def _episode(stage: LocalEnvs, task: int, seed: int, context: EpisodeContext, agent: Agent, max_turns: int) -> Episode:
    episode = stage.run(play_episode("", task, seed, context, agent, stage.ask, max_turns))
    if stage.call(context.part, "ranks_groups"):
        stage.run(rank_episodes("", task, seed, context, stage.ask, [episode]))
    return episode


def demonstrate(stage: LocalEnvs, request: GroupRequest, max_turns: int, evaluating: bool = False) -> Group:
    episodes, task = [], request.task - request.first
    for index in range(request.size):
        agent = demonstrator("", derive_seed(request.sampling_seed, index), stage.ask)
        context = request.context(index, evaluating)
        episodes.append(_episode(stage, task, request.seed, context, agent, max_turns))
    return Group(episodes=episodes, id=request.id, task=request.task, seed=request.seed)


def read_actions(path: Path) -> list[str]:
    advice = 'must hold a JSON list of action texts, such as ["Is age over 40?", "Answer: P2"].'
    with open_text(path, MOST_ACTION_BYTES) as file:
        actions = parse_json(file.read(), str(path), f" It {advice}")
    require(isinstance(actions, list) and all(isinstance(action, str) for action in actions), f"{path} {advice}")
    require_whole_characters(actions, str(path))
    return list(actions)


def play(recipe: Recipe, task: int, act: Callable[[list[Message]], str | None]) -> Episode:
    """`act` gets the messages since its last action, and gives the next one or None."""

    async def agent(episode: Episode) -> Turn | Stop:
        text = act(episode.turns[-1].observation if episode.turns else episode.prompt)
        return Stop("The actions ran out.") if text is None else Turn(message={"role": "assistant", "content": text})

    with staged(recipe) as stage:
        count = stage.task_count
        require(0 <= task < count, f"There is no task {task}. The environment has {count}, numbered from 0.")
        (part, first), seed = stage.locate(task), derive_seed("play", recipe.seed, task)
        episode = _episode(stage, task - first, seed, EpisodeContext(part, seed), agent, recipe.rollout.max_turns)
    # Faults propagate here, so an episode with no turn is one that the person gave up at once.
    return episode if episode.turns else replace(episode, end="truncated")
