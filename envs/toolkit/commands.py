"""Asks for a text game's command, and reads it out of a reply."""

import re

from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken

HOW_TO_ANSWER = "You may think first. End each reply with one line of the form `Action: COMMAND`."
MARKED = re.compile(r"<action>([^<]*)</action>|^[ \t*`]*action[ \t*]*:[ \t*]*\n?(.*)", re.IGNORECASE | re.MULTILINE)


def command_of(action: Message) -> str:
    """Returns what follows the last `Action:` or stands in the last `<action>` tag, or else the last line."""
    text = spoken(action["content"]).strip()
    marked = MARKED.findall(text)
    return " ".join(("".join(marked[-1]) if marked else text.rpartition("\n")[2]).split()).strip("`* ")


def as_reply(command: str) -> str:
    """Returns the reply that gives this command."""
    return f"Action: {command}"
