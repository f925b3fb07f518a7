"""Wraps a TextWorld environment so that several can run on different threads of one process."""

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.benchmarks.alfworld import package
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.waiting import queued

_lock = threading.Lock()
"""Serialises all calls, since TextWorld's parsers and the planner's translator keep their state in globals."""


@dataclass(frozen=True)
class View:
    """Describes the game after a step: what the policy is shown, and the facts that only the demonstrator reads."""

    text: str
    commands: list[str]
    """Lists the admissible commands, sorted."""
    won: bool
    facts: list[tuple[str, ...]]
    """Lists the true facts, sorted, each as a predicate followed by its arguments."""
    moves: dict[tuple[str, str, str], str]
    """Maps (PDDL action, object, receptacle) to the admissible command.

    The keys are the same in all versions of the data.
    """

    @property
    def state(self) -> str:
        """Returns a hash of the facts, which is equal whenever the world is in the same state."""
        return hashlib.blake2b(repr(self.facts).encode(), digest_size=8).hexdigest()


class Engine:
    """Plays one game after another on one copy of the planner's library."""

    def __init__(self) -> None:
        with _lock:
            self._package = package.load()
            self._environment = self._package.environment()

    def start(self, game: dict[str, Any], path: Path) -> View:
        """Loads a game and returns its first view. `path` names the game in the `InputError` if it cannot be loaded."""
        with _lock:
            self._package.forget_facts()  # TextWorld interns each fact of each game for ever. They compare by value.
            try:
                self._environment.load(game)
                return _view(self._environment.reset())
            except (Exception, SystemExit) as error:  # The translator exits on some mistakes.
                reason = str(error).strip().partition("\n")[0][:200]
                raise InputError(f"TextWorld cannot load {path}: {type(error).__name__}: {reason}") from error

    def step(self, command: str) -> View:
        """Plays a command and returns the view after it."""
        with queued(_lock):
            return _view(self._environment.step(command)[0])

    def close(self) -> None:
        """Releases the copy of the planner's library for the next engine to use."""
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
