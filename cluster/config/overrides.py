"""Converts recipe keys given from Python into the `key=value` arguments that a command takes."""

import json
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from counterturn.envs.core.errors import InputError, require

Keys = Mapping[str, Any] | Sequence[str]
"""Overrides, as values by dotted key, as nested dicts, or as a list of `key=value` arguments."""


def as_arguments(keys: Keys, prefix: str = "") -> list[str]:
    """Returns the overrides as `key=value` arguments, with each value written as TOML."""
    if not isinstance(keys, Mapping):
        listed = isinstance(keys, list | tuple) and all(isinstance(item, str) for item in keys)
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
        return "{" + ", ".join(f"{_toml(str(name), key)} = {_toml(item, key)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(item, key) for item in value) + "]"
    if hasattr(value, "__qualname__"):
        return _toml(_name(value, key), key)
    raise InputError(f"{key} cannot be {value!r:.60}. Give text, a number, true or false, a path, a list or a class.")


def _name(definition: Any, key: str) -> str:
    """Returns the name by which a recipe refers to a class or function: `module:Name` or `file.py:Name`.

    A run stores this name, so a public class that a recipe can use must stay importable from its module.
    """
    module = sys.modules.get(definition.__module__)
    name = definition.__qualname__
    require(
        getattr(module, name, None) is definition,
        f"{key}: {name} cannot be found by its name. Define it at the top level of a file or a cell.",
    )
    # Other processes lack what this one has added to sys.path, so a file outside a package goes by its path.
    file = getattr(module, "__file__", None)
    standalone = file and definition.__module__ != "__main__" and not getattr(module, "__package__", None)
    return f"{file if standalone else definition.__module__}:{name}"
