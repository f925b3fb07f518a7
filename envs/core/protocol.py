"""What an environment is: `reset` and `step` over chat messages, in plain data."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from counterturn.envs.core.errors import InputError
from counterturn.envs.core.llm import HelperLLM, LLMChannel
from counterturn.envs.core.seeds import is_held_out

Message = dict[str, Any]
"""A chat message in the OpenAI shape: `role`, `content`, and where they apply `tool_calls` or `tool_call_id`.

One that the policy is shown may have `images`, a list of PNG or JPEG files as bytes, which follow its text.
"""

Split = Literal["train", "test"]

LLM_CHANNEL = "_counterturn_line"
"""The attribute in which an environment is given its `LLMChannel`, before each `reset`."""


def missing_role(role: str) -> str:
    return f"The environment needs llm.{role}. Set llm.{role}.model, and for one behind an API also llm.{role}.url."


@dataclass(frozen=True)
class Start:
    """What the policy sees before its first action."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """JSON schemas, which the model's chat template renders."""


@dataclass(frozen=True)
class Step:
    """The answer to an action. The policy sees `observation` and nothing else."""

    observation: list[Message] = field(default_factory=list)
    reward: float = 0.0
    """An episode's reward is the sum over its steps."""
    done: bool = False
    success: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    """Facts about the turn as JSON data, stored with it and visible to credit methods."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Numbers that are averaged over the turns that report them."""
    truncated: bool = False
    """Ends the episode at a limit that the policy ran into, such as a time-out of its own code. It is still scored."""
    forfeit: bool = False
    """Ends the episode as a loss, whose whole reward is the lowest: see `Environment.lowest_reward`."""


@dataclass(frozen=True, kw_only=True)
class Rewriting(Step):
    """A step of an agent that keeps its own history, and has not simply added to it."""

    history: list[Message]
    """What the policy sees before `observation`, in place of all that it has seen and said."""
    tools: list[dict[str, Any]]


class Environment(ABC):
    """A dataclass whose fields are the recipe's `env.*` keys. An instance plays one episode at a time.

    `reset` and `step` may be plain or `async`. An exception after the policy's first reply forfeits the episode, which
    is trained on with the lowest reward. Raise `RunError` for a fault of the infrastructure: the episode is then
    `failed`, and is not trained on.

        @dataclass
        class Echo(Environment):
            words: int = 100

            def task_count(self):
                return self.words

            def reset(self, task, seed):
                self.word = f"word{task}"
                return Start([{"role": "user", "content": f"Say {self.word}."}])

            def step(self, action):
                right = action["content"].strip() == self.word
                return Step(reward=float(right), done=True, success=right)
    """

    replay_safe: ClassVar[bool] = False
    """True if the same seed and actions give the same episode, and playing it again changes nothing outside."""
    reports_evidence: ClassVar[bool] = False
    """True if each tool turn's `info["evidence"]` lists the ids of what it obtained, the same in every episode."""

    @abstractmethod
    def task_count(self) -> int:
        """Tasks are numbered from 0, in the data's own order."""

    @abstractmethod
    def reset(self, task: int, seed: int) -> Start | Awaitable[Start]:
        """Starts an episode. The episodes of a group get the same task and seed."""

    @abstractmethod
    def step(self, action: Message) -> Step | Awaitable[Step]:
        """Answers the policy's assistant message."""

    def cut_short(self) -> Step | Awaitable[Step]:
        """What an episode earns when a limit of the run, such as `rollout.max_turns`, ends it before `step` does."""
        return Step()

    def lowest_reward(self) -> float:
        """Returns the lowest total reward that the current episode can earn, which it gets if it is forfeited.

        A forfeit is also lowered to the worst reward of its group, so it never beats a loss.
        """
        return 0.0

    def ranks_groups(self) -> bool:
        """True if episodes earn what `rank` gives them, beside the rewards of their steps."""
        return False

    def rank(self, task: int, seed: int, conversations: list[list[Message]]) -> list[Step] | Awaitable[list[Step]]:
        """What each of a group's ended episodes earns, seen side by side. It is called with no `reset` before it."""
        raise InputError(f"{type(self).__name__} says that it ranks groups, and needs rank too.")

    def tasks(self, split: Split) -> Sequence[int]:
        """The tasks of a split. By default a tenth are held out, by their number."""
        return [task for task in range(self.task_count()) if is_held_out(task, 0.1) == (split == "test")]

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        """A scripted player's next action in the current episode, whose messages so far are given."""
        raise InputError(f"{type(self).__name__} has no demonstrator. Give transcripts with sft.data=FILE.")

    def gold_answer(self) -> str:
        """A right last action for the current episode, which IGPO scores and the policy never sees. Empty for none."""
        return ""

    def snapshot(self) -> Any:
        """The current episode's state as JSON data, for forking it. None where the environment offers none."""
        return None

    def restore(self, snapshot: Any) -> None:
        """Takes up what `snapshot` gave, perhaps on another instance, after a `reset` with the same task and seed."""
        raise InputError(f"{type(self).__name__} defines snapshot, and needs restore too.")

    def shows_images(self) -> bool:
        """True lets start-up refuse a model that cannot see, which is otherwise found at the first image."""
        return False

    def helper_roles(self) -> Sequence[str]:
        """The roles that the recipe must give a model, such as `user` for `llm.user`."""
        return ()

    def helper_llm(self, role: str) -> HelperLLM:
        """A role's model for the current episode, from `reset` on."""
        line: LLMChannel | None = getattr(self, LLM_CHANNEL, None)
        if line is None or role not in line.roles:
            raise InputError(missing_role(role))
        return HelperLLM(line, role)

    def close(self) -> Awaitable[None] | None:  # noqa: B027
        """Frees whatever the instance holds."""
