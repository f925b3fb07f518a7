"""A credit method that blames the turns that repeat themselves. Put your own idea in its place."""

from dataclasses import dataclass

import numpy as np

from counterturn.credit import Credit, Method, Scored
from counterturn.envs import Turn


def calls_of(turn: Turn) -> list[object]:
    """Returns the name and arguments of each tool call, without its id, which differs from turn to turn."""
    return [call["function"] for call in turn.message.get("tool_calls") or ()]


@dataclass
class MyMethod(Method):
    """Lowers the advantage of each turn whose action repeats an earlier one in its episode."""

    weight: float = 0.5  # Each field is a key of the recipe: this one is credit.my_method.weight.

    def credit(self, scored: Scored) -> Credit:
        """Returns one advantage for each turn of the group, episode after episode. It is added to GRPO's."""
        repeats = []
        for episode in scored.group.episodes:
            said = [(turn.message["content"], calls_of(turn)) for turn in episode.turns]
            repeats += [action in said[:index] for index, action in enumerate(said)]
        repeated = np.array(repeats, dtype=float)
        # Each part is stored with its turn, and its mean becomes a metric: here, credit_repeated.
        return Credit(-self.weight * repeated, parts={"repeated": repeated})
