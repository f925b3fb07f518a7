"""Replaces a gym's OpenAI client, so that the gym gets either a reply of the shape that it expects or none at all."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from counterturn.envs.benchmarks.usergym.replies import Shape, restated
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.core.protocol import Message


class Escape(BaseException):
    """Carries a fault through a gym, which would turn any `Exception` into a reward of 0."""

    def __init__(self, fault: Exception) -> None:
        self.fault = fault


@contextmanager
def escaping() -> Iterator[None]:
    """Wraps any exception in the block in `Escape`. Use it around our code that a gym calls."""
    try:
        yield
    except Exception as fault:
        raise Escape(fault) from None


class GatewayAddress(str):
    """Carries an episode's helper LLM through a gym's configuration, as the gateway's URL.

    The gym passes it to `client` as `base_url`, so the client needs no state of its own.
    """

    llm: HelperLLM
    expected: list[Shape]
    graded: str
    """Holds everything that the policy has said in the episode, which a reply may quote."""

    @classmethod
    def of(cls, llm: HelperLLM) -> "GatewayAddress":
        """Returns a new address for an episode's helper LLM."""
        address = cls(llm.base_url(json_replies=True))
        address.llm = llm
        address.expected = []
        address.graded = ""
        return address

    def expect(self, shapes: Sequence[Shape], move: str) -> None:
        """Notes the policy's move, and the shapes of the replies to it, in the order that the gym asks for them."""
        self.expected = list(shapes)
        self.graded += f"\n{move}"

    def create(self, *, messages: list[Message], temperature: float, **_: Any) -> SimpleNamespace:
        """Stands in for OpenAI's `chat.completions.create`, and returns a reply in the next expected shape."""
        with escaping():
            read = functools.partial(restated, shape=self.expected.pop(0), graded=self.graded)
            text = self.llm.ask(messages, read, temperature=temperature)
        return SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=text))])


def client(*, base_url: GatewayAddress, **_: Any) -> SimpleNamespace:
    """Stands in for the constructor `openai.OpenAI`. Its completions are made by `base_url.create`."""
    return SimpleNamespace(chat=SimpleNamespace(completions=base_url))
