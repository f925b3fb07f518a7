"""Asks the simulated user and the judge through the gateway, and accepts only replies that the package can use."""

import json
from typing import Any

from counterturn.envs.calls import Action
from counterturn.envs.errors import HelperError
from counterturn.envs.llm import READINGS, HelperLLM, reply_to
from counterturn.envs.protocol import Message
from counterturn.envs.speech import spoken
from counterturn.envs.tau2.actions import read_action

TEMPERATURE = 0
"""The makers', for user and judge. A role's own `temperature` replaces it."""


def ask_user(user: HelperLLM, messages: list[Message], tools: list[dict[str, Any]]) -> Action:
    """Its reasoning, which would give its instructions away, is left out."""
    request = {"messages": messages, "temperature": TEMPERATURE}
    request |= {"tools": tools, "tool_choice": "auto"} if tools else {}
    for _ in range(READINGS):
        reply = read_action(reply_to(user, request), len(messages))
        if (reply.text or reply.calls) and not any(call.refusal for call in reply.calls):
            return reply
    raise HelperError(f"llm.{user.role} gave {READINGS} replies that were empty or had a malformed tool call.")


def ask_judge(judge: HelperLLM, messages: list[Message], assertions: int) -> str:
    """The bare JSON of a verdict on each assertion. The package would take a reply with none for a pass."""

    def parse(reply: str) -> str:
        text = spoken(reply)
        results = json.loads(text[text.index("{") : text.rindex("}") + 1]).get("results")
        if not (isinstance(results, list) and len(results) == assertions and all(map(_is_verdict, results))):
            raise ValueError(f"it must hold {assertions} results, each with a metExpectation of true or false")
        words = ("expectedOutcome", "reasoning")
        return json.dumps({"results": [own | {key: str(own.get(key, "")) for key in words} for own in results]})

    return str(judge.ask(messages, parse, temperature=TEMPERATURE))


def _is_verdict(result: Any) -> bool:
    return isinstance(result, dict) and isinstance(result.get("metExpectation"), bool)
