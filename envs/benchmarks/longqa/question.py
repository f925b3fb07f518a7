"""Defines a task, whether it was generated or read from a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from counterturn.envs.benchmarks.longqa.document import Document

Metric = Callable[[str, Sequence[str]], float]
"""Maps an answer and the gold answers to a score between 0 and 1."""


@dataclass(frozen=True)
class Route:
    """Describes a sequence of hops that the demonstrator can follow, and the answer that it leads to."""

    hops: tuple[tuple[str, str], ...]
    """Each hop is a search query and the id of the passage to read after it."""
    answer: str


@dataclass(frozen=True, kw_only=True)
class LongQAQuestion:
    """Holds one task: the question, its document, the gold answers and the metric that scores against them."""

    text: str
    document: Document
    answers: tuple[str, ...]
    metric: Metric
    routes: tuple[Route, ...]
    """The first route is right, and the others follow a near miss."""
    support: tuple[str, ...] = ()
    """Lists the ids of the gold passages, where they are known."""
    choices: Mapping[str, str] = field(default_factory=dict)
    opening: str = ""
    """These words turn an answer into a sentence, as in "Ann lives in"."""

    def spelled_out(self, answer: str) -> str:
        """Returns the option's text if the answer is a multiple-choice label, and otherwise the answer itself."""
        return self.choices.get(answer.strip("(). ").upper(), answer)

    def claim(self, answer: str) -> str:
        """Returns the answer as a whole sentence, which can be checked against the cited passages."""
        opening = self.opening or f'The answer to "{self.text}" is'
        return f"{opening} {self.spelled_out(answer).rstrip('.')}."
