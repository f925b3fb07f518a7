"""Turns Python functions into tools: derives their schemas, and calls them with the policy's arguments."""

import asyncio
import inspect
import json
import typing
from collections.abc import Callable, Iterable
from typing import Any

import docstring_parser
import msgspec

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.toolkit.calls import Call

REFUSALS = (ValueError, LookupError, ArithmeticError)
"""What a function raises for arguments that it cannot take. Any other error is a fault, which fails the episode."""


def finished(result: Any) -> Any:
    """Returns the result of a user's function, and runs it first if it is a coroutine."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


class Tool:
    """Wraps one function, with a JSON schema made from its types and its docstring."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", "")
        require(self.name.isidentifier(), f"A tool must be a function or method with a name, unlike {function!r}.")
        notes = docstring_parser.parse(inspect.getdoc(function) or "")
        hints = typing.get_type_hints(function)
        require(notes.description, f"The tool {self.name} needs a docstring, which tells the policy what it does.")
        fields: list[Any] = []
        for name, parameter in inspect.signature(function).parameters.items():
            require(
                name in hints and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY),
                f"Each parameter of the tool {self.name} needs a name and a type, unlike {parameter}.",
            )
            fields.append(
                (name, hints[name], msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default)
            )
        try:
            self._arguments = msgspec.defstruct(f"{self.name}_", fields, kw_only=True, forbid_unknown_fields=True)
            _, shapes = msgspec.json.schema_components([self._arguments])
        except TypeError as error:
            raise InputError(f"The tool {self.name} takes a type that is not JSON data: {error}") from error
        parameters = shapes.pop(f"{self.name}_")
        del parameters["title"]
        for note in notes.params:
            if note.description and note.arg_name in parameters["properties"]:
                parameters["properties"][note.arg_name]["description"] = note.description
        parameters |= {"$defs": shapes} if shapes else {}
        self.schema = {"name": self.name, "description": str(notes.description).strip(), "parameters": parameters}

    def call(self, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Checks the arguments and calls the function. Returns the text for the policy, and whether it is an error."""
        try:
            converted = msgspec.convert(arguments, self._arguments, strict=False)
            result = finished(self._function(**msgspec.structs.asdict(converted)))
        except (msgspec.ValidationError, *REFUSALS) as error:
            return f"Error: {'Not found: ' * isinstance(error, KeyError)}{error}", True
        if isinstance(result, str):
            return result, False
        return json.dumps(msgspec.to_builtins(result, enc_hook=str), ensure_ascii=False), False


class Tools:
    """Holds an episode's tools, whose names are distinct."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        require(isinstance(functions, Iterable), f"tools must return a list of functions, not {functions!r:.80}.")
        tools = list(map(Tool, functions))
        self._by_name = {tool.name: tool for tool in tools}
        require(len(self._by_name) == len(tools), "Two tools have the same name.")
        self.schemas = [tool.schema for tool in tools]

    def answer(self, call: Call) -> tuple[str, bool]:
        """Runs one call of the policy. Returns the text for the policy, and whether it is an error."""
        if call.refusal or call.name not in self._by_name:
            return call.refusal or f"Error: There is no such tool. {suggest(call.name, self._by_name)}", True
        return self._by_name[call.name].call(call.arguments)
