"""Defines the ScienceWorld environment, in which the policy does an experiment with one command a turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from counterturn.envs.benchmarks.scienceworld.engine import Setup, Simulator
from counterturn.envs.benchmarks.scienceworld.jvm import find_java, package_folder
from counterturn.envs.benchmarks.scienceworld.tasks import TASKS, VARIATIONS, part_of
from counterturn.envs.core.errors import require, suggest
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import storable
from counterturn.envs.toolkit.commands import HOW_TO_ANSWER, as_reply, command_of

RULES = (
    "You are carrying out a science task in a house that is described in text. Each turn you give one command, with "
    "the name of a thing or place for each OBJ. `objects` lists the names within reach. If you are offered numbered "
    "choices, your next command is the number alone. `focus on` is how you give an answer: use it only on what the "
    "task asks for, since any other focus loses at once. The game ends by itself when the task is done."
)
FULL_SCORE = 100
GRAIN = 2.0**-48
"""Rewards are rounded to multiples of this, which add up exactly, so that episodes with the same score tie."""
LONGEST_COMMAND = 2000
"""A command is cut at this many characters. The parser's work grows with the text, and other episodes wait for it."""

Simplification = Literal[
    "easy", "teleportAction", "openDoors", "openContainers", "selfWateringFlowerPots", "noElectricalAction"
]


@dataclass(kw_only=True)
class ScienceWorld(Environment):
    """The policy does a science task, and succeeds only with a score of 100.

    A variation fixes everything that is left to chance, so the seed is not used.
    """

    replay_safe: ClassVar[bool] = True

    task_types: list[str] = field(default_factory=list)
    """Selects the task types in the splits, such as `boil,find-plant`, by default all 30. Tasks keep their numbers."""
    test_set: Literal["dev", "test"] = "test"
    """Chooses the official set that serves as the test split."""
    simplifications: list[Simplification] = field(default_factory=list)
    """Turns on the benchmark's own simplifications. `easy` stands for a set of the others, and must be given alone."""
    reward: Literal["success", "score"] = "success"
    """Chooses what an episode earns: 1 for a success, or its last score over 100. A lost task earns 0 either way."""

    def __post_init__(self) -> None:
        for name in self.task_types:
            require(name in VARIATIONS, f"env.task_types has the unknown type {name!r}. {suggest(name, VARIATIONS)}")
        require(
            "easy" not in self.simplifications or len(self.simplifications) == 1,
            "In env.simplifications, easy stands for a set of the others. Give it alone.",
        )
        for name in self.task_types or VARIATIONS:
            self._require_winnable(name)
        package_folder()
        find_java()
        self._simulator = Simulator()

    def task_count(self) -> int:
        return len(TASKS)

    def tasks(self, split: Split) -> Sequence[int]:
        part = "train" if split == "train" else self.test_set
        types = self.task_types or VARIATIONS
        return [task for task, (name, number) in enumerate(TASKS) if name in types and part_of(name, number) == part]

    def reset(self, task: int, seed: int) -> Start:
        name, variation = TASKS[task]
        self._require_winnable(name)
        description = self._simulator.load(Setup(name, variation, ",".join(self.simplifications)))
        commands = self._simulator.step("help").text
        room = self._simulator.step("look around").text
        self._earned = 0.0
        self._played: list[str] = []
        self._gold_path: list[str] | None = None
        return Start(
            [
                {"role": "system", "content": f"{RULES}\n\n{commands}\n\n{HOW_TO_ANSWER}"},
                {"role": "user", "content": f"{description}\n\n{room}"},
            ]
        )

    def step(self, action: Message) -> Step:
        command = storable(command_of(action)[:LONGEST_COMMAND])
        answer = self._simulator.step(command)
        self._played.append(command)
        won, lost = answer.score == FULL_SCORE, answer.score < 0
        points = max(answer.score, 0) if won or self.reward == "score" else 0
        before = self._earned
        self._earned = round(points / FULL_SCORE / GRAIN) * GRAIN
        return Step(
            [{"role": "user", "content": answer.text}],
            reward=self._earned - before,
            done=won or lost or answer.completed,
            success=won,
            info={"state": answer.state, "score": answer.score},
            metrics={"understood": float(answer.understood), "crashed": float(answer.crashed)},
        )

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        """Returns the gold path's first command that has not yet been played in order.

        Past the path's end, it waits.
        """
        if self._gold_path is None:
            self._gold_path = self._simulator.gold_path()
        played = iter(self._played)
        return as_reply(next((command for command in self._gold_path if command not in played), "wait1"))

    def close(self) -> None:
        self._simulator.close()

    def _require_winnable(self, name: str) -> None:
        require(
            "noElectricalAction" not in self.simplifications or not name.startswith(("power-", "test-conductivity")),
            f"{name} cannot be won with noElectricalAction. Leave one of them out of env.task_types or "
            "env.simplifications.",
        )
