"""Checks a section of a recipe against the dataclass that defines its keys."""

import dataclasses
import inspect
import typing
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from counterturn.cluster.config.loader import Located
from counterturn.credit.core.model_name import ModelName
from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.data.hub import DATA_KEYS, HubData, is_hub_name

CONFIG = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)


def validate(kind: type, table: Any, prefix: str, others: Sequence[str] = ()) -> dict[str, Any]:
    """Returns every field of the dataclass `kind` with its validated value or its default, or raises `InputError`.

    `prefix` is the section's dotted name, for messages. `others` are keys that the caller has taken out of the table,
    and that may be suggested for a misspelt one.
    """
    require(isinstance(table, Mapping), f"{prefix[:-1]} is a section. Set one of its keys, as in {prefix}KEY=VALUE.")
    declared_fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    fields = {field.name: field for field in declared_fields if field.init}
    hints = typing.get_type_hints(kind)
    for key, value in table.items():
        if key not in fields:
            known = [*_keys(kind, prefix), *(prefix + other for other in others)]
            name = next(iter(flatten({key: value}, prefix)), prefix + key)
            # The same key in another section is a better guess than a similar name in this one.
            moved = [candidate for candidate in known if candidate.endswith(f".{name.rpartition('.')[2]}")]
            advice = f"Did you mean {moved[0]}?" if moved else suggest(name, known)
            declared = key in inspect.get_annotations(kind) or not callable(vars(kind).get(key, kind))
            if declared and not kind.__module__.startswith("counterturn."):
                advice = f"To be one, {key} needs a type, and {kind.__name__} needs @dataclass."
            raise InputError(f"Unknown key {name}. {advice}")

    values = {}
    for key, field in fields.items():
        if key in table:
            values[key] = _value(hints[key], table[key], prefix + key)
        elif field.default_factory is not dataclasses.MISSING:
            values[key] = field.default_factory()
        else:
            require(field.default is not dataclasses.MISSING, f"{prefix}{key} has no default, and must be set.")
            values[key] = field.default
    return values


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a nested table's values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Returns whether the key matches any of the shell-style patterns."""
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def differences(before: Mapping[str, Any], now: Mapping[str, Any], ignored: Sequence[str] = ()) -> str:
    """Describes the first five differences between two flat tables, or returns an empty string if there is none."""
    changed = [key for key in {**now, **before} if before.get(key) != now.get(key) and not matches(key, ignored)]
    return "; ".join(f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in changed[:5])


def _section(hint: Any) -> type | None:
    """Returns the dataclass of a field that is a nested section, and None for any other field."""
    options = (hint, *typing.get_args(hint)) if typing.get_origin(hint) not in (list, tuple, dict) else ()
    return next((option for option in options if isinstance(option, type) and dataclasses.is_dataclass(option)), None)


def _keys(kind: type, prefix: str) -> list[str]:
    """Returns the dotted keys of a dataclass and its nested sections."""
    hints = typing.get_type_hints(kind)
    keys = []
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        section = _section(hints[field.name])
        keys += _keys(section, f"{prefix}{field.name}.") if section else [prefix + field.name]
    return keys


def _value(hint: Any, value: Any, key: str) -> Any:
    """Returns a key's value converted to its type. A list may be given as comma-separated text."""
    if section := _section(hint):
        return section(**validate(section, value, f"{key}."))
    if (typing.get_origin(hint) or hint) in (list, tuple) and isinstance(value, str | int):
        value = [item.strip() for item in str(value).split(",") if item.strip()]
    try:
        checked = TypeAdapter(hint, config=CONFIG).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}={value!r} is not valid. {error.errors()[0]['msg']}.") from error
    require(isinstance(checked, bool) or not isinstance(value, bool), f"{key} cannot be true or false.")
    if key.rpartition(".")[2] in DATA_KEYS and is_hub_name(value):
        HubData.of(value)
        return checked
    if isinstance(checked, Path) and isinstance(value, Located):
        return value.absolute()
    if hint is ModelName and isinstance(value, Located) and value and value.absolute().exists():
        return str(value.absolute())
    return checked
