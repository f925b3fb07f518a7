"""Reads a message as speech and tool calls, and holds back the calls that would break the package."""

from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit import calls
from counterturn.envs.toolkit.calls import Action, Call

POWER = "Error: Powers are not supported."


def read_action(message: Message, turn: int) -> Action:
    """Returns a message's text and tool calls. A refused call has no name, so the package counts it as an error."""
    action = calls.read_action(message, turn)
    return Action(action.text, [Call(call.id, refusal=POWER) if _is_power(call) else call for call in action.calls])


def _is_power(call: Call) -> bool:
    """Returns whether a call asks the calculator for a power. It uses `eval`, where 9**9**9 would block for hours."""
    return call.name == "calculate" and "**" in str(call.arguments.get("expression"))
