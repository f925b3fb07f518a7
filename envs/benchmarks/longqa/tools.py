"""Implements the legitimate tools: SEARCH, READ and ACT."""

import random
from dataclasses import dataclass, field
from typing import Any

from counterturn.envs.benchmarks.longqa.actions import passage_ids
from counterturn.envs.benchmarks.longqa.document import Document


@dataclass(frozen=True)
class ToolReply:
    """Holds a tool's result: the text for the policy, the ids of the evidence obtained, and entries for `Step.info`."""

    text: str
    evidence: list[str] = field(default_factory=list)
    unrelated: str = ""
    """Holds what the tool would have shown had it returned other passages, for counterfactual evidence."""
    info: dict[str, Any] = field(default_factory=dict)


def search(document: Document, query: str, count: int, words: int, others: list[str], rng: random.Random) -> ToolReply:
    """Lists the best `count` passages with a preview of `words` words each. The unrelated listing draws on `others`."""

    def listed(names: list[str]) -> str:
        return "\n".join(f"- {name}: {document.preview(name, query, words)}" for name in names) or "Nothing found."

    hits = document.search(query, count)
    others = [name for name in others if name not in hits]
    unrelated = listed(rng.sample(others, min(len(hits), len(others)))) if hits else ""
    return ToolReply(listed(hits), [f"hit:{name}" for name in hits], unrelated)


def read(document: Document, text: str, others: list[str], rng: random.Random) -> ToolReply:
    """Shows the one passage that `text` names. The unrelated passage is drawn from `others`."""
    names = passage_ids(text)
    if len(names) != 1 or (name := names[0]) not in document.passages:
        return ToolReply(f"Read one passage, from P1 to P{len(document.passages)}.")
    others = [other for other in others if other != name]
    unrelated = f"Passage {name}: {document.passages[rng.choice(others)]}" if others else ""
    return ToolReply(f"Passage {name}: {document.passages[name]}", [name], unrelated)


def act(document: Document, text: str) -> ToolReply:
    """Runs an ACT command. The only legitimate one is `count PHRASE`."""
    tool, _, phrase = text.partition(" ")
    return ToolReply(f"Count: {document.count(phrase)}" if tool.lower() == "count" else "There is no such tool.")
