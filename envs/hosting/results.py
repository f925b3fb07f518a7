"""Checks what an environment's methods return."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from counterturn.envs.core.images import Images, named
from counterturn.envs.core.protocol import Constraint, Message, Outcome, Rewriting, Start, Step, with_constraint
from counterturn.envs.hosting.plain import Copier

EXPECTED = {"reset": Start, "step": Step, "cut_short": Step, "demonstrate": str, "gold_answer": str}
LARGEST_REWARD = 1e18
"""Beyond this, the square of an advantage would overflow float32."""


def checked(method: str, result: Any) -> Any:
    """Returns what an environment's method returned, as a copy in plain data. What cannot be stored raises here."""
    if method == "rank":
        if not (isinstance(result, list) and all(isinstance(step, Step) for step in result)):
            raise TypeError(f"rank must return a list of Steps, and returned {result!r:.80}.")
        return [checked("step", step) for step in result]
    expected = EXPECTED.get(method, object)
    copier = Copier()
    if not isinstance(result, expected):
        raise TypeError(f"{method} must return a {expected.__name__}, and returned {result!r:.80}.")
    if isinstance(result, Start):
        if not result.messages:
            raise ValueError("reset must give at least one message.")
        messages, tools = _messages(result.messages, copier), _tools(result.tools, copier)
        return Start(messages, tools, _constraint(result.constraint, copier), bool(result.next_trained))
    if isinstance(result, Step):
        return _step(result, copier)
    if method == "lowest_reward":
        return _reward(result)
    if method == "snapshot":  # It is not stored, and `restore` must get back the same types.
        return json.loads(json.dumps(result))
    return copier.copy(result) if expected is str else result


def fields_of(result: Start | Step) -> dict[str, Any]:
    """Returns a checked result as a dict, for another interpreter. `start_of` and `step_of` rebuild it."""
    return vars(result) | {"constraint": result.constraint and vars(result.constraint)}


def start_of(fields: dict[str, Any]) -> Start:
    """Rebuilds a `Start` from what `fields_of` returned."""
    return Start(**with_constraint(fields))


def step_of(fields: dict[str, Any]) -> Step:
    """Rebuilds a `Step`, of the class that it had, from what `fields_of` returned."""
    kind = Rewriting if "history" in fields else Outcome if "turn_rewards" in fields else Step
    return kind(**with_constraint(fields))


def _step(step: Step, copier: Copier) -> Step:
    if not isinstance(info := copier.copy(step.info), dict):
        raise TypeError(f"info must be a dict, not {step.info!r:.80}.")
    if isinstance(step, Rewriting):
        step = replace(step, history=_messages(step.history, copier), tools=_tools(step.tools, copier))
    if isinstance(step, Outcome):
        turn_rewards = list(map(_reward, step.turn_rewards))
        step = replace(step, turn_rewards=turn_rewards, gold_answer=copier.copy(step.gold_answer))
    return replace(
        step,
        observation=_messages(step.observation, copier),
        reward=_reward(step.reward),
        done=bool(step.done or step.truncated or step.forfeit),
        success=bool(step.success),
        info=info,
        metrics={copier.copy(str(name)): _metric(value) for name, value in step.metrics.items()},
        truncated=bool(step.truncated),
        forfeit=bool(step.forfeit),
        constraint=_constraint(step.constraint, copier),
        trained=bool(step.trained),
        next_trained=bool(step.next_trained),
    )


def _constraint(constraint: Constraint | None, copier: Copier) -> Constraint | None:
    """Returns None for one that demands nothing. In any other, a `tool` comes with `must_call`."""
    if constraint is None:
        return None
    if not isinstance(constraint, Constraint):
        raise TypeError(f"constraint must be a Constraint, not {constraint!r:.80}.")
    if not (constraint.schema is None or isinstance(constraint.schema, Mapping)):
        raise TypeError(f"A constraint's schema must be a JSON schema as a dict, not {constraint.schema!r:.80}.")
    if not isinstance(constraint.tool, str):
        raise TypeError(f"A constraint's tool must be a tool's name, not {constraint.tool!r:.80}.")
    plain = Constraint(
        schema=copier.copy(constraint.schema),
        must_call=bool(constraint.must_call or constraint.tool),
        tool=copier.copy(constraint.tool),
        single_call=bool(constraint.single_call),
    )
    return None if plain == Constraint() else plain


def _reward(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"a reward must be a number, not {value!r:.80}.")
    if not abs(reward := float(value)) <= LARGEST_REWARD:
        raise ValueError(f"the reward {reward} is not finite, or is larger than {LARGEST_REWARD:g}.")
    return reward


def _metric(value: Any) -> float:
    """Returns a metric as a float. A missing or too large one is NaN, which is stored and left out of the means."""
    with suppress(OverflowError):
        return math.nan if value is None else float(value)
    return math.nan


def _tools(tools: list[dict[str, Any]] | None, copier: Copier) -> list[dict[str, Any]]:
    plain = copier.copy(tools or [])
    if not (isinstance(plain, list) and all(isinstance(tool, dict) for tool in plain)):
        raise TypeError(f"tools must be a list of JSON schemas, not {tools!r:.80}.")
    return plain


def _messages(messages: list[Message], copier: Copier) -> list[Message]:
    messages = list(messages) if isinstance(messages, Iterator) else messages
    if not (isinstance(messages, list | tuple) and all(map(_is_message, messages))):
        raise TypeError(f'Messages must be a list of dicts with a "role" and a text "content", not {messages!r:.80}.')
    return [
        copier.copy(message | {"images": None}) | _files(message) if _has_files(message) else copier.copy(message)
        for message in messages
    ]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _has_files(message: Message) -> bool:
    """Returns whether a message's `images` holds files. JSON data under that key is passed on as it is."""
    images = message.get("images")
    if isinstance(images, list | tuple):
        return any(not isinstance(image, str | dict) for image in images)
    return isinstance(images, bytes | bytearray)


def _files(message: Message) -> Message:
    if not all(isinstance(image, bytes) for image in message["images"]):
        raise TypeError('A message\'s "images" must be a list of PNG or JPEG files as bytes.')
    return {"images": list(message["images"])}


def has_images(result: Any) -> bool:
    """Returns whether a `Start` or a `Step` shows any image files."""
    messages = result.messages if isinstance(result, Start) else result.observation if isinstance(result, Step) else ()
    return any(map(_has_files, messages))


def with_named_images(result: Start | Step, images: Images) -> Start | Step:
    """Returns the result with a name in place of each image's bytes, and adds the bytes to `images`."""
    if isinstance(result, Start):
        return replace(result, messages=named(result.messages, images))
    return replace(result, observation=named(result.observation, images))
