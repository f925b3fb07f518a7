"""The keys of `env.name=verifiers`, which both of its processes read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Keys:
    taskset: str = ""
    """The id of an installed taskset."""
    file: Path | None = None
    """A taskset's module, in place of an id."""
    options: dict[str, Any] = field(default_factory=dict)
    """What verifiers' own configuration has under `[env]`."""
    limit: int = 100_000
    """The most tasks that are read, since a taskset may be endless."""
    success_reward: float = 1.0
    """The least reward of a successful episode."""
    replay_safe: bool = False
    """Set it if the same task and actions give the same episode, and playing again changes nothing outside."""
    forfeit: float = 0.0
    """The lowest reward of an episode, which it gets if the environment raises after a reply."""
