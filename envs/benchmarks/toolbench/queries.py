"""Reads an entry of a query file, and names its functions as ToolBench's servers and recordings do."""

import re
from typing import Any

from counterturn.envs.benchmarks.toolbench.tasks import Task, schema

RESERVED = ("from", "class", "return", "false", "true", "id", "and")
TYPES = {"number": "number", "integer": "integer", "boolean": "boolean", "array": "array"}
LONGEST_NAME = 64
LONGEST_DESCRIPTION = 256


def query_task(entry: dict[str, Any]) -> Task:
    """Returns the task of a query file's entry, with each function's schema and its route on the server."""
    functions: dict[str, dict[str, Any]] = {}
    routes: dict[str, dict[str, str]] = {}
    for api in entry["api_list"]:
        tool = _identifier(api["tool_name"])
        endpoint = _unreserved(api["api_name"])
        name = f"{endpoint}_for_{tool}"[-LONGEST_NAME:]
        required, optional = api["required_parameters"], api["optional_parameters"]
        properties = {_unreserved(parameter["name"]): _parameter(parameter) for parameter in (*required, *optional)}
        description = _brief(api["api_description"])
        functions.setdefault(
            name, schema(name, description, properties, [_unreserved(parameter["name"]) for parameter in required])
        )
        routes.setdefault(name, {"category": api["category_name"], "tool_name": tool, "api_name": endpoint})
    return Task(entry["query"].strip(), functions, routes=routes)


def _parameter(parameter: dict[str, Any]) -> dict[str, Any]:
    example = {} if parameter.get("default") in ("", None) else {"example_value": parameter["default"]}
    kind = TYPES.get(parameter["type"].lower(), "string")
    return {"type": kind, "description": _brief(parameter["description"]), **example}


def _brief(description: str | None) -> str:
    return (description or "").strip()[:LONGEST_DESCRIPTION]


def _identifier(name: str) -> str:
    joined = "_".join(re.findall(r"[\u4e00-\u9fa5a-zA-Z0-9^]+", name)).lower()
    return f"get_{joined}" if joined[:1].isdigit() else joined


def _unreserved(name: str) -> str:
    identifier = _identifier(name)
    return f"is_{identifier}" if identifier in RESERVED else identifier
