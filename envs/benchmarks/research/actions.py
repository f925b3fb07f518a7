"""Reads a tool call or an answer out of a reply."""

import re

from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken, storable

ANSWER = re.compile(
    r"(?:^[ \t*`#>-]*(?:action: ?)?|(?<=[.!?] )\**)(?:final )?answer\** ?[:\uff1a][\s*]*(.*)", re.I | re.M
)
CALL = re.compile(r"\b(search|fetch) ?\[", re.IGNORECASE)


def read_action(action: Message) -> tuple[str, str]:
    """Returns the reply's last action ("search", "fetch" or "answer") and its argument, or two empty strings."""
    text = storable(spoken(action["content"]))
    answers = list(ANSWER.finditer(text))
    # What looks like a call within the answer's own line is part of the answer.
    calls = list(CALL.finditer(text, answers[-1].end() if answers else 0))
    if calls:
        name, argument = calls[-1][1].lower(), text[calls[-1].end() :].partition("\n")[0].rpartition("]")[0]
    else:
        name, argument = "answer", answers[-1][1] if answers else ""
    argument = " ".join(argument.split()).strip("*` ")
    return (name, argument) if argument else ("", "")
