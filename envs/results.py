"""Checks what an environment's methods return."""

import json
import math
from dataclasses import replace
from typing import Any

from counterturn.envs.images import Images, named
from counterturn.envs.protocol import Message, Start, Step

EXPECTED = {"reset": Start, "step": Step, "cut_short": Step, "demonstrate": str, "gold_answer": str}


def checked(method: str, result: Any) -> Any:
    """What an environment's method returned, as a copy in plain data. Anything that could not be stored raises here."""
    if method == "rank":
        if not (isinstance(result, list) and all(isinstance(own, Step) for own in result)):
            raise TypeError(f"rank must return a list of Steps, and returned {result!r:.80}.")
        return [checked("step", own) for own in result]
    expected = EXPECTED.get(method, object)
    if not isinstance(result, expected):
        raise TypeError(f"{method} must return a {expected.__name__}, and returned {result!r:.80}.")
    if isinstance(result, Start):
        if not result.messages:
            raise ValueError("reset must give at least one message.")
        return Start(_messages(result.messages), _plain(result.tools))
    if isinstance(result, Step):
        metrics = {name: float(value) for name, value in result.metrics.items()}
        if not all(map(math.isfinite, (result.reward, *metrics.values()))):
            raise ValueError(f"step gave a number that is not finite: reward {result.reward}, metrics {metrics}.")
        plain = replace(result, observation=_messages(result.observation), info=_plain(result.info), metrics=metrics)
        done = bool(result.done or result.truncated)
        return replace(
            plain,
            reward=float(result.reward),
            done=done,
            success=bool(result.success),
            truncated=bool(result.truncated),
        )
    return _plain(result) if method == "snapshot" else result


def _messages(messages: list[Message]) -> list[Message]:
    if not all(isinstance(own, dict) and "role" in own and isinstance(own.get("content"), str) for own in messages):
        raise TypeError(f'Messages must be a list of dicts with a "role" and a text "content", not {messages!r:.80}.')
    return [_plain(own | {"images": None}) | _files(own) if _has_files(own) else _plain(own) for own in messages]


def _has_files(message: Message) -> bool:
    """JSON data under that key is the environment's own, and is passed on."""
    images = message.get("images")
    if isinstance(images, list | tuple):
        return any(not isinstance(image, str | dict) for image in images)
    return isinstance(images, bytes | bytearray)


def _files(message: Message) -> Message:
    if not all(isinstance(image, bytes) for image in message["images"]):
        raise TypeError('A message\'s "images" must be a list of PNG or JPEG files as bytes.')
    return {"images": list(message["images"])}


def has_images(result: Any) -> bool:
    messages = result.messages if isinstance(result, Start) else result.observation if isinstance(result, Step) else ()
    return any(map(_has_files, messages))


def with_named_images(result: Start | Step, images: Images) -> Start | Step:
    """With a name in place of each image, which `images` gains."""
    if isinstance(result, Start):
        return replace(result, messages=named(result.messages, images))
    return replace(result, observation=named(result.observation, images))


def _plain(data: Any) -> Any:
    return json.loads(json.dumps(data, ensure_ascii=False).encode())
