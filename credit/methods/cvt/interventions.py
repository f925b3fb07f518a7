"""Defines the four ways in which PCCC changes a turn. Each gives a branch, or None where it does not apply."""

import json
import random
import re
from collections.abc import Callable
from typing import Any, Literal

from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import spoken
from counterturn.envs.toolkit.commands import MARKED, as_reply, command_of

Intervention = Literal["deletion", "paraphrase", "evidence", "perturbation"]
KEPT = "kept"
"""The arm in which the turn stays as it was."""

WORD = re.compile(r"\w+")
PERTURBED_SHARE = 0.3
"""The share of the words in a tool's output that a perturbation changes."""

Change = dict[str, Any]
"""The fields of a `Branch` that an intervention sets."""


def is_command(text: str) -> bool:
    """Returns whether the text marks a text game's command, as with `Action:`."""
    return bool(MARKED.search(spoken(text)))


def as_json(text: str) -> Any:
    """Returns the JSON object or list that the text spells, or None."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _deletion(turn: Turn, last: bool) -> Change | None:
    """Changes no field, so the frozen policy continues from the history before the turn."""
    return {}


def _paraphrase(turn: Turn, last: bool) -> Change | None:
    """Replaces the action with the environment's rewording, or else with its bare command or tool call."""
    text = turn.message["content"]
    calls = turn.message.get("tool_calls")
    if not calls and (given := turn.info.get("paraphrase")) is not None:
        return {"action": {"role": "assistant", "content": given}}
    bare = "" if calls else as_reply(command_of(turn.message)) if is_command(text) else text
    return {"action": turn.message | {"content": bare}} if bare.strip() != text.strip() else None


def _evidence(turn: Turn, last: bool) -> Change | None:
    """Replaces the observation with the environment's `other_evidence`."""
    other = turn.info.get("other_evidence")
    return None if last or other is None else {"contents": other}


def _perturbation(turn: Turn, last: bool) -> Change | None:
    """Garbles a tool's output. It skips a person's words, and images, which cannot be changed word by word."""
    of_a_tool = turn.uses_tool or turn.message.get("tool_calls") or is_command(turn.message["content"])
    if last or not (of_a_tool and turn.observation) or any(message.get("images") for message in turn.observation):
        return None
    return {"contents": [perturbed(message["content"]) for message in turn.observation]}


CHANGES: dict[Intervention, Callable[[Turn, bool], Change | None]] = {
    "deletion": _deletion,
    "paraphrase": _paraphrase,
    "evidence": _evidence,
    "perturbation": _perturbation,
}


def propose(intervention: Intervention, index: int, episode: Episode, turn: int) -> Branch | None:
    """Returns the branch that applies an intervention to a turn of episode `index`, or None if it does not apply."""
    change = CHANGES[intervention](episode.turns[turn], turn == len(episode.turns) - 1)
    return None if change is None else Branch(episode=index, turn=turn, frozen=True, label=intervention, **change)


def perturbed(text: str) -> str:
    """Returns the text with some words given other digits, or replaced by another of its words.

    JSON keeps its keys and its shape.
    """
    draws = random.Random(derive_seed(text))
    words = sorted(set(WORD.findall(text)))

    def other(word: str) -> str:
        if any(map(str.isdecimal, word)):
            return re.sub(r"\d", lambda digit: str(1 + (int(digit[0]) + draws.randrange(8)) % 9), word)
        return next((candidate for candidate in draws.sample(words, min(2, len(words))) if candidate != word), word)

    def of_text(part: str) -> str:
        found = [word.start() for word in WORD.finditer(part)]
        chosen = set(draws.sample(found, max(min(1, len(found)), round(PERTURBED_SHARE * len(found)))))
        return WORD.sub(lambda word: other(word[0]) if word.start() in chosen else word[0], part)

    def of_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: of_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(of_value, value))
        if isinstance(value, int | float):
            return not value if isinstance(value, bool) else value + draws.randint(1, 9)
        return of_text(value) if isinstance(value, str) else value

    data = as_json(text)
    return of_text(text) if data is None else json.dumps(of_value(data), ensure_ascii=False)
