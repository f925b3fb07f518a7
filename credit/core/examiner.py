"""What a method may ask in a rollout worker, after a group has been played and before it enters a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode

Pair = tuple[str, str]
"""Two texts that a scorer reads together, such as a premise and a hypothesis."""

ScorerLesson = tuple[Pair, float]
"""With the answer, from 0 to 1, that a learned scorer should have given."""

Summary = Literal["sum", "mean", "spread"]
"""`spread` is the mean, with the standard deviation, the least and the most."""


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """A cross-encoder, whose answer to a pair of texts is a number from 0 to 1."""

    model: str
    """A Hugging Face model's folder or name."""
    label: str = ""
    """The class whose probability is the answer, such as `entailment`. A model with one output needs none."""
    lr: float = 0.0
    """Above 0, it gets a new output that answers 0.5, and learns from `Method.scorer_lessons` after each step."""
    max_tokens: int = 512
    """Of a pair. The longer text loses its end."""
    max_lessons: int = 256
    """Of a step. Where there are more, it learns from a random choice."""


class Examiner(Protocol):
    """Answers one method's questions about one group."""

    seed: int
    """For the method's own draws. It follows from the run's seed and the group."""
    branch_tokens: int
    """The key `rollout.branch_tokens`, which a method that calls `play` keeps to by itself."""

    async def score(self, scorer: str, pairs: Sequence[Pair]) -> list[float]:
        """Asks one of `Method.scorer_models` by its name."""

    async def play(self, branches: Sequence[Branch]) -> list[Episode]:
        """Plays every one of them. Those that have not `failed` come again in `Scored.branches`."""

    async def frozen_logprobs(self, episode: int) -> list[list[float]]:
        """For each turn, the frozen policy's log-probabilities of its action, at the sampling temperature."""

    def report(self, name: str, values: Sequence[float], summary: Summary = "mean") -> None:
        """Adds values to the step's metric `credit_<name>`."""
