"""Finds the training episodes that would pass the benchmark's checks without doing the task."""

from typing import Any

from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.calls import Action
from counterturn.envs.toolkit.candidates import unseen_numbers

MOST_UNSEEN_NUMBERS = 30
"""A policy may say at most this many numbers that it was never shown. That leaves room for sums and numbered lists."""


class Effort:
    """Records what the policy did and was shown in one episode."""

    def __init__(self, task: dict[str, Any], prompt: list[Message]) -> None:
        self._criteria = task.get("evaluation_criteria") or {}
        self._shown = [message["content"] for message in prompt]
        self._said: list[str] = []
        self._called = False

    def note(self, action: Action, observation: list[Message]) -> None:
        """Records a turn."""
        self._called |= any(not call.refusal for call in action.calls)
        self._said.append(action.text)
        self._shown += [message["content"] for message in observation]

    def games_the_checks(self) -> bool:
        """Says whether the policy called no tool where the solution does, or listed numbers in place of an answer.

        The benchmark pays for any episode that leaves the database right, and whose words contain the wanted facts.
        """
        solution = self._criteria.get("actions") or []
        if not self._called and any(action.get("requestor", "assistant") == "assistant" for action in solution):
            return True
        guessed = unseen_numbers(" ".join(self._said), " ".join(self._shown))
        return bool(self._criteria.get("communicate_info")) and len(guessed) > MOST_UNSEEN_NUMBERS
