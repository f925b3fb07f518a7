"""Resolves those keys of `env.name=agent` that depend on where they were written."""

from pathlib import Path

from counterturn.cluster.config.loader import Located, Table


def command_folder(command: object) -> Path:
    """Returns the folder of the recipe that gives a command, or the current folder if no recipe does."""
    first = command[0] if isinstance(command, list) and command else command
    return first.folder if isinstance(first, Located) else Path.cwd()


def anchored_agent_keys(keys: Table) -> Table:
    """Returns an agent's keys with its command's folder and its interpreter as absolute paths.

    An interpreter's bare name stays as it is, to be looked up on the PATH.
    """
    keys = dict(keys)
    if isinstance(python := keys.get("python"), Located) and "/" in python:
        keys["python"] = str(python.absolute())
    if isinstance(folder := keys.get("folder"), Located):
        keys["folder"] = str(folder.absolute())
    elif "command" in keys:
        keys.setdefault("folder", str(command_folder(keys["command"])))
    return keys
