"""The four ways in which PCCC changes a turn. Each gives a branch, or None where it does not apply."""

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
"""Of a tool's words."""

Change = dict[str, Any]
"""Fields of a `Branch`."""


def is_command(text: str) -> bool:
    """Whether a text game's `Action:` marks one."""
    return bool(MARKED.search(spoken(text)))


def as_json(text: str) -> Any:
    """None unless it is an object or a list."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _deletion(turn: Turn, last: bool) -> Change | None:
    """The frozen policy goes on from the history before the turn."""
    return {}


def _paraphrase(turn: Turn, last: bool) -> Change | None:
    """The environment's rewording, or else the bare command or tool call, without what the policy said around it."""
    text, calls = turn.message["content"], turn.message.get("tool_calls")
    if not calls and (given := turn.info.get("paraphrase")) is not None:
        return {"action": {"role": "assistant", "content": given}}
    bare = "" if calls else as_reply(command_of(turn.message)) if is_command(text) else text
    return {"action": turn.message | {"content": bare}} if bare.strip() != text.strip() else None


def _evidence(turn: Turn, last: bool) -> Change | None:
    other = turn.info.get("other_evidence")
    return None if last or other is None else {"contents": other}


def _perturbation(turn: Turn, last: bool) -> Change | None:
    """A person's words are no tool's output, and a picture cannot be changed word by word."""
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
    change = CHANGES[intervention](episode.turns[turn], turn == len(episode.turns) - 1)
    return None if change is None else Branch(episode=index, turn=turn, frozen=True, label=intervention, **change)


def perturbed(text: str) -> str:
    """Some words get other digits, or give way to another word of the text. JSON keeps its keys and its shape."""
    draws, words = random.Random(derive_seed(text)), sorted(set(WORD.findall(text)))

    def other(word: str) -> str:
        if any(map(str.isdecimal, word)):
            return re.sub(r"\d", lambda digit: str(1 + (int(digit[0]) + draws.randrange(8)) % 9), word)
        return next((own for own in draws.sample(words, min(2, len(words))) if own != word), word)

    def of_text(own: str) -> str:
        found = [word.start() for word in WORD.finditer(own)]
        chosen = set(draws.sample(found, max(min(1, len(found)), round(PERTURBED_SHARE * len(found)))))
        return WORD.sub(lambda word: other(word[0]) if word.start() in chosen else word[0], own)

    def of_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: of_value(own) for key, own in value.items()}
        if isinstance(value, list):
            return list(map(of_value, value))
        if isinstance(value, int | float):
            return not value if isinstance(value, bool) else value + draws.randint(1, 9)
        return of_text(value) if isinstance(value, str) else value

    data = as_json(text)
    return of_text(text) if data is None else json.dumps(of_value(data), ensure_ascii=False)
