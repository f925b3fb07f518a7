"""Limits how much of an episode's history the policy is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from counterturn.envs.core.episode import Turn


@dataclass(frozen=True)
class Window:
    """Drops the oldest turns from the context, to keep within a number of turns and of tokens.

    The prompt and the last turn always stay, and a turn that has been dropped does not come back.
    """

    turns: int | None = None
    tokens: int | None = None

    def fit(self, earlier: Sequence[Turn], render: Callable[[int], list[int]]) -> tuple[list[int], int]:
        """Returns the next context, and how many turns it leaves out. `render(n)` gives it without the first n."""
        count = len(earlier)
        hidden = max(earlier[-1].hidden if count else 0, count - (self.turns or count))
        while len(context := render(hidden)) > (self.tokens or len(context)) and hidden < count - 1:
            hidden += 1
        return context, hidden


WHOLE = Window()
