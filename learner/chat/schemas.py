"""Prepares a user's JSON schema for llguidance, and refuses one that is too large for it."""

import json
import re
from typing import Any

from counterturn.envs.core.errors import InputError, require

SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""The only white space is one optional space after a comma or a colon, so a reply cannot run on in white space."""
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""The formats that llguidance enforces. To JSON Schema, any other is only a note."""
VERSIONED_UUID = re.compile(r"uuid([1-8])")
LOOKAROUND = re.compile(r"\(\?<?[=!]")
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")

# llguidance follows references and properties by recursion, and unrolls counted arrays. Far beyond these limits it
# overflows its stack or fills the memory, either of which ends the process. Its time for `multipleOf` grows with that.
MOST_DEPTH = 64
MOST_OBJECTS = 2000
MOST_PROPERTIES = 1000
MOST_ITEMS = 10_000
MOST_DIGITS = 5
MOST_OPTIONAL = 400
"""Each optional property takes four of the 2,000 items that the parser may hold. Past that it ends every reply."""


def json_rule(schema: dict[str, Any]) -> str:
    """Returns the Lark expression that matches a schema's JSON. It raises `InputError` for one past the limits."""
    require(_depth(schema, MOST_DEPTH + 1) <= MOST_DEPTH, f"It is nested more than {MOST_DEPTH} levels deep.")
    prepared = _prepared(schema)
    require(_count_objects(prepared) <= MOST_OBJECTS, f"It has more than {MOST_OBJECTS} parts.")
    try:
        return f"%json {json.dumps(prepared | {'x-guidance': SPACING}, allow_nan=False)}"
    except ValueError as error:
        raise InputError(f"It is not JSON: {error}") from error


def _prepared(schema: Any) -> Any:
    """Rewrites what pydantic and Zod emit and llguidance refuses. Only `uniqueItems` is lost by that."""
    if isinstance(schema, list):
        return list(map(_prepared, schema))
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in BY_NAME and isinstance(value, dict):
            result[key] = {name: _prepared(part) for name, part in value.items()}
        elif key == "anyOf" and isinstance(value, list):  # Pydantic's `Decimal` is a number, or text with a lookahead.
            result[key] = _prepared([part for part in value if not _looks_around(part)] or value)
        elif key == "format" and value not in FORMATS:
            if (uuid := VERSIONED_UUID.fullmatch(str(value))) and "pattern" not in schema:
                result |= {"format": "uuid", "pattern": f"^.{{14}}{uuid[1]}.{{4}}[89ab]"}
        elif key == "maxItems" and isinstance(value, int | float):
            result[key] = min(value, MOST_ITEMS)
        elif key != "uniqueItems" and (key, value) != ("propertyNames", {"type": "string"}):
            result[key] = _prepared(value) if key in NESTED else value
    return result


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(LOOKAROUND.search(str(schema.get("pattern"))))


def _depth(value: Any, most: int) -> int:
    """Returns how deeply JSON data is nested, or `most` if that is less."""
    if not (most and isinstance(value, dict | list)):
        return 0
    return 1 + max(
        (_depth(item, most - 1) for item in (value.values() if isinstance(value, dict) else value)), default=0
    )


def _count_objects(value: Any) -> int:
    """Counts the objects in JSON data, and checks the sizes in each, since a reference may make a schema of any."""
    if isinstance(value, list):
        return sum(map(_count_objects, value))
    if not isinstance(value, dict):
        return 0
    for key, item in value.items():
        if key in ("properties", "required", "prefixItems") and isinstance(item, dict | list):
            require(len(item) <= MOST_PROPERTIES, f"Its {key} has more than {MOST_PROPERTIES} entries.")
        if key in ("minItems", "maxItems") and isinstance(item, int | float):
            require(item <= MOST_ITEMS, f"Its {key} is above {MOST_ITEMS}.")
        if key == "multipleOf" and isinstance(item, int | float):
            digits = len(str(item).partition("e")[0].replace(".", "").strip("-0"))
            require(digits <= MOST_DIGITS, f"Its multipleOf has more than {MOST_DIGITS} significant digits.")
    if isinstance(properties := value.get("properties"), dict):
        required = value.get("required")
        optional = properties.keys() - map(str, required if isinstance(required, list) else ())
        require(len(optional) <= MOST_OPTIONAL, f"It has an object with more than {MOST_OPTIONAL} optional properties.")
    choices = value.get("enum")
    constants = [value.get("const"), *(choices if isinstance(choices, list) else ())]
    return 1 + sum(map(_count_objects, value.values())) + sum(map(_count_entries, constants))


def _count_entries(constant: Any) -> int:
    """Counts the entries of a constant's arrays and objects, each of which llguidance makes a schema of."""
    if not isinstance(constant, dict | list):
        return 0
    return len(constant) + sum(map(_count_entries, constant.values() if isinstance(constant, dict) else constant))
