"""A model that `sft` made from scratch lists the words of its prompts, so that a run on other text can say so."""

import re
from collections.abc import Iterable
from typing import Any

from counterturn.envs.core.protocol import Message

KEY = "counterturn_words"
MOST_WORDS = 20_000
TOLERATED_SHARE = 0.05


def _words(messages: Iterable[Message]) -> dict[str, None]:
    return dict.fromkeys(word for message in messages for word in re.findall(r"[^\W\d]\w*", message["content"]))


def note_words(config: Any, messages: Iterable[Message]) -> None:
    """Adds to the list in the model's configuration, if it keeps one."""
    if hasattr(config, KEY):
        setattr(config, KEY, " ".join([*dict.fromkeys(getattr(config, KEY).split()) | _words(messages)][:MOST_WORDS]))


def unfamiliar_words(config: Any, messages: Iterable[Message]) -> list[str]:
    """The prompt's words that the model has not seen, if it keeps a list and they are more than a few."""
    if not hasattr(config, KEY):
        return []
    words, known = _words(messages), set(getattr(config, KEY).split())
    strange = [word for word in words if word not in known]
    return strange if len(strange) > TOLERATED_SHARE * len(words) else []
