"""Matches what a run's methods said about their credit with the names under which a group's credit is stored."""

from collections.abc import Sequence
from typing import Any

from counterturn.envs.data.store import TurnCredit


def meanings_of(explanation: Sequence[dict[str, Any]], credits: Sequence[TurnCredit]) -> dict[str, Any]:
    """Returns the sentences for a group, as lists of `[name, text]` for terms and `[name, text, absent]` for parts.

    A method's meaning counts as a part's if some turn has that part, or if it says why a turn may have none.
    """
    stored = {name for credit in credits for name in credit["parts"]}
    terms: dict[str, str] = {}
    parts: dict[str, tuple[str, str]] = {}
    for method in explanation:
        terms[method["name"]] = method["text"]
        for key, meaning in method["meanings"].items():
            terms[f"{method['name']}.{key}"] = meaning["text"]
            # A part whose name an earlier method had taken is stored with its own method's name as a prefix.
            prefixed = f"{method['name']}_{key}"
            name = prefixed if prefixed in stored or key in parts else key
            if name in stored or meaning["absent"]:
                parts[name] = meaning["text"], meaning["absent"]
    return {"terms": list(terms.items()), "parts": [(name, *meaning) for name, meaning in parts.items()]}
