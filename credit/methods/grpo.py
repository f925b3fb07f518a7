"""Implements the advantage of GRPO (arXiv 2402.03300)."""

from dataclasses import dataclass
from typing import ClassVar

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import standardize


@dataclass
class GRPO(Method):
    """Gives every turn its episode's reward, standardised within the group: A = (R − mean(R)) / (std(R) + 1e-6)."""

    gives_base: ClassVar[bool] = True

    def credit(self, scored: Scored) -> Credit:
        outcome = scored.on_turns(standardize(scored.rewards))
        return Credit(outcome, parts={"outcome": outcome}, terms={"outcome": outcome})

    def explain(self) -> dict[str, Meaning]:
        return {
            "outcome": Meaning(
                "The episode's reward less the group's mean, in standard deviations. It is 0 if all are equal."
            ),
        }
