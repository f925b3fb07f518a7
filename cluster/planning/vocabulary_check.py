"""Detects prompts whose words a model trained from scratch has never seen.

`sft` lists the words of its prompts in such a model's configuration, so that a run on other text can warn of it.
"""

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
    """Adds the messages' words to the list in the model's configuration, if it keeps one."""
    if hasattr(config, KEY):
        setattr(config, KEY, " ".join([*dict.fromkeys(getattr(config, KEY).split()) | _words(messages)][:MOST_WORDS]))


def unfamiliar_words(config: Any, messages: Iterable[Message]) -> list[str]:
    """Returns the messages' words that the model has not seen.

    The result is empty if the model keeps no list, or if they are at most `TOLERATED_SHARE` of the distinct words.
    """
    if not hasattr(config, KEY):
        return []
    words = _words(messages)
    known = set(getattr(config, KEY).split())
    unseen = [word for word in words if word not in known]
    return unseen if len(unseen) > TOLERATED_SHARE * len(words) else []
