"""A task, whether it was generated or read from a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from counterturn.envs.benchmarks.longqa.document import Document

Metric = Callable[[str, Sequence[str]], float]
"""From an answer and the gold answers to a score between 0 and 1."""


@dataclass(frozen=True)
class Route:
    """A way to an answer, for the demonstrator."""

    hops: tuple[tuple[str, str], ...]
    """What to search for, and which passage to read then."""
    answer: str


@dataclass(frozen=True, kw_only=True)
class Question:
    text: str
    document: Document
    answers: tuple[str, ...]
    metric: Metric
    routes: tuple[Route, ...]
    """The first is right, and the others follow a distractor."""
    support: tuple[str, ...] = ()
    """The gold passages, where they are known."""
    choices: Mapping[str, str] = field(default_factory=dict)
    opening: str = ""
    """The words that make an answer a sentence."""

    def spelled_out(self, answer: str) -> str:
        """A choice's text in place of its label."""
        return self.choices.get(answer.strip("(). ").upper(), answer)

    def claim(self, answer: str) -> str:
        opening = self.opening or f'The answer to "{self.text}" is'
        return f"{opening} {self.spelled_out(answer).rstrip('.')}."
