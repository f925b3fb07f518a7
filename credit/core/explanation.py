"""Collects what a run's methods say about their credit. It is stored with the episodes, so no reader runs a method."""

import inspect
from collections.abc import Mapping
from typing import Any

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Meaning
from counterturn.envs.core.errors import RunError


def explanation(methods: Mapping[str, Method]) -> list[dict[str, Any]]:
    """Returns JSON data with each method's `name`, its `text` and the `meanings` of its parts and terms."""
    return [
        {"name": name, "text": _summary(type(method)), "meanings": _meanings(name, method)}
        for name, method in methods.items()
    ]


def _summary(kind: type) -> str:
    """Returns the first paragraph of a class's own docstring. `dataclass` gives a class with none its signature."""
    text = inspect.cleandoc(kind.__doc__ or "")
    return "" if text.startswith(f"{kind.__name__}(") else " ".join(text.partition("\n\n")[0].split())


def _meanings(name: str, method: Method) -> dict[str, dict[str, str]]:
    meanings = method.explain()
    if not (isinstance(meanings, Mapping) and all(isinstance(meaning, Meaning) for meaning in meanings.values())):
        raise RunError(f"The method {name} must return a Meaning for each name from explain(), not {meanings!r:.80}.")
    return {str(key): {"text": str(meaning.text), "absent": str(meaning.absent)} for key, meaning in meanings.items()}
