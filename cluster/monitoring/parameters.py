"""Keeps secrets out of the recipe that a tracker shows."""

import re
from typing import Any

from counterturn.learner.doctor.redaction import HIDDEN, redact

SECRET_WORD = r"(?:key|token|secret|passw(?:or)?d|pass|pwd|credentials?|auth(?:orization)?|cookie)s?(?<!tokens)"
SECRET_NAME = re.compile(rf"(?i){SECRET_WORD}(?:\.|$)|secret|password")
"""Matches a dotted key such as `env.api_key`, but neither `max_tokens` nor `token_budget`."""
SECRET_ARGUMENT = re.compile(
    rf"""(?ix)
    ( {SECRET_WORD} ['"]? \s* [=:] \s* | (?<!\S) -[\w-]{{0,40}}? {SECRET_WORD} \s+ | \b bearer \s+ )
    (?: (?:bearer|basic) \s+ )? (?: "[^"]*" | '[^']*' | \S+ )
    """
)
"""Matches a secret in a command, a header or a connection string. Its group is the text that announces the secret."""


def without_secrets(value: Any, key: str = "") -> Any:
    """Returns a recipe's table, or a value in it, with whatever may be a secret hidden.

    Counterturn's own keys hold none, but the options of a user's environment may, and a tracker shows them to a team.
    """
    if isinstance(value, dict):
        return {name: without_secrets(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        flags = ["", *(item if isinstance(item, str) and item.startswith("-") else "" for item in value)]
        return [without_secrets(item, f"{key}.{flag}") for flag, item in zip(flags, value, strict=False)]
    if SECRET_NAME.search(key) and value != "" and not isinstance(value, bool):
        return HIDDEN
    return SECRET_ARGUMENT.sub(rf"\1{HIDDEN}", redact(value)) if isinstance(value, str) else value
