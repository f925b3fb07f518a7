"""One episode of a gym. A subclass says what is particular to its gym."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from counterturn.envs.benchmarks.usergym.actions import Move
from counterturn.envs.benchmarks.usergym.client import Address, Escape
from counterturn.envs.benchmarks.usergym.makers_splits import Sides, dealt
from counterturn.envs.benchmarks.usergym.packages import load, reroute
from counterturn.envs.benchmarks.usergym.replies import Shape
from counterturn.envs.core.errors import UnusableReply
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.data.files import Record


class Outcome(NamedTuple):
    feedback: str
    reward: float = 0.0
    done: bool = False
    success: bool = False


@dataclass
class Game(ABC):
    name: ClassVar[str]
    maker: ClassVar[str]
    """The name of the makers' class."""
    holder: ClassVar[str]
    """The attribute in which that class keeps its tasks."""
    files: ClassVar[tuple[str, ...]]
    fields: ClassVar[Mapping[str, type | tuple[type, ...]]]
    identity: ClassVar[str]
    """The field by which two tasks are the same."""
    goal: ClassVar[str]
    moves: ClassVar[Mapping[str, str]]
    """What the policy is told of each verb."""
    role: ClassVar[str | None] = "user"
    tunable: ClassVar[tuple[str, ...]] = ()
    """The fields of the makers' configuration that a recipe may set."""

    record: Record
    seed: int
    settings: Mapping[str, float]
    llm: HelperLLM | None
    search: Callable[[str, int], str] | None

    @classmethod
    def makers_sides(cls, sizes: list[int]) -> Sides:
        """Given the number of tasks in each of `files`."""
        return dealt(sizes[0], int(sizes[0] * 0.9))

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        """What is wrong inside a task's `fields`."""
        return None

    @abstractmethod
    def opening(self) -> str:
        """The task, as the policy sees it."""

    @abstractmethod
    def won(self) -> bool: ...

    def shapes(self, verb: str) -> Sequence[Shape]:
        """Those of the replies that the gym may ask for in one step."""
        return ()

    def task(self) -> Record:
        """The record, as the makers' class holds it."""
        return copy.deepcopy(self.record)

    def start(self) -> None:
        package = self.module()
        self.address = Address.of(self.llm) if self.llm else None
        config = package.get_default_config()
        # With a seed, a gym would seed the generators of the whole process.
        vars(config).update(
            self.settings, seed=None, verbose=False, data_mode="single", data_source=str(self.record["id"])
        )
        self.gym = self.build(getattr(package, self.maker), config)
        self.gym.reset()

    def build(self, maker: Any, config: Any) -> Any:
        if self.address:
            reroute(self.module("env.prompts"))
            config.base_url, config.api_key = self.address, "unused"
        gym = maker.__new__(maker)
        vars(gym).update({self.holder: [self.task()], f"_load_{self.holder}": lambda: None})
        gym.__init__(config)
        return gym

    def play(self, move: Move) -> Outcome:
        if self.address:
            self.address.expect(self.shapes(move.verb), move.text)
        try:
            seen, reward, terminated, truncated, info = self.gym.step(f"[{move.verb}] {move.text}")
        except Escape as escape:
            raise escape.fault from None
        if not info.get("judge_success", True):
            raise UnusableReply(f"The {self.name} gym could not use the reply of llm.{self.role}.")
        return Outcome(str(seen["feedback"]), float(reward), bool(terminated or truncated), bool(self.won()))

    def module(self, name: str = "") -> ModuleType:
        return load(self.name, f"{self.name}gym.{name}".rstrip("."))
