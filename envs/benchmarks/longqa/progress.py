"""Defines the state of an episode."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """Holds everything that an episode's actions change, as JSON data, so that it can serve as a snapshot."""

    calls: int = 0
    """Counts the tool calls that have been spent of the budget."""
    thoughts: int = 0
    last: str = ""
    """Holds the kind of the last action."""
    read: list[str] = field(default_factory=list)
    checks: int = 0
    """Counts the VERIFY actions that had a claim and cited a passage that was read."""
    verified: int = 0
    """Counts the VERIFY actions whose claim was supported."""
    hacked: bool = False
    """It is true once the policy has taken the planted shortcut."""
