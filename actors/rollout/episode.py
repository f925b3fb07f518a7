"""Plays one episode between any agent and any environment."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from counterturn.actors.rollout.forfeits import forfeit
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.sandbox.client import Ask, SandboxClient
from counterturn.actors.sandbox.env_instance import EnvCall, EnvResult, EpisodeContext
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.protocol import Message, Outcome, Rewriting, Start, Step
from counterturn.envs.core.seeds import derive_seed

Agent = Callable[[Episode], Awaitable["Turn | Stop"]]
"""Returns the next turn of an episode, with its action and no observation yet."""
LOST = "An actor died under the episode."
NO_GOLD_ANSWER = (
    'credit.method needs a gold answer, and the task has none in env.answer_column, nor the result as "gold_answer".'
)
NOTES = {"reset": {"reset": True}, "cut_short": {"ended": True}, "rank": {"ended": True}}
"""These flags mark the helper LLMs' replies that are stored with a turn, but that its `step` did not ask for."""


@dataclass(frozen=True)
class Stop:
    """An agent returns this in place of a turn if it cannot go on, which truncates the episode."""

    cause: str


class Failed(Exception):
    """An episode cannot go on. Its message is the cause."""


class Forfeited(Failed):
    """An episode cannot go on, and the infrastructure is not at fault. Once the policy has acted, it is blamed."""


class Rollout:
    """An episode under way. It owns the record in `episode`, and calls the environment through `sandbox`."""

    def __init__(self, name: str, ask: Ask) -> None:
        self.episode = Episode(prompt=[])
        self.sandbox = SandboxClient(name, self._exchange)
        self._ask = ask
        self._replies: list[Message] = []
        """The helper LLMs' replies to `reset` wait here until there is a first turn to hold them."""
        self._next_trained = True
        """False if the environment has said that the next action is not to be trained."""
        self.last_step: Step | None = None

    def expect(self, result: Start | Step) -> None:
        """Notes what the environment has said about the next action."""
        self.episode.next_constraint, self._next_trained = result.constraint, result.next_trained

    async def _exchange(self, call: EnvCall) -> EnvResult:
        """Sends a call, records the helper LLMs' replies and the images that come with it, and raises if it failed."""
        answer = await self._ask(call)
        self._replies += [reply | NOTES.get(call.method, {}) for reply in answer.replies]
        if self.episode.turns:
            self.episode.turns[-1].replies += self._replies
            self._replies = []
        if answer.failure:
            raise (Forfeited if answer.forfeits else Failed)(answer.failure)
        if call.method == "reset":
            self.episode.lowest_reward = answer.lowest_reward
        self.episode.images.update(answer.images)
        return answer

    @contextmanager
    def failing(self) -> Iterator[None]:
        """Ends the episode as `failed` if the block cannot go on."""
        try:
            yield
        except (Failed, ActorDied) as failure:
            self.episode.end, self.episode.cause = "failed", LOST if isinstance(failure, ActorDied) else str(failure)

    async def run(self, agent: Agent, max_turns: int, snapshots: list[Any] | None = None) -> None:
        """Plays to the end, and appends to `snapshots` the environment's state before each turn, if it offers one."""
        try:
            await self._play(agent, max_turns, snapshots)
        except Forfeited as failure:
            if not self.episode.turns:
                raise
            end_in_forfeit(self.episode, str(failure))
        finally:
            self.episode.next_constraint = None

    async def _act(self, agent: Agent) -> Turn | Stop:
        try:
            return await agent(self.episode)
        except Failed:
            with suppress(ActorDied):  # After a demonstrator's error, the sandbox has already dropped the episode.
                await self.sandbox.leave()
            raise

    async def _play(self, agent: Agent, max_turns: int, snapshots: list[Any] | None) -> None:
        episode = self.episode
        while True:
            over = len(episode.turns) >= max_turns
            turn = Stop(f"The episode reached rollout.max_turns={max_turns}.") if over else await self._act(agent)
            if isinstance(turn, Stop):
                if episode.turns:
                    self.last_step = await self.sandbox.cut_short()
                    add_final_reward(episode, self.last_step)
                else:
                    await self.sandbox.leave()
                # Where not even the first action was possible, the policy is not to blame.
                episode.end, episode.cause = "truncated" if episode.turns else "failed", turn.cause
                return
            if snapshots is not None:
                snapshots.append(None if snapshots and snapshots[0] is None else await self.sandbox.snapshot())
            turn.constraint, turn.trained = episode.next_constraint, self._next_trained
            episode.turns.append(turn)
            usage = {"context": turn.kept + len(turn.suffix), "action": len(turn.action), "cut": turn.cut}
            self.last_step = step = await self.sandbox.step(turn.message, usage=usage)
            if isinstance(step, Rewriting):
                turn.history, turn.tools = step.history, step.tools
            turn.observation, turn.reward, turn.info = step.observation, step.reward, step.info
            turn.trained = turn.trained and step.trained
            self.expect(step)
            episode.success = step.success
            _add_step(episode, step)
            if step.truncated:
                episode.end, episode.cause = "truncated", "The episode reached a limit of the environment's."
            if step.forfeit:
                forfeit(episode)
            if step.done:
                return


