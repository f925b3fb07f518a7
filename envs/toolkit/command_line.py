"""Splits a command that a recipe gives into its words. No shell ever runs it."""

import re
import shlex
from collections.abc import Sequence

from counterturn.envs.core.errors import InputError, require

OF_A_SHELL = re.compile(r"\|\|?|&&?|;|\d?[<>]{1,2}(&\d)?")


def command_words(command: str | Sequence[str], key: str) -> list[str]:
    """Returns a list as it is, and splits a text at spaces outside quotes. `key` names the command in errors."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise InputError(f"{key} cannot be split into words: {error}.") from None
    require(words and words[0], f"{key} is empty.")
    require("\0" not in "".join(words), f"{key} holds a null character.")
    shell_words = [word for word in words if OF_A_SHELL.fullmatch(word)] if isinstance(command, str) else []
    shell_words += re.findall(r"^\w+=", words[0])
    if shell_words:
        raise InputError(f"{key} is run without a shell, so it cannot have {shell_words[0]}. Put that in a script.")
    return words
