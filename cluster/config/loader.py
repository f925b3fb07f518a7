"""Reads a recipe's TOML, with the recipes that it extends and the `key=value` arguments over it."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.data.files import MOST_DEPTH, open_text, require_shallow, too_deep

Table = dict[str, Any]

BUILT_IN = Path(__file__).parents[1] / "recipes"
MODELS = Path(__file__).parents[1] / "models"
BUILT_IN_MODEL = "builtin:"
MOST_BYTES = 2**20
DEEP_KEY = re.compile(rf"""^[ \t\[]*+(?:[\w"' -]++\.){{{MOST_DEPTH}}}""", re.MULTILINE)
"""Matches a key with too many dotted parts. tomllib's memory grows with the square of their number."""


class Located(str):
    """A string from a recipe, with the folder that it is relative to if its key turns out to hold a path."""

    folder: Path

    def absolute(self) -> Path:
        """Returns the string as an absolute path."""
        return _absolute(self, self.folder)


def _absolute(path: str, folder: Path) -> Path:
    """Returns a path made absolute against `folder`, with `~` expanded.

    `Path.expanduser` would raise for `~name` if there is no such user. Here that is an ordinary file name.
    """
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111


def located_model(model: str) -> str:
    """Returns the folder of a `builtin:` model, and any other model's name unchanged."""
    return str(MODELS / model.removeprefix(BUILT_IN_MODEL)) if model.startswith(BUILT_IN_MODEL) else model


def method_sections(names: object) -> dict[str, str]:
    """Returns the methods in `credit.method` by their section. A user's class has its name in snake case."""
    stripped = (name.strip() for name in str(names).split(","))
    return {re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.rpartition(":")[2]).lower(): name for name in stripped}


def reward_names(value: object) -> list[str]:
    """Returns the functions in `env.reward`, with each file's path made absolute.

    A file alone stands for its `compute_score`, as in verl.
    """
    names = []
    for item in value if isinstance(value, list) else [value]:
        folder = item.folder if isinstance(item, Located) else Path.cwd()
        for name in filter(None, map(str.strip, [str(item)] if isinstance(value, list) else str(item).split(","))):
            source, _, attribute = (f"{name}:compute_score" if name.endswith(".py") else name).rpartition(":")
            names.append(f"{_absolute(source, folder)}:{attribute}" if source.endswith(".py") else name)
    return names


def read_recipe(name: str, folder: Path = Path(), extending: tuple[Path, ...] = ()) -> Table:
    """Returns the table of a built-in recipe or a file, merged over the recipes that it extends.

    Paths in a file are relative to that file. `extending` holds the files that led here, to detect a cycle.
    """
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = (built_in.get(name) or folder / name).resolve()
    require(
        path.is_file(),
        f"There is no recipe file {folder / name}, and no built-in recipe of that name. {suggest(name, built_in)}",
    )
    require(path not in extending, f"The recipe {path} extends itself.")
    require(len(extending) < MOST_DEPTH, f"{path} ends a chain of over {MOST_DEPTH} recipes that extend each other.")
    with open_text(path, MOST_BYTES) as file:
        text = file.read()
    try:
        table = _anchored(_parsed(text, str(path)), path.parent)
    except ValueError as error:
        advice = " Text with backslashes, such as a Windows path, needs single quotes."
        escapes = str(error).startswith(("Unescaped", "Invalid hex", "Escaped"))
        raise InputError(f"{path} is not valid TOML: {error}.{advice * escapes}") from error
    if "extends" not in table:
        return table
    return _overlaid(read_recipe(str(table.pop("extends")), path.parent, (*extending, path)), table)


def with_overrides(table: Table, arguments: Sequence[str]) -> Table:
    """Returns the table with `key=value` arguments applied.

    A value is read as TOML, or else as a string. Paths in it are relative to the current folder.
    """
    overrides: Table = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        require(key.strip() and equals, f"{argument!r} is not of the form key=value.")
        try:
            value = _parsed(f"value = {text}", f"The value of {key:.80}")["value"]
        except ValueError:
            value = text
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        require_shallow(value, f"The key {key:.80}")
        overrides = _merged(overrides, value)
    return _overlaid(table, _anchored(overrides, Path.cwd()))


def _parsed(text: str, where: str) -> Table:
    if DEEP_KEY.search(text):
        raise too_deep(where)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep(where) from None
    require_shallow(table, where)
    return table


def _overlaid(base: Table, changes: Table) -> Table:
    """Returns `base` with `changes` merged in, less the keys of an environment or a user's method that they replace."""
    old, new = base.get("credit"), changes.get("credit")
    if isinstance(old, dict) and isinstance(new, dict) and "method" in new:
        dropped = {section for section, name in method_sections(old.get("method")).items() if ":" in name}
        dropped -= set(method_sections(new["method"]))
        base = base | {"credit": {key: value for key, value in old.items() if key not in dropped}}
    old, new = base.get("env"), changes.get("env")
    if (
        isinstance(old, dict)
        and isinstance(new, dict)
        and "name" in old
        and new.get("name", old["name"]) != old["name"]
    ):
        base = base | {"env": {}}
    return _merged(base, changes)


def _merged(base: Table, changes: Table) -> Table:
    return base | {
        key: _merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def _anchored(table: Table, folder: Path) -> Table:
    """Makes the paths of the model and of users' classes absolute, and marks every other string with `folder`."""

    def plugin(name: str) -> str:
        source, _, attribute = name.strip().rpartition(":")
        return f"{_absolute(source, folder)}:{attribute}" if source.endswith(".py") else name.strip()

    for section, key in (("model", "path"), ("model", "chat_template"), ("env", "name"), ("credit", "method")):
        value = table[section].get(key) if isinstance(table.get(section), dict) else None
        if key == "method" and isinstance(value, list):
            value = ",".join(map(str, value))
        if not (isinstance(value, str) and value):
            continue
        if key in ("name", "method"):
            table[section][key] = ",".join(map(plugin, value.split(","))) if key == "method" else plugin(value)
        elif os.path.exists(_absolute(value, folder)):  # noqa: PTH110  # Otherwise it is a model's name on the Hub.
            table[section][key] = str(_absolute(value, folder))
    env = table.get("env")
    for part in env["parts"].values() if isinstance(env, dict) and isinstance(env.get("parts"), dict) else ():
        if isinstance(part, dict) and isinstance(part.get("name"), str):
            part["name"] = plugin(part["name"])
    located: Table = _located(table, folder)
    return located


def _located(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        located = {key: _located(item, folder) for key, item in value.items()}
        for key in ("reward", "command"):  # These lists, of `prompts` and of `agent`, may name files.
            if isinstance(value.get(key), list):
                located[key] = [_located(item, folder) for item in value[key]]
        return located
    if isinstance(value, str):
        value = Located(value)
        value.folder = folder
    return value
