"""Removes the nulls with which Arrow pads each object to the keys of all objects in its column."""

from typing import Any

from counterturn.envs.data.files import Record

MAY_BE_NULL = ("default", "const")
"""The keys of a JSON schema whose value may really be null."""


class ExactObject(dict[str, Any]):
    """Marks an object that Arrow has held as JSON text, so that no null in it is padding."""


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Returns a copy in which no object at any depth has a null, except under the `kept` keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def unpadded_schemas(tools: list[Record]) -> list[Record]:
    """Returns tools' schemas without padding. A null default stays unless another null shows that they are padded."""
    return tools if without_nulls(tools, MAY_BE_NULL) == tools else without_nulls(tools)


def are_padded(messages: list[Any]) -> bool:
    """Returns whether messages have been through Arrow: they all have the same keys, and some values are null."""
    if not all(type(message) is dict and message.keys() == messages[0].keys() for message in messages):
        return False
    return any(value is None for message in messages for value in message.values())


def unpadded_arguments(value: Any, schema: Any, padded: bool) -> Any:
    """Returns a call's arguments as they were written, going by the JSON schema of its tool, if there is one.

    In a `padded` transcript a null stays only where the schema requires the key, and an integer that Arrow has made a
    float is restored. In any other, a null goes only where the schema lists its keys and this is none of them.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [unpadded_arguments(item, schema.get("items"), padded) for item in value]
    if isinstance(value, float) and padded and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    if not isinstance(value, dict) or isinstance(value, ExactObject):
        return value
    properties, required = schema.get("properties"), schema.get("required")
    known = properties if isinstance(properties, dict) else dict.fromkeys(value)
    nullable = (required if isinstance(required, list) else ()) if padded else known
    kept = (key for key, item in value.items() if item is not None or key in nullable)
    return {key: unpadded_arguments(value[key], known.get(key), padded) for key in kept}
