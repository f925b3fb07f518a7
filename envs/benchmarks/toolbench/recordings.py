"""Reads an answer file: the search tree in which a model tried to solve one request."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from counterturn.envs.benchmarks.toolbench.tasks import FINISH, Request, Response, Task, schema
from counterturn.envs.core.speech import storable

STRING = r'((?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*)'
ENVELOPE = re.compile(rf'\{{"error": "{STRING}", "response": "{STRING}')
"""Matches the start of a response that was cut at 1,024 characters, and so is no longer valid JSON."""
REFUSED_FOR_LOAD = ("Too many requests error...", "Rate limit per minute error...")
"""The server gives these errors when it is busy. They say nothing about the call itself."""


def recorded_task(record: dict[str, Any]) -> Task:
    """Returns an answer file's task, with the responses in its tree and the calls that led to its first answer."""
    generation = record["answer_generation"]
    functions = {
        function["name"]: _function(function) for function in generation["function"] if function["name"] != FINISH
    }
    recorded: dict[str, Response] = {}
    solution: list[Request] = []
    answer = ""
    for (*before, request), observation in _paths(record["tree"]["tree"], ()):
        if request.name in functions:
            response = _response(observation)
            if response.error not in REFUSED_FOR_LOAD and not recorded.get(request.id, Response()).is_evidence:
                recorded[request.id] = response
        elif request.name == FINISH and request.arguments.get("return_type") == "give_answer" and not answer:
            solution = [earlier for earlier in before if earlier.id in recorded]
            answer = str(request.arguments.get("final_answer", ""))
    return Task(generation["query"].strip(), functions, recorded, solution, answer)


def read_response(reply: dict[str, Any]) -> Response:
    """Converts the JSON object that a server sends, and that a recording keeps, to a `Response`."""
    body = reply["response"]
    text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
    return Response(storable(text), storable(str(reply["error"] or "")))


def _function(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function["parameters"]
    return schema(function["name"], function["description"], parameters["properties"], parameters["required"])


def _paths(node: dict[str, Any], before: tuple[Request, ...]) -> Iterator[tuple[tuple[Request, ...], str]]:
    """Yields the path of calls from the root to each call, with its observation.

    A call's arguments are its node's child.
    """
    for child in node["children"]:
        path = before
        if node["node_type"] == "Action" and (arguments := _arguments(child["description"])) is not None:
            path = (*before, Request(node["description"], arguments))
            yield path, child["observation"]
        yield from _paths(child, path)


def _arguments(text: str) -> dict[str, Any] | None:
    """Parses a call's arguments, or returns None if the recorded model wrote no JSON object."""
    with suppress(ValueError):
        arguments = json.loads(text or "{}", strict=False)
        return arguments if isinstance(arguments, dict) else None
    return None


def _response(observation: str) -> Response:
    with suppress(ValueError, LookupError, TypeError):
        return read_response(json.loads(observation))
    if match := ENVELOPE.match(observation.removesuffix("...")):
        error, text = (json.loads(f'"{group}"', strict=False) for group in match.groups())
        return read_response({"error": error, "response": f"{text}..."})
    return Response(storable(observation))
