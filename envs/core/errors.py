"""Defines the errors that are shown as a message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """The user's recipe, file or argument is wrong. The command line prints the message and exits with 2."""


class RunError(Exception):
    """A run cannot go on, for a cause that the message names. The command line exits with 1."""


class HelperError(RunError):
    """A helper LLM, or another service that an episode needs, failed. The policy is not to blame."""


class UnusableReply(HelperError):
    """A helper LLM answered, but no reply could be used, even after it was asked again.

    The policy's own text may have caused that, so the episode gets the environment's lowest reward.
    """


class Terminated(SystemExit):
    """Stands for SIGTERM, which may arrive inside a user's code. Any other exit from there is that code's fault."""


def require(condition: object, message: str) -> None:
    """Raises `InputError` with the message unless the condition holds."""
    if not condition:
        raise InputError(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or all of them where none is near."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices) or 'nothing'}."
