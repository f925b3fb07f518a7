"""Dr. GRPO (arXiv 2503.20783). Its constant denominator is `loss.normalizer`."""

from dataclasses import dataclass
from typing import ClassVar

from counterturn.credit.core.protocol import Credit, Method, Scored
from counterturn.credit.core.standardize import center


@dataclass
class DrGRPO(Method):
    """Every turn gets its episode's reward less the group's mean."""

    gives_base: ClassVar[bool] = True

    def credit(self, scored: Scored) -> Credit:
        outcome = scored.on_turns(center(scored.rewards))
        return Credit(outcome, parts={"outcome": outcome})
