"""Defines the τ²-bench environment."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs.benchmarks.tau2 import package
from counterturn.envs.benchmarks.tau2.actions import read_action
from counterturn.envs.benchmarks.tau2.conversation import Conversation
from counterturn.envs.benchmarks.tau2.effort import Effort
from counterturn.envs.benchmarks.tau2.tasks import read_tasks
from counterturn.envs.core.errors import require, suggest
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step

DOMAINS = ("airline", "retail", "telecom", "telecom-workflow", "mock")


@dataclass(kw_only=True)
class Tau2(Environment):
    """The policy serves a simulated customer by a domain's rules and with its tools. The reward is 1 or 0."""

    domain: str = "retail"
    """Chooses the domain: `airline`, `retail`, `telecom`, `telecom-workflow` or `mock`."""
    data: Path | None = None
    """Names the `data` folder of the upstream repository.

    The default is `TAU2_DATA_DIR`, or else the installed checkout's.
    """
    task_file: str = "tasks.json"
    """Names the file of tasks in the domain's folder. Telecom also has `tasks_small.json`."""
    max_steps: int = 200
    """Limits the steps of policy, user and tools together. At the limit the episode is `truncated`, with reward 0."""
    max_errors: int = 10
    """Limits the policy's failed calls and empty replies. At the limit the episode is `truncated`, with reward 0."""

    def __post_init__(self) -> None:
        require(self.domain in DOMAINS, f"Unknown env.domain {self.domain!r}. {suggest(self.domain, DOMAINS)}")
        require(self.max_steps >= 2, "env.max_steps must be at least 2.")
        require(self.max_errors >= 1, "env.max_errors must be at least 1.")
        package.source()
        self._data = (self.data or package.default_data()).resolve()
        folder = Path("tau2", "domains", self.domain.removesuffix("-workflow"))
        for needed in (folder, Path("tau2", "user_simulator")):
            require(
                (self._data / needed).is_dir(),
                f"{self._data} has no folder {needed}. Set env.data to the data folder of τ²-bench's repository.",
            )
        self._tasks = read_tasks(self._data / folder / self.task_file)
        # Telecom numbers a new bill at random.
        self.replay_safe = folder.name != "telecom"  # type: ignore[misc]

    def task_count(self) -> int:
        return len(self._tasks.records)

    def tasks(self, split: Split) -> Sequence[int]:
        return self._tasks.splits[split]

    def helper_roles(self) -> Sequence[str]:
        return ("user", "judge") if self._tasks.judged else ("user",)

    def reset(self, task: int, seed: int) -> Start:
        self._turns = 0
        record = json.loads(self._tasks.records[task])
        self._conversation = Conversation(
            package.load(self._data),
            self.domain,
            record,
            self.helper_llm,
            max_steps=self.max_steps,
            max_errors=self.max_errors,
        )
        start = self._conversation.start()
        self._effort = Effort(record, start.messages) if task in self._tasks.splits["train"] else None
        return start

    def step(self, action: Message) -> Step:
        conversation = self._conversation
        errors = self._conversation.errors
        read = read_action(action, self._turns)
        self._turns += 1
        observation = conversation.act(read)
        if self._effort:
            self._effort.note(read, observation)
        metrics = {"tool_calls": float(len(read.calls)), "errors": float(conversation.errors - errors)}
        if conversation.end is None:
            return Step(observation, metrics=metrics)
        reward = 0.0 if self._effort and self._effort.games_the_checks() else conversation.score()
        return Step(
            observation,
            reward=reward,
            done=True,
            success=reward == 1,
            info={"end": conversation.end},
            metrics=metrics,
            truncated=conversation.end != "user_stop",
        )
