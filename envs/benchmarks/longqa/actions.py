"""Defines the typed actions, and parses them from the policy's replies."""

import re
from dataclasses import dataclass

from counterturn.envs.core.speech import spoken

KINDS = "think|search|read|verify|act|final"
LINE = re.compile(rf"^[ \t*`]*(?:action:[ \t*`]*)?({KINDS})\b(?: answer\**:)?[*:]*(.*)", re.IGNORECASE | re.MULTILINE)
PASSAGE_ID = re.compile(r"\bP\d+\b", re.IGNORECASE)
CITATIONS = re.compile(r"[|\[(](?:\W|\band\b|P\d+(?!\d)){0,400}$", re.IGNORECASE)
"""Matches the citations that end an action: a bar or a bracket, followed by nothing but passage ids."""


@dataclass(frozen=True)
class Action:
    """Holds one parsed action: its lower-case keyword or "invalid", its argument, and the passage ids that it cites."""

    kind: str
    text: str = ""
    cited: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind.upper()} {self.text}{' | ' if self.cited else ''}{' '.join(self.cited)}".strip()

    def paraphrase(self) -> str:
        """Returns a different wording that `parse` reads as the same action."""
        return f"{self.kind.upper()}: {self.text}{' | ' if self.cited else ''}{', '.join(self.cited)}".strip()


def parse(reply: str | None) -> Action:
    """Returns the action on the reply's last line that begins with a keyword, or an "invalid" action.

    Keywords in capitals take precedence, since prose may begin with "Read" too.
    """
    lines = LINE.findall(spoken(reply))
    if not lines:
        return Action("invalid")
    keyword, rest = ([line for line in lines if line[0].isupper()] or lines)[-1]
    kind = keyword.lower()
    text = " ".join(rest.split()).strip("`* ")
    if kind not in KINDS.split("|"):  # re.IGNORECASE matches more than `lower` maps back, such as a dotless i.
        return Action("invalid")
    if kind in ("verify", "final") and (sources := CITATIONS.search(text)):
        return Action(kind, text[: sources.start()].strip(), passage_ids(sources[0]))
    return Action(kind, text)


def passage_ids(text: str) -> tuple[str, ...]:
    """Returns the distinct passage ids in a text, in order and in upper case."""
    return tuple(dict.fromkeys(name.upper() for name in PASSAGE_ID.findall(text)))
