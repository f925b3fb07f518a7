"""Implements the validity gate, which passes a changed turn only if it could have happened and differs as meant."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Pair
from counterturn.credit.methods.cvt.interventions import WORD, as_json, is_command
from counterturn.envs.core.episode import Turn
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken
from counterturn.envs.toolkit.commands import command_of

Check = Literal["syntax", "schema", "entailment"]
Entail = Callable[[Sequence[Pair]], Awaitable[list[float]]]

TYPED = re.compile(r"^\W*(think|search|read|verify|act|final)\b", re.IGNORECASE | re.MULTILINE)
CONTROL = re.compile(r"<\|\w+\|>|</?(?:s|think|tool_call)>")
"""Matches the control tokens of a chat template."""


async def rejections(
    changes: Sequence[tuple[Branch, Turn]], entail: Entail | None, threshold: float
) -> list[Check | None]:
    """Returns the first check that each change fails, or None. Without `entail`, entailment is not checked."""
    faults = [_fault_of_form(*change) for change in changes]
    asked = [
        (index, pair)
        for index, change in enumerate(changes)
        if entail and not faults[index]
        for pair in _pairs(*change)
    ]
    answers = await entail([pair for _, pair in asked]) if entail else []
    for (index, _), answer in zip(asked, answers, strict=True):
        # A paraphrase must say the same. A changed observation must no longer say what it did.
        if (answer >= threshold) != bool(changes[index][0].action):
            faults[index] = "entailment"
    return faults


def _fault_of_form(branch: Branch, turn: Turn) -> Check | None:
    """Returns `syntax` or `schema` if the changed text fails that check, or None."""
    if branch.action:
        new, old = [branch.action["content"]], [turn.message["content"]]
    elif branch.contents is not None:
        new = branch.contents if isinstance(branch.contents, list) else []
        old = [message["content"] for message in turn.observation]
    else:
        return None
    if len(new) != len(old) or not all(isinstance(text, str) for text in new):
        return "schema"
    silent = not ("".join(new).strip() or (branch.action or {}).get("tool_calls"))
    if silent or " ".join(new).split() == " ".join(old).split() or any(map(_is_malformed, new, old)):
        return "syntax"
    shape: Callable[[str], object] = _type_of_action if branch.action else _keys
    return None if list(map(shape, new)) == list(map(shape, old)) else "schema"


def _is_malformed(new: str, old: str) -> bool:
    return bool(set(CONTROL.findall(new)) - set(CONTROL.findall(old))) or (
        as_json(old) is not None and as_json(new) is None
    )


def _type_of_action(text: str) -> str:
    if is_command(text):
        return re.split(r"\W", command_of({"content": text}).lower(), maxsplit=1)[0]
    return "".join(TYPED.findall(spoken(text))[-1:]).lower()


def _keys(text: str) -> object:
    data = as_json(text)
    return sorted(data) if isinstance(data, dict) else type(data)


def _meant(action: Message) -> str:
    return command_of(action) if is_command(action["content"]) else spoken(action["content"])


def _pairs(branch: Branch, turn: Turn) -> list[Pair]:
    """Returns the premises and hypotheses on which the change's entailment is checked."""
    if branch.action:
        new, old = _meant(branch.action), _meant(turn.message)
        same = branch.action.get("tool_calls") or WORD.findall(new.lower()) == WORD.findall(old.lower())
        return [] if same else [(old, new), (new, old)]
    if branch.contents is None:
        return []
    # The lines that differ, since an NLI model reads only the start of a long text.
    now, then = (
        dict.fromkeys("\n".join(texts).splitlines())
        for texts in (branch.contents, [message["content"] for message in turn.observation])
    )
    added, gone = [line for line in now if line not in then], [line for line in then if line not in now]
    return [("\n".join(added or now), "\n".join(gone or then))]