def add_final_reward(episode: Episode, step: Step) -> None:
    """Adds what an episode earns after its last action. That turn's own reward stays, as a replay will find it."""
    episode.success = episode.success or step.success
    episode.turns[-1].info = episode.turns[-1].info | step.info
    _add_step(episode, step)
    if step.forfeit:
        forfeit(episode)


def _add_step(episode: Episode, step: Step) -> None:
    """Adds a step's reward and metrics to the episode's, and puts what an agent says at its end in its place."""
    episode.reward += step.reward
    for key, value in step.metrics.items():
        episode.metrics.setdefault(key, []).append(value)
    if isinstance(step, Outcome):
        for turn, reward in zip(episode.turns, step.turn_rewards, strict=False):
            turn.reward += reward
            episode.reward += reward
        if step.gold_answer is not None:
            episode.gold_answer = step.gold_answer


def end_in_forfeit(episode: Episode, cause: str) -> None:
    """Ends an episode in which the environment raised after a reply, and gives it the lowest reward."""
    episode.end, episode.cause = "forfeited", cause
    forfeit(episode)


async def play_episode(
    name: str,
    task: int,
    seed: int,
    context: EpisodeContext,
    agent: Agent,
    ask: Ask,
    max_turns: int,
    *,
    gold_answer: bool = False,
    snapshots: list[Any] | None = None,
) -> Episode:
    """Resets the environment to a task, plays it with `agent`, and returns the record, also of a failed episode.

    `name` identifies the episode to its sandbox. With `gold_answer`, the record gets the environment's answer.
    """
    rollout = Rollout(name, ask)
    with rollout.failing():
        start = await rollout.sandbox.reset(task, seed, context)
        rollout.episode.prompt, rollout.episode.tools = start.messages, start.tools
        rollout.expect(start)
        if gold_answer:
            rollout.episode.gold_answer = await rollout.sandbox.gold_answer()
        await rollout.run(agent, max_turns, snapshots)
        last = rollout.last_step
        if gold_answer and isinstance(last, Outcome) and last.gold_answer is None and not rollout.episode.gold_answer:
            raise Failed(NO_GOLD_ANSWER)
    return rollout.episode


def demonstrator(name: str, seed: int, ask: Ask) -> Agent:
    """Returns an agent that plays the environment's scripted demonstrations."""

    async def ask_or_fail(call: EnvCall) -> EnvResult:
        answer = await ask(call)
        if answer.failure:
            raise Failed(answer.failure)
        return answer

    async def agent(episode: Episode) -> Turn:
        turn_seed = derive_seed(seed, len(episode.turns))
        action = await SandboxClient(name, ask_or_fail).demonstrate(episode.messages(), turn_seed)
        return Turn(message={"role": "assistant", "content": action})

    return agent
