"""Implements the advantage of Dr. GRPO (arXiv 2503.20783). Its constant denominator is `loss.normalizer`."""

from dataclasses import dataclass
from typing import ClassVar

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import center


@dataclass
class DrGRPO(Method):
    """Gives every turn its episode's reward less the group's mean: A = R − mean(R)."""

    gives_base: ClassVar[bool] = True

    def credit(self, scored: Scored) -> Credit:
        outcome = scored.on_turns(center(scored.rewards))
        return Credit(outcome, parts={"outcome": outcome}, terms={"outcome": outcome})

    def explain(self) -> dict[str, Meaning]:
        return {
            "outcome": Meaning("The episode's reward less the group's mean."),
        }
