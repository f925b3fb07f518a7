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

CONFIG = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)


def validate(kind: type, table: Any, prefix: str, others: Sequence[str] = ()) -> dict[str, Any]:
    """Every field of `kind` with its value or default. `others` are keys that the caller has taken out."""
    require(isinstance(table, Mapping), f"{prefix[:-1]} is a section. Set one of its keys, as in {prefix}KEY=VALUE.")
    fields = {own.name: own for own in dataclasses.fields(kind) if own.init} if dataclasses.is_dataclass(kind) else {}
    hints = typing.get_type_hints(kind)
    for key, value in table.items():
        if key not in fields:
            known = [*_keys(kind, prefix), *(prefix + other for other in others)]
            name = next(iter(flatten({key: value}, prefix)), prefix + key)
            # A key in the wrong section is nearer than a like name in the right one.
            moved = [own for own in known if own.endswith(f".{name.rpartition('.')[2]}")]
            advice = f"Did you mean {moved[0]}?" if moved else suggest(name, known)
            declared = key in inspect.get_annotations(kind) or not callable(vars(kind).get(key, kind))
            if declared and not kind.__module__.startswith("counterturn."):
                advice = f"To be one, {key} needs a type, and {kind.__name__} needs @dataclass."
            raise InputError(f"Unknown key {name}. {advice}")

    values = {}
    for key, own in fields.items():
        if key in table:
            values[key] = _value(hints[key], table[key], prefix + key)
        elif own.default_factory is not dataclasses.MISSING:
            values[key] = own.default_factory()
        else:
            require(own.default is not dataclasses.MISSING, f"{prefix}{key} has no default, and must be set.")
            values[key] = own.default
    return values


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def differences(before: Mapping[str, Any], now: Mapping[str, Any], ignored: Sequence[str] = ()) -> str:
    """The first few, in words, between two flat tables. Empty where there is none."""
    changed = [key for key in {**now, **before} if before.get(key) != now.get(key) and not matches(key, ignored)]
    return "; ".join(f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in changed[:5])


def _section(hint: Any) -> type | None:
    options = (hint, *typing.get_args(hint)) if typing.get_origin(hint) not in (list, tuple, dict) else ()
    return next((own for own in options if isinstance(own, type) and dataclasses.is_dataclass(own)), None)


def _keys(kind: type, prefix: str) -> list[str]:
    hints = typing.get_type_hints(kind)
    keys = []
    for own in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        section = _section(hints[own.name])
        keys += _keys(section, f"{prefix}{own.name}.") if section else [prefix + own.name]
    return keys


def _value(hint: Any, value: Any, key: str) -> Any:
    if section := _section(hint):
        return section(**validate(section, value, f"{key}."))
    if (typing.get_origin(hint) or hint) in (list, tuple) and isinstance(value, str | int):
        value = [item.strip() for item in str(value).split(",") if item.strip()]
    try:
        checked = TypeAdapter(hint, config=CONFIG).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}={value!r} is not valid. {error.errors()[0]['msg']}.") from error
    require(isinstance(checked, bool) or not isinstance(value, bool), f"{key} cannot be true or false.")
    if isinstance(checked, Path) and isinstance(value, Located):
        return value.absolute()
    if hint is ModelName and isinstance(value, Located) and value and value.absolute().exists():
        return str(value.absolute())
    return checked
