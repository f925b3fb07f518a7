"""Reads a reply as one of BrowserGym's actions: a name from a table, and literal arguments. Nothing is executed."""

import ast
import re
from typing import Any, NamedTuple

from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.commands import HOW_TO_ANSWER, command_of

ANSWER, INFEASIBLE = "send_msg_to_user", "report_infeasible"
LONGEST = 8000
"""A command may have at most this many characters."""
LARGEST = 10**6
"""A numeric argument's magnitude must be below this."""


class Form(NamedTuple):
    """Describes a command: its arguments' types, the example in the prompt, and its `kind` for `Step.info`."""

    types: tuple[type, ...]
    example: str
    kind: str = "act"


FORMS = {
    "click": Form((str,), 'click("12")'),
    "hover": Form((str,), 'hover("12")'),
    "fill": Form((str, str), 'fill("12", "text")'),
    "select_option": Form((str, str), 'select_option("12", "option")'),
    "keyboard_press": Form((str,), 'keyboard_press("Enter")'),
    "scroll": Form((int, int), "scroll(0, 600)", "read"),
    "goto": Form((str,), 'goto("URL")', "read"),
    "go_back": Form((), "go_back()", "read"),
    "go_forward": Form((), "go_forward()", "read"),
    "new_tab": Form((), "new_tab()"),
    "tab_focus": Form((int,), "tab_focus(0)", "read"),
    "tab_close": Form((), "tab_close()"),
    ANSWER: Form((str,), f'{ANSWER}("answer")', "final"),
    INFEASIBLE: Form((str,), f'{INFEASIBLE}("reason")', "final"),
}
CALL = re.compile(r"(\w+) ?\((.*)\)")
RULES = (
    "Do the user's task in a web browser. You see the page as a tree, with each element's id in brackets. "
    f"The commands are: {', '.join(form.example for form in FORMS.values())}. The last two end the task. "
    f"Send the answer alone, with no other candidate. {HOW_TO_ANSWER}"
)


class Action(NamedTuple):
    """Holds a parsed command: a name in `FORMS`, and arguments of that form's types."""

    name: str
    arguments: tuple[Any, ...]


def read_action(message: Message) -> Action:
    """Returns the command in a message, or raises `ValueError` with the text that the policy is shown."""
    command = command_of(message)
    match = CALL.fullmatch(command) if len(command) <= LONGEST else None
    if not match or match[1] not in FORMS:
        raise ValueError("That is not one of the commands.")
    form = FORMS[match[1]]
    try:
        values = ast.literal_eval(f"[{match[2]}]")
        if not isinstance(values, list):
            raise ValueError
        return Action(match[1], tuple(_typed(value, kind) for value, kind in zip(values, form.types, strict=True)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"Write it as {form.example}.") from None


def _typed(value: Any, kind: type) -> Any:
    if type(value) in (int, float) and abs(value) < LARGEST:
        return kind(value)
    if type(value) is str and kind is str:
        return value.encode().decode()  # Refuses half of a surrogate pair.
    raise ValueError
