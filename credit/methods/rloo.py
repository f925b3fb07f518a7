"""Implements the leave-one-out advantage of RLOO (arXiv 2402.14740)."""

from dataclasses import dataclass
from typing import ClassVar

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import center


@dataclass
class RLOO(Method):
    """Gives every turn its episode's reward less the mean reward of the group's other episodes."""

    gives_base: ClassVar[bool] = True

    def credit(self, scored: Scored) -> Credit:
        count = len(scored.rewards)
        # R − (sum − R) / (n − 1) = (R − mean) · n / (n − 1)
        outcome = scored.on_turns(center(scored.rewards) * count / max(1, count - 1))
        return Credit(outcome, parts={"outcome": outcome}, terms={"outcome": outcome})

    def explain(self) -> dict[str, Meaning]:
        return {
            "outcome": Meaning("The episode's reward less the mean of the group's other episodes."),
        }
