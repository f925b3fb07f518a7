"""Defines the ALFWorld environment, in which the policy does a household task with one command a turn."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from counterturn.envs.benchmarks.alfworld.demonstrator import next_command
from counterturn.envs.benchmarks.alfworld.engine import Engine, View
from counterturn.envs.benchmarks.alfworld.package import require_installed
from counterturn.envs.benchmarks.alfworld.tasks import DOWNLOAD, find_games, find_split
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.toolkit.commands import HOW_TO_ANSWER, as_reply, command_of

RULES = (
    "You are doing a chore in a room that is described in text. Each turn you give one command, copied from the latest "
    "list of commands. You see what a place holds once you go there, and you can carry one thing at a time. "
    f"The game ends by itself when the task is done. {HOW_TO_ANSWER}"
)


@dataclass(kw_only=True)
class AlfWorld(Environment):
    """The policy earns 1 for reaching the game's goal. Games are deterministic, so the seed is not used."""

    replay_safe: ClassVar[bool] = True

    data: Path | None = None
    """Names a folder with game.tw-pddl files at any depth."""
    test_set: Literal["valid_seen", "valid_unseen"] = "valid_seen"
    """Chooses the official set that serves as the test split."""

    def __post_init__(self) -> None:
        require_installed()
        if self.data is None:
            raise InputError(f"env.name=alfworld has no games of its own. {DOWNLOAD}")
        self._folder = Path(os.path.abspath(self.data))  # noqa: PTH100 - A link's own name may be its set's.
        self._games = find_games(self._folder)
        self._engine: Engine | None = None

    def task_count(self) -> int:
        return len(self._games)

    def tasks(self, split: Split) -> Sequence[int]:
        return find_split(self._folder, split, self.test_set)

    def reset(self, task: int, seed: int) -> Start:
        self._path = self._games[task].path
        game = self._games[task].read()
        self._engine = self._engine or Engine()
        self._view = self._engine.start(game, self._path)
        self._problem: str = game["pddl_problem"]
        return Start([{"role": "system", "content": RULES}, _shown(self._view)])

    def step(self, action: Message) -> Step:
        assert self._engine
        command = command_of(action).lower()
        admissible = command in self._view.commands
        view = self._view = self._engine.step(command)
        return Step(
            [_shown(view)],
            reward=float(view.won),
            done=view.won,
            success=view.won,
            info={"state": view.state},
            metrics={"admissible": float(admissible)},
        )

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        if command := next_command(self._view, self._problem):
            return as_reply(command)
        raise InputError(f"The demonstrator finds no way to win {self._path}.")

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None


def _shown(view: View) -> Message:
    commands = "" if view.won else f"\n\nCommands: {', '.join(view.commands)}"
    return {"role": "user", "content": view.text + commands}
