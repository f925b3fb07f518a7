"""A method's request to play an episode on from one of its turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from counterturn.envs.core.protocol import Message


@dataclass(frozen=True, kw_only=True)
class Branch:
    """Asks for an episode to be played again from one of its turns, with at most one thing changed.

    With nothing changed, the policy takes that turn anew.
    """

    episode: int
    turn: int
    action: Message | None = None
    """An assistant message that is played in place of that turn's."""
    contents: Sequence[str] | None = None
    """Keeps that turn's action, and replaces the text and images of each message of its observation."""
    frozen: bool = False
    """Lets an earlier policy go on, in place of the current one."""
    seed: int | None = None
    """A group's branches with the same one draw the same random numbers at the same turn, which steadies a contrast."""
    label: str = ""
    """For the method to know it by."""
