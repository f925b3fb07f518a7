"""How a text game's command is asked for, and read out of a reply."""

import re

from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken

HOW_TO_ANSWER = "You may think first. End each reply with one line of the form `Action: COMMAND`."
MARKED = re.compile(r"<action>([^<]*)</action>|^[ \t*`]*action[ \t*]*:[ \t*]*\n?(.*)", re.IGNORECASE | re.MULTILINE)


def command_of(action: Message) -> str:
    """What follows the last `Action:`, or stands in the last `<action>` tag. With neither, the last line."""
    text = spoken(action["content"]).strip()
    marked = MARKED.findall(text)
    return " ".join(("".join(marked[-1]) if marked else text.rpartition("\n")[2]).split()).strip("`* ")


def as_reply(command: str) -> str:
    return f"Action: {command}"
