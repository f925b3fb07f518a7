"""Reads what a user's code returns as a score: a number, or a dict with the reward, metrics and other facts."""

import json
import math
from collections.abc import Mapping
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Step

TAKEN_METRICS = ("rewritten",)
TAKEN_INFO = ("evidence",)
"""Counterturn reports or reads these itself, so a user's value of such a name is kept as `own_NAME`."""


def number_of(value: Any) -> float | None:
    """Returns a number, a bool, or an array or tensor of one element as a float, and None for anything else."""
    if hasattr(value, "item") and isinstance(shape := getattr(value, "shape", None), tuple) and math.prod(shape) == 1:
        value = value.item()
    if isinstance(value, str | bytes | complex) or hasattr(value, "__len__") or not hasattr(value, "__float__"):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):  # As for a symbolic expression.
        return None


def finite(value: Any, what: str) -> float:
    """Returns a value as a float, or raises `InputError`, whose message starts with `what`, unless it is finite."""
    number = number_of(value)
    if number is None or not math.isfinite(number):
        raise InputError(f"{what} must be a finite number, and is {value!r:.80}.")
    return number


def read_score(result: Any, source: str) -> Step:
    """Returns the last step of an episode for what the user's code, which `source` names, returned.

    The reward is the result itself, or a dict's `reward`, or else its `score`. The dict's other numbers, and those
    under `metrics`, become metrics, and the rest becomes `info`. It is a success if `success` says so, or else if `acc`
    is 1 or more, or else if the reward is.

    >>> step = read_score({"score": 0.5, "acc": True, "pred": "7"}, "compute_score")
    >>> step.reward, step.success, step.metrics, step.info
    (0.5, True, {'acc': 1.0}, {'pred': '7'})
    """
    given = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key = "reward" if "reward" in given else "score"
    reward = number_of(given.pop(key, None))
    if reward is None or not math.isfinite(reward):
        raise InputError(
            f'{source} must return a finite number, or a dict with one under "reward" or "score", '
            f"and returned {result!r:.80}."
        )
    if (success := given.pop("success", None)) is None:
        success = _solved(given, reward)
    require(not isinstance(success, str), f'The "success" from {source} must be true or false, and is {success!r:.80}.')
    if isinstance(given.get("metrics"), Mapping):
        given = dict(given.pop("metrics")) | given
    metrics = {}
    info = {}
    for name, value in given.items():
        if (number := number_of(value)) is not None:
            metrics[_free(str(name), TAKEN_METRICS)] = number
        elif value is not None:
            info[_free(str(name), TAKEN_INFO)] = _storable(value)
    return Step(reward=reward, done=True, success=bool(success), info=info, metrics=metrics)


def _solved(given: Mapping[Any, Any], reward: float) -> bool:
    accuracy = number_of(given.get("acc"))
    return (reward if accuracy is None else accuracy) >= 1


def _free(name: str, taken: tuple[str, ...]) -> str:
    return f"own_{name}" if name in taken else name


def _storable(value: Any) -> Any:
    """Returns a value as JSON data, with the text of whatever has no such form, since a note must not cost a reward."""

    def simpler(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else str(part)

    try:
        return json.loads(json.dumps(value, default=simpler))
    except (TypeError, ValueError):  # It has keys that JSON lacks, or holds itself.
        return str(value)
