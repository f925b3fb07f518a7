"""Defines what a method may ask for in a rollout worker, after a group's rollouts and before it enters a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode

Pair = tuple[str, str]
"""Two texts that a scorer reads together, such as a premise and a hypothesis."""

ScorerExample = tuple[Pair, float]
"""A training example for a learned scorer: a pair of texts, and its target from 0 to 1."""

Summary = Literal["sum", "mean", "spread"]
"""How a metric's values are reduced. `spread` reports the mean, standard deviation, minimum and maximum."""


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Describes a cross-encoder that maps a pair of texts to a number from 0 to 1."""

    model: str
    """A Hugging Face model's folder or name."""
    label: str = ""
    """The class whose probability is the answer, such as `entailment`. A model with one output needs none."""
    lr: float = 0.0
    """Above 0, the model gets a new output that starts at 0.5, and trains on `Method.scorer_lessons` each step."""
    max_tokens: int = 512
    """The most tokens of a pair. The longer text is truncated at its end."""
    max_lessons: int = 256
    """The most training examples in a step. Where there are more, a random sample is used."""


class Examiner(Protocol):
    """Serves one method's requests about one group, inside `Method.examine`."""

    seed: int
    """A seed for the method's random draws, derived from the run's seed and the group."""
    branch_tokens: int
    """The value of `rollout.branch_tokens`. `play` does not enforce it, so the method must keep to it."""

    async def score(self, scorer: str, pairs: Sequence[Pair]) -> list[float]:
        """Returns a score from 0 to 1 for each pair, from the model of that name in `Method.scorer_models`."""

    async def play(self, branches: Sequence[Branch]) -> list[Episode]:
        """Rolls out every branch, and returns them in order.

        Those that have not failed also reach `Scored.branches`.
        """

    async def frozen_logprobs(self, episode: int) -> list[list[float]]:
        """Returns the frozen policy's log-probabilities of each turn's action tokens, at the sampling temperature."""

    def report(self, name: str, values: Sequence[float], summary: Summary = "mean") -> None:
        """Adds values to the step's metric `credit_<name>`."""
