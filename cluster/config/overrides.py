"""Writes a recipe's keys from Python as the `key=value` arguments that a command takes."""

import json
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from counterturn.envs.core.errors import InputError, require

Keys = Mapping[str, Any] | Sequence[str]
"""Values by dotted key or in nested dicts, or the arguments themselves."""


def as_arguments(keys: Keys, prefix: str = "") -> list[str]:
    if not isinstance(keys, Mapping):
        listed = isinstance(keys, list | tuple) and all(isinstance(own, str) for own in keys)
        require(listed, f'Overrides are a dict, or a list such as ["steps=4"], and not {keys!r:.60}.')
        return list(keys)
    arguments = []
    for name, value in keys.items():
        key = f"{prefix}{name}"
        arguments += as_arguments(value, f"{key}.") if isinstance(value, Mapping) else [f"{key}={_toml(value, key)}"]
    return arguments


def _toml(value: Any, key: str) -> str:
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, numbers.Real):
        return str(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, os.PathLike):
        return _toml(os.fspath(value), key)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(str(name), key)} = {_toml(own, key)}" for name, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(own, key) for own in value) + "]"
    if hasattr(value, "__qualname__"):
        return _toml(_name(value, key), key)
    raise InputError(f"{key} cannot be {value!r:.60}. Give text, a number, true or false, a path, a list or a class.")


def _name(definition: Any, key: str) -> str:
    """A class or function as a recipe names it."""
    module, name = sys.modules.get(definition.__module__), definition.__qualname__
    require(
        getattr(module, name, None) is definition,
        f"{key}: {name} cannot be found by its name. Define it at the top level of a file or a cell.",
    )
    # Other processes lack what this one has added to sys.path, so a lone file goes by its path.
    file = getattr(module, "__file__", None)
    lone = file and definition.__module__ != "__main__" and not getattr(module, "__package__", None)
    return f"{file if lone else definition.__module__}:{name}"
