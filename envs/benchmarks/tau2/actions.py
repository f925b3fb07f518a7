"""Reads a message as speech and tool calls, and holds back the calls that would break the package."""

from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit import calls
from counterturn.envs.toolkit.calls import Action, Call

POWER = "Error: Powers are not supported."


def read_action(message: Message, turn: int) -> Action:
    """A call that is refused has no name, so the package counts it as an error."""
    action = calls.read_action(message, turn)
    return Action(action.text, [Call(own.id, refusal=POWER) if _is_power(own) else own for own in action.calls])


def _is_power(call: Call) -> bool:
    """The calculator is Python's `eval`, where 9**9**9 would hold the whole process for hours."""
    return call.name == "calculate" and "**" in str(call.arguments.get("expression"))
