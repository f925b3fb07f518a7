"""Reads a tool call's argument that was written as bare text, with the type that the tool's JSON schema gives it."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from counterturn.envs.toolkit.calls import UNREADABLE, json_call

TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("string", "str"), (str,)),
    **dict.fromkeys(("integer", "int", "number", "float"), (int, float)),
    **dict.fromkeys(("boolean", "bool"), (bool,)),
    **dict.fromkeys(("array", "list", "tuple"), (list,)),
    **dict.fromkeys(("object", "dict"), (dict,)),
    "null": (type(None),),
}
"""Published tool sets also use Python's names for types."""
Schema = dict[str, Any]


def read_argument(text: str, name: str, parameters: Any, python_words: bool) -> Any:
    """Returns the value of the argument `name`, given its text and the schema of the tool's parameters.

    Where the schema allows both the text and the value that it spells, the value wins if the chat template writes it
    in exactly that way. `python_words` says that the template writes `None` and `True` for `null` and `true`.
    An argument without a type stays text.
    """
    schema = _schema_of(name, parameters, parameters, set())
    if _admits(schema, object(), parameters, set()):
        return text
    try:
        value = _parsed(text)
    except (*UNREADABLE, SyntaxError, MemoryError):
        return text
    if not _admits(schema, text, parameters, set()):
        return value
    written = isinstance(value, list | dict) or text == (str(value) if python_words else json.dumps(value))
    return value if written and not isinstance(value, str) and _admits(schema, value, parameters, set()) else text


def _parsed(text: str) -> Any:
    """Returns the value that a text spells in JSON, or else as a Python literal."""
    try:
        value = json.loads(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes in a literal.
            value = json.loads(json.dumps(ast.literal_eval(text.strip())))
    return json_call({"name": "", "arguments": {"": value}})[1][""]  # It refuses what cannot be stored.


def _schema_of(name: str, schema: Any, root: Any, followed: set[str]) -> Schema | None:
    """Gathers what an object's schema says of one property, or gives None if it says nothing."""
    if not isinstance(schema, dict):
        return None
    properties = schema.get("properties")
    parts = [properties.get(name) if isinstance(properties, dict) else None]
    parts += [_schema_of(name, subschema, root, seen) for subschema, seen in _required(schema, root, followed)]
    for options in _alternatives(schema):
        found = [subschema for option in options if (subschema := _schema_of(name, option, root, followed)) is not None]
        parts.append({"anyOf": found} if found else None)
    if parts := [part for part in parts if part is not None]:
        return {"allOf": parts}
    patterns = schema.get("patternProperties")
    for pattern, subschema in patterns.items() if isinstance(patterns, dict) else ():
        with suppress(re.error):
            if re.search(pattern, name):
                return {"allOf": [subschema]}
    return other if isinstance(other := schema.get("additionalProperties"), dict) else None


def _admits(schema: Any, value: Any, root: Any, followed: set[str]) -> bool:
    """Says whether a value has a type that the schema allows. Bounds and patterns are the environment's to check."""
    if not isinstance(schema, dict):
        return schema is not False
    if value is None and (schema.get("nullable") is True or schema.get("default", True) is None):
        return True
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list) and not any(
        item == value and (item is value or not isinstance(item, bool)) for item in listed
    ):
        return False
    names = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else "any")
    kinds = [
        TYPES.get(re.split(r"\W", str(name).lower())[0]) for name in (names if isinstance(names, list) else [names])
    ]
    return (
        any(kind is None or type(value) in kind for kind in kinds)
        and all(_admits(subschema, value, root, seen) for subschema, seen in _required(schema, root, followed))
        and all(
            any(_admits(subschema, value, root, followed) for subschema in options) for options in _alternatives(schema)
        )
    )


def _required(schema: Schema, root: Any, followed: set[str]) -> Iterator[tuple[Any, set[str]]]:
    """Yields the schemas behind `allOf` and a local `$ref`, each with the references that led to it."""
    if isinstance(parts := schema.get("allOf"), list):
        yield from ((part, followed) for part in parts)
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        yield (False if reference in followed else _pointed_at(reference, root)), followed | {reference}


def _pointed_at(reference: str, root: Any) -> Any:
    """Returns the schema that a local `$ref` points at."""
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return {"type": "object"}  # Frameworks that drop `$defs` leave references to nested objects behind.
    return root


def _alternatives(schema: Schema) -> list[list[Any]]:
    return [options for key in ("anyOf", "oneOf") if isinstance(options := schema.get(key), list) and options]
