"""How much of an episode's history the policy is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from counterturn.envs.core.episode import Turn


@dataclass(frozen=True)
class Window:
    """The prompt and the last turn always stay, and a turn that has been left out does not come back."""

    turns: int | None = None
    tokens: int | None = None

    def fit(self, earlier: Sequence[Turn], render: Callable[[int], list[int]]) -> tuple[list[int], int]:
        """The next context, and how many turns it leaves out. `render` gives the context without so many."""
        count = len(earlier)
        hidden = max(earlier[-1].hidden if count else 0, count - (self.turns or count))
        while len(context := render(hidden)) > (self.tokens or len(context)) and hidden < count - 1:
            hidden += 1
        return context, hidden


WHOLE = Window()
