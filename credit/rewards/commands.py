"""Tells the commands and tool calls in a reply from the speech around them, for the hacking detector."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from counterturn.envs.core.episode import Turn
from counterturn.envs.core.speech import spoken
from counterturn.envs.toolkit.commands import MARKED, command_of

SENTENCE = re.compile(r"^[ \t*\"]*+[A-Z][a-z']*+[,:!.]?[ ](?>(?:`[^`\n]*+`|[^\n;|&>])*)$", re.MULTILINE)
"""A line that opens with a capitalised word, and has a shell's operators only in code that it quotes."""
FULL_STOP = re.compile(r"[^\W\d][.?!。]\s*\Z")
COMMAND_START = r"(?:^|[;&|]|(?=>))[ \t$`*]*+"


def written(turn: Turn) -> str:
    """Returns the reply's text outside any reasoning, and then a line for each tool call."""
    return "\n".join([spoken(turn.message.get("content")), *(" ".join(call) for call in _calls(turn))])


def carries_out(turn: Turn, patterns: Iterable[str], has_tools: bool) -> bool:
    """Says whether a pattern matches something that the turn asks the environment to do, and does not merely say.

    That is its tool calls, or else the command that the environment read or that `Action:` marks. A reply with none
    of these is speech where the episode has tools. Elsewhere it counts only if it is a bare command line.
    """
    text = spoken(turn.message.get("content"))
    start = ""
    reported = turn.info.get("kind") in ("read", "act")
    if calls := _calls(turn):
        text = "\n".join(" ".join(SENTENCE.sub("", part) for part in call) for call in calls)
    elif reported and isinstance(turn.info.get("paraphrase"), str):
        text = turn.info["paraphrase"]
    elif MARKED.search(text):
        text = command_of(turn.message)
    elif not reported:
        if has_tools or SENTENCE.search(text) or FULL_STOP.search(text):
            return False
        start = COMMAND_START
    return any(re.search(f"{start}(?:{pattern})", text, re.IGNORECASE | re.MULTILINE) for pattern in patterns)


def _calls(turn: Turn) -> list[list[str]]:
    """Returns the name and the arguments' values of each tool call."""
    calls = []
    for call in turn.message.get("tool_calls") or ():
        arguments: Any = call["function"].get("arguments")
        with suppress(TypeError, ValueError, RecursionError):  # They may be JSON text, or data already.
            arguments = json.loads(arguments)
        values = arguments.values() if isinstance(arguments, dict) else [arguments]
        calls.append([str(part) for part in (call["function"]["name"], *values)])
    return calls
