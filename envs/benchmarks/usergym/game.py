"""Defines the base class that plays one episode of a gym."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from counterturn.envs.benchmarks.usergym.actions import Move
from counterturn.envs.benchmarks.usergym.client import Escape, GatewayAddress
from counterturn.envs.benchmarks.usergym.official_splits import TaskSplits, shuffle_and_split
from counterturn.envs.benchmarks.usergym.packages import load, reroute
from counterturn.envs.benchmarks.usergym.replies import Shape
from counterturn.envs.core.errors import UnusableReply
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.data.files import Record


class MoveResult(NamedTuple):
    """Holds a gym's response to one move. The policy is shown only `feedback`."""

    feedback: str
    reward: float = 0.0
    done: bool = False
    success: bool = False


@dataclass
class Game(ABC):
    """Owns the upstream gym object of one episode. A subclass for each gym says what is particular to that gym."""

    name: ClassVar[str]
    class_name: ClassVar[str]
    """Names the gym's class in the upstream package."""
    tasks_attribute: ClassVar[str]
    """Names the attribute in which that class keeps its tasks."""
    files: ClassVar[tuple[str, ...]]
    """Names the files of tasks in the package's data folder."""
    fields: ClassVar[Mapping[str, type | tuple[type, ...]]]
    """Maps each field that a task must have to its type."""
    identity: ClassVar[str]
    """Names the field by which two tasks count as the same."""
    goal: ClassVar[str]
    moves: ClassVar[Mapping[str, str]]
    """Maps each verb to the description that the policy is given."""
    role: ClassVar[str | None] = "user"
    tunable: ClassVar[tuple[str, ...]] = ()
    """Lists the fields of the upstream configuration that a recipe may set."""

    record: Record
    seed: int
    settings: Mapping[str, float]
    llm: HelperLLM | None
    search: Callable[[str, int], str] | None

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        """Returns each task's split as UserRL's scripts assign it, given the number of tasks in each of `files`."""
        return shuffle_and_split(sizes[0], int(sizes[0] * 0.9))

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        """Returns what is wrong with the contents of a task's `fields`, or None if they are valid."""
        return None

    @abstractmethod
    def opening(self) -> str:
        """Returns the first user message, which states the task to the policy."""

    @abstractmethod
    def won(self) -> bool:
        """Returns whether the policy has succeeded so far."""

    def shapes(self, verb: str) -> Sequence[Shape]:
        """Returns the shapes of the LLM replies that the gym may ask for in one step with this verb, in order."""
        return ()

    def task(self) -> Record:
        """Returns a copy of the record, in the form in which the upstream class holds a task."""
        return copy.deepcopy(self.record)

    def start(self) -> None:
        """Builds the upstream gym with this episode's settings, and resets it."""
        package = self.module()
        self.address = GatewayAddress.of(self.llm) if self.llm else None
        config = package.get_default_config()
        # With a seed, a gym would seed the generators of the whole process.
        vars(config).update(
            self.settings, seed=None, verbose=False, data_mode="single", data_source=str(self.record["id"])
        )
        self.gym = self.build(getattr(package, self.class_name), config)
        self.gym.reset()

    def build(self, gym_class: Any, config: Any) -> Any:
        """Returns an instance of the upstream class that holds only this task, and whose LLM calls go to our client."""
        if self.address:
            reroute(self.module("env.prompts"))
            config.base_url = self.address
            config.api_key = "unused"
        gym = gym_class.__new__(gym_class)
        vars(gym).update({self.tasks_attribute: [self.task()], f"_load_{self.tasks_attribute}": lambda: None})
        gym.__init__(config)
        return gym

    def play(self, move: Move) -> MoveResult:
        """Plays a move in the gym. A fault of the helper LLM is raised, where the gym would give a reward of 0."""
        if self.address:
            self.address.expect(self.shapes(move.verb), move.text)
        try:
            seen, reward, terminated, truncated, info = self.gym.step(f"[{move.verb}] {move.text}")
        except Escape as escape:
            raise escape.fault from None
        if not info.get("judge_success", True):
            raise UnusableReply(f"The {self.name} gym could not use the reply of llm.{self.role}.")
        return MoveResult(str(seen["feedback"]), float(reward), bool(terminated or truncated), bool(self.won()))

    def module(self, name: str = "") -> ModuleType:
        """Imports a module of the gym's package, or the package itself if `name` is empty."""
        return load(self.name, f"{self.name}gym.{name}".rstrip("."))
