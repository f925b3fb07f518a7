"""One TextWorld environment, made safe beside others on other threads."""

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.benchmarks.alfworld import package
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.waiting import queued

_lock = threading.Lock()
"""TextWorld's parsers and the planner's translator keep their state in globals."""


@dataclass(frozen=True)
class View:
    text: str
    commands: list[str]
    """The admissible ones, sorted."""
    won: bool
    facts: list[tuple[str, ...]]
    """What is true, each as a predicate and its arguments. Sorted."""
    moves: dict[tuple[str, str, str], str]
    """The admissible commands by their PDDL action, object and receptacle, which all versions of the data share."""

    @property
    def state(self) -> str:
        return hashlib.blake2b(repr(self.facts).encode(), digest_size=8).hexdigest()


class Engine:
    """It plays game after game on one copy of the planner's library, which `close` hands on."""

    def __init__(self) -> None:
        with _lock:
            self._package = package.load()
            self._environment = self._package.environment()

    def start(self, game: dict[str, Any], path: Path) -> View:
        with _lock:
            self._package.forget_facts()  # TextWorld interns each fact of each game for ever. They compare by value.
            try:
                self._environment.load(game)
                return _view(self._environment.reset())
            except (Exception, SystemExit) as error:  # The translator exits on some mistakes.
                reason = str(error).strip().partition("\n")[0][:200]
                raise InputError(f"TextWorld cannot load {path}: {type(error).__name__}: {reason}") from error

    def step(self, command: str) -> View:
        with queued(_lock):
            return _view(self._environment.step(command)[0])

    def close(self) -> None:
        with _lock:
            self._package.release(self._environment)


def _view(state: Any) -> View:
    # Two kinds of fact record the past and not the world: what has been looked at, and what has ceased to be true.
    present = (fact for fact in state["_facts"] if fact.name != "checked" and not fact.is_negation)
    facts = sorted((fact.name, *fact.names) for fact in present)
    moves = {}
    for action, command in zip(state["_valid_actions"], state["_valid_commands"], strict=True):
        arguments = {parameter.name: value.name for parameter, value in action.mapping.items()}
        moves[action.name, arguments.get("o", ""), arguments.get("r", "")] = command
    return View(state["feedback"], state["admissible_commands"], state["won"], facts, moves)
