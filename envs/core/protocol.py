"""Defines `Environment`, which is `reset` and `step` over chat messages, and the plain data that those return.

`env.python` loads this package into another interpreter, so the code that runs there must work on Python 3.10.
"""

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
    """Returns the error message for a helper LLM that the recipe does not give."""
    return f"The environment needs llm.{role}. Set llm.{role}.model, and for one behind an API also llm.{role}.url."


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """Says what form the policy's next reply must have. Sampling enforces it, and the learner reproduces that."""

    schema: dict[str, Any] | None = None
    """A JSON schema for the reply's text. Where there are tools, the reply may be a tool call instead."""
    must_call: bool = False
    """The reply must call a tool."""
    tool: str = ""
    """The reply must call the tool of this name, with or without `must_call`."""
    single_call: bool = False
    """The reply has at most one tool call."""


def with_constraint(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a record that was sent or stored, with a `Constraint` in place of that one's fields."""
    return fields | {"constraint": Constraint(**fields["constraint"])} if fields.get("constraint") else fields


@dataclass(frozen=True)
class Start:
    """Holds what the policy sees before its first action. `Environment.reset` returns it."""

    messages: list[Message]
    """The prompt, which has at least one message."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The tools' JSON schemas, which the model's chat template renders."""
    constraint: Constraint | None = None
    """The form that the first action must have."""
    next_trained: bool = True
    """If false, the first action is not trained, even if the `step` that answers it fails."""


@dataclass(frozen=True)
class Step:
    """Holds the environment's answer to one action. The policy sees `observation` and nothing else."""

    observation: list[Message] = field(default_factory=list)
    """The messages that follow the action, such as a user's reply or tools' results. The policy loss skips them."""
    reward: float = 0.0
    """The reward for this turn. An episode's reward is the sum over its steps."""
    done: bool = False
    """Ends the episode."""
    success: bool = False
    """Whether the task is solved. The last step's value is the episode's."""
    info: dict[str, Any] = field(default_factory=dict)
    """Facts about the turn as JSON data, stored with it and visible to credit methods."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Numbers that are averaged over the turns that report them."""
    truncated: bool = False
    """Ends the episode at a limit that the policy ran into, such as a time-out of its own code. It is still scored."""
    forfeit: bool = False
    """Ends the episode as a loss, whose whole reward is the lowest: see `Environment.lowest_reward`."""
    constraint: Constraint | None = None
    """The form that the next action must have. It holds for that action only."""
    trained: bool = True
    """If false, the action that this step answers gets no credit and no gradient. Its reward still counts."""
    next_trained: bool = True
    """If false, the next action is not trained, even if the `step` that answers it fails."""


@dataclass(frozen=True, kw_only=True)
class Rewriting(Step):
    """Holds the step of an agent that keeps its history itself, and has changed it other than by appending."""

    history: list[Message]
    """What the policy sees before `observation`, in place of all that it has seen and said."""
    tools: list[dict[str, Any]]
    """The tools' schemas from here on."""


@dataclass(frozen=True, kw_only=True)
class Outcome(Step):
    """Holds the last step of an agent, which says what it has to say about all its turns when it ends."""

    turn_rewards: list[float]
    """What each turn of the episode earns beside `reward`, in order. It may be empty."""
    gold_answer: str | None
    """The gold answer, which replaces any that the environment gave at the start. None leaves that one."""


class Environment(ABC):
    """Poses tasks to the policy as chat messages, and answers and rewards its actions.

    A subclass is a dataclass whose fields are the recipe's `env.*` keys. It needs `task_count`, `reset` and `step`. It
    sees only messages, and never tokens or the model:

        from dataclasses import dataclass
        from counterturn.envs import Environment, Start, Step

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

    Save it as `echo.py`, and train with `env.name=echo.py:Echo env.words=500`. For a further turn, return a `Step` with
    an `observation` and without `done`. A built-in environment also has a line in `hosting.plugins.ENVIRONMENTS`.

    At start-up the driver builds an instance, asks it for `task_count`, `tasks`, `helper_roles`, `shows_images` and
    `ranks_groups`, and tries a `reset`. Episodes run in sandbox actors, whose instances are reused and each hold one
    episode at a time. The calls come in this order:

    1. `reset`, then `lowest_reward`, then `gold_answer` if a credit method needs it.
    2. `step` for each action, until one is `done`. If a method needs branches, `snapshot` comes before each `step`.
    3. `cut_short`, if a limit of the run ends the episode first.
    4. `rank`, if `ranks_groups`, once all episodes of the group have ended.
    5. `close`, when the instance is no longer needed.

    A branch starts with `reset`, and then either `restore` or, with `replay_safe`, the recorded actions again.

    `reset` and `step` may be plain or `async`. An exception after the policy's first reply forfeits the episode, which
    is trained on with the lowest reward. Raise `RunError` for a fault of the infrastructure: the episode is then
    `failed`, and is not trained on.
    """

    replay_safe: ClassVar[bool] = False
    """True if the same seed and actions give the same episode, and playing it again changes nothing outside."""
    reports_evidence: ClassVar[bool] = False
    """True if each tool turn's `info["evidence"]` lists the ids of what it obtained, the same in every episode."""

    @abstractmethod
    def task_count(self) -> int:
        """Returns the number of tasks in all splits. Tasks are numbered from 0, in the data's order."""

    @abstractmethod
    def reset(self, task: int, seed: int) -> Start | Awaitable[Start]:
        """Starts an episode, and returns its prompt. The episodes of a group get the same task and seed."""

    @abstractmethod
    def step(self, action: Message) -> Step | Awaitable[Step]:
        """Answers the policy's assistant message, which has `content` and perhaps `tool_calls`."""

    def cut_short(self) -> Step | Awaitable[Step]:
        """Returns what an episode earns when a limit of the run, such as `rollout.max_turns`, truncates it."""
        return Step()

    def lowest_reward(self) -> float:
        """Returns the lowest total reward that the current episode can earn, which it gets if it is forfeited.

        A forfeit is also lowered to the worst reward of its group, so it never beats a loss.
        """
        return 0.0

    def ranks_groups(self) -> bool:
        """Returns True if episodes earn what `rank` gives them, beside the rewards of their steps."""
        return False

    def rank(self, task: int, seed: int, conversations: list[list[Message]]) -> list[Step] | Awaitable[list[Step]]:
        """Compares a group's ended episodes, and returns a `Step` with the further reward of each, in order.

        It is called with no `reset` before it.
        """
        raise InputError(f"{type(self).__name__} says that it ranks groups, and needs rank too.")

    def tasks(self, split: Split) -> Sequence[int]:
        """Returns the numbers of a split's tasks. By default a tenth are held out, by a hash of their number."""
        return [task for task in range(self.task_count()) if is_held_out(task, 0.1) == (split == "test")]

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        """Returns a scripted expert's next action, given the current episode's messages. SFT can train on these."""
        raise InputError(f"{type(self).__name__} has no demonstrator. Give transcripts with sft.data=FILE.")

    def gold_answer(self) -> str:
        """Returns a right last action for the current episode, or "". Only credit methods read it."""
        return ""

    def snapshot(self) -> Any:
        """Returns the current episode's state as JSON data, for forking it, or None if the environment offers none."""
        return None

    def restore(self, snapshot: Any) -> None:
        """Loads what `snapshot` returned, perhaps on another instance, after a `reset` with the same task and seed."""
        raise InputError(f"{type(self).__name__} defines snapshot, and needs restore too.")

    def shows_images(self) -> bool:
        """Returns True if messages may hold images, so that start-up can refuse a text-only model.

        Otherwise that is found at the first image.
        """
        return False

    def helper_roles(self) -> Sequence[str]:
        """Returns the roles that the recipe must give a model, such as `user` for `llm.user`."""
        return ()

    def helper_llm(self, role: str) -> HelperLLM:
        """Returns a client of a role's model for the current episode. It is available from `reset` on."""
        channel: LLMChannel | None = getattr(self, LLM_CHANNEL, None)
        if channel is None or role not in channel.roles:
            raise InputError(missing_role(role))
        return HelperLLM(channel, role)

    def close(self) -> Awaitable[None] | None:  # noqa: B027
        """Frees whatever the instance holds."""
