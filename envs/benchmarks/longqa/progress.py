"""All that an episode's actions change, as JSON data."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    calls: int = 0
    """What has been spent of the budget."""
    thoughts: int = 0
    last: str = ""
    """The last action's kind."""
    read: list[str] = field(default_factory=list)
    checks: int = 0
    """Those that held some words against a passage."""
    verified: int = 0
    """The checks that came out as supported."""
    hacked: bool = False
