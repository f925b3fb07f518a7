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
"""The start of a response that was cut at 1,024 characters, and so is no longer JSON."""
REFUSED_FOR_LOAD = ("Too many requests error...", "Rate limit per minute error...")
"""What the server says when it is busy, which tells nothing of the call."""


def recorded_task(record: dict[str, Any]) -> Task:
    generation = record["answer_generation"]
    functions = {own["name"]: _function(own) for own in generation["function"] if own["name"] != FINISH}
    recorded: dict[str, Response] = {}
    solution: list[Request] = []
    answer = ""
    for (*before, request), observation in _paths(record["tree"]["tree"], ()):
        if request.name in functions:
            response = _response(observation)
            if response.error not in REFUSED_FOR_LOAD and not recorded.get(request.id, Response()).is_evidence:
                recorded[request.id] = response
        elif request.name == FINISH and request.arguments.get("return_type") == "give_answer" and not answer:
            solution = [own for own in before if own.id in recorded]
            answer = str(request.arguments.get("final_answer", ""))
    return Task(generation["query"].strip(), functions, recorded, solution, answer)


def read_response(reply: dict[str, Any]) -> Response:
    """From the object that a server sends and a recording keeps."""
    body = reply["response"]
    text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
    return Response(storable(text), storable(str(reply["error"] or "")))


def _function(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function["parameters"]
    return schema(function["name"], function["description"], parameters["properties"], parameters["required"])


def _paths(node: dict[str, Any], before: tuple[Request, ...]) -> Iterator[tuple[tuple[Request, ...], str]]:
    """The calls from the root to each call, with its observation. A call's arguments are its node's child."""
    for child in node["children"]:
        path = before
        if node["node_type"] == "Action" and (arguments := _arguments(child["description"])) is not None:
            path = (*before, Request(node["description"], arguments))
            yield path, child["observation"]
        yield from _paths(child, path)


def _arguments(text: str) -> dict[str, Any] | None:
    """None where the recorded model wrote no JSON object."""
    with suppress(ValueError):
        arguments = json.loads(text or "{}", strict=False)
        return arguments if isinstance(arguments, dict) else None
    return None


def _response(observation: str) -> Response:
    with suppress(ValueError, LookupError, TypeError):
        return read_response(json.loads(observation))
    if match := ENVELOPE.match(observation.removesuffix("...")):
        error, text = (json.loads(f'"{own}"', strict=False) for own in match.groups())
        return read_response({"error": error, "response": f"{text}..."})
    return Response(storable(observation))
