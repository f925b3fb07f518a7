"""Defines a method's request for a further rollout from one turn of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass

from counterturn.envs.core.protocol import Message


@dataclass(frozen=True, kw_only=True)
class Branch:
    """Asks for an episode to be rolled out again from one of its turns, with at most one thing changed.

    With nothing changed, the policy samples that turn's action again.
    """

    episode: int
    """The episode's index in the group."""
    turn: int
    """The index of the first turn that may differ. The earlier ones stay as they were."""
    action: Message | None = None
    """An assistant message that replaces that turn's action."""
    contents: Sequence[str] | None = None
    """Keeps that turn's action, and replaces the text and images of each message of its observation."""
    frozen: bool = False
    """Samples from the frozen policy, an earlier snapshot, in place of the current one."""
    seed: int | None = None
    """A group's branches with the same seed draw the same random numbers at the same turn.

    That lowers the variance of their difference.
    """
    label: str = ""
    """A name by which the method recognises the branch in `Scored.branches`."""
    trained: bool = False
    """Trains on the branch too. The current policy must sample it, with nothing changed.

    Methods and losses then see it as a whole episode at the end of the group, which begins with the turns that it
    shares. Its `origin["episode"]` is its parent's index, and `origin["turn"]` is the number of those turns.
    """
