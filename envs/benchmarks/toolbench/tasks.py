"""Defines a task, the calls of its functions, and their responses."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from counterturn.envs.core.seeds import derive_seed

FINISH = "Finish"


class Request(NamedTuple):
    """Describes a call of one function."""

    name: str
    arguments: dict[str, Any]

    @property
    def id(self) -> str:
        """Returns the key of the call's recording.

        It ignores the order of the arguments, the space around their values, and whether a number is quoted.
        """
        values = {
            key: value.strip() if isinstance(value, str) else json.dumps(value) for key, value in self.arguments.items()
        }
        return f"{self.name}:{derive_seed(json.dumps(values, sort_keys=True)):x}"

    def text(self) -> str:
        """Returns the call as the policy would write it."""
        return f"<tool_call>{json.dumps(self._asdict(), ensure_ascii=False)}</tool_call>"


class Response(NamedTuple):
    """Holds an API's response, or its error."""

    text: str = ""
    error: str = ""

    @property
    def is_evidence(self) -> bool:
        """Returns whether the response has content and no error."""
        return not self.error and bool(self.text.strip())

    def shown(self) -> str:
        """Returns the text that the policy is shown."""
        return f"Error: {self.error} {self.text}".strip() if self.error else self.text.strip() or "(empty)"


@dataclass(frozen=True)
class Task:
    """Holds a user's request with its functions, and either recordings of their calls or their routes on a server."""

    query: str
    functions: dict[str, dict[str, Any]]
    """Maps each function's name to its schema. Finish is not among them."""
    recorded: dict[str, Response] = field(default_factory=dict)
    """Maps a request's id to its recorded response."""
    solution: list[Request] = field(default_factory=list)
    """Lists the recorded calls that led to `answer`."""
    answer: str = ""
    routes: dict[str, dict[str, str]] = field(default_factory=dict)
    """Maps each function's name to the category, tool and API by which a server knows it."""


def schema(name: str, description: str, properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    """Returns a function's JSON schema, in the form that chat templates take."""
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}
