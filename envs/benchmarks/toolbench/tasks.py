"""A request with its functions, and what is known of their responses."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from counterturn.envs.core.seeds import derive_seed

FINISH = "Finish"


class Request(NamedTuple):
    """A call of one function."""

    name: str
    arguments: dict[str, Any]

    @property
    def id(self) -> str:
        """The same whatever the order of the arguments, the space around them, and whether a number is quoted."""
        values = {key: own.strip() if isinstance(own, str) else json.dumps(own) for key, own in self.arguments.items()}
        return f"{self.name}:{derive_seed(json.dumps(values, sort_keys=True)):x}"

    def text(self) -> str:
        return f"<tool_call>{json.dumps(self._asdict(), ensure_ascii=False)}</tool_call>"


class Response(NamedTuple):
    text: str = ""
    error: str = ""

    @property
    def is_evidence(self) -> bool:
        return not self.error and bool(self.text.strip())

    def shown(self) -> str:
        return f"Error: {self.error} {self.text}".strip() if self.error else self.text.strip() or "(empty)"


@dataclass(frozen=True)
class Task:
    query: str
    functions: dict[str, dict[str, Any]]
    """Schemas by name, without Finish."""
    recorded: dict[str, Response] = field(default_factory=dict)
    """By the id of the request."""
    solution: list[Request] = field(default_factory=list)
    """The recorded calls that led to `answer`."""
    answer: str = ""
    routes: dict[str, dict[str, str]] = field(default_factory=dict)
    """How a server knows each function."""


def schema(name: str, description: str, properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}
