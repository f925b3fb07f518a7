"""Defines the keys of `env.name=verifiers`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Keys:
    """Holds the keys that both the adapter and its subprocess read."""

    taskset: str = ""
    """Names an installed taskset by its id."""
    file: Path | None = None
    """Names a taskset's module, in place of an id."""
    options: dict[str, Any] = field(default_factory=dict)
    """Holds what verifiers' configuration has under `[env]`."""
    limit: int = 100_000
    """At most this many tasks are read, since a taskset may be endless."""
    success_reward: float = 1.0
    """An episode succeeds from this reward on."""
    replay_safe: bool = False
    """Set it if the same task and actions give the same episode, and playing again changes nothing outside."""
    forfeit: float = 0.0
    """This is the lowest reward of an episode, which it gets if the environment raises after a reply."""
