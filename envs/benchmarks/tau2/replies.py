"""Asks the simulated user and the judge through the gateway, and accepts only replies that the package can use."""

import json
from typing import Any

from counterturn.envs.benchmarks.tau2.actions import read_action
from counterturn.envs.core.llm import HelperLLM, ask_for_message
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.replies import Fields, field, read_json
from counterturn.envs.toolkit.calls import Action

TEMPERATURE = 0
"""The makers', for user and judge. A role's own `temperature` replaces it."""
MET = {"true": True, "yes": True, "false": False, "no": False}


def ask_user(user: HelperLLM, messages: list[Message], tools: list[dict[str, Any]]) -> Action:
    """Its reasoning, which would give its instructions away, is left out."""
    request = {"messages": messages, "temperature": TEMPERATURE}
    request |= {"tools": tools, "tool_choice": "auto"} if tools else {}

    def parse(message: Message) -> Action:
        reply = read_action(message, len(messages))
        if not (reply.text or reply.calls) or any(call.refusal for call in reply.calls):
            raise ValueError("it was empty or had a malformed tool call")
        return reply

    action: Action = ask_for_message(user, request, parse)
    return action


def ask_judge(judge: HelperLLM, messages: list[Message], assertions: int) -> str:
    """The bare JSON of a verdict on each assertion. The package would take a reply with none for a pass."""
    graded = "\n".join(own["content"] for own in messages if own["role"] != "system")

    def shape(fields: Fields) -> list[bool]:
        results = field(fields, "results")
        words = (
            [field(own, "metExpectation") for own in results if isinstance(own, dict)] if type(results) is list else []
        )
        if len(words) != assertions or not all(str(own).lower() in MET for own in words):
            raise ValueError(
                f'its JSON must hold {assertions} "results", each with a "metExpectation" of true or false'
            )
        return [MET[str(own).lower()] for own in words]

    verdicts = judge.ask(messages, lambda reply: read_json(reply, shape, graded), temperature=TEMPERATURE)
    return json.dumps(
        {"results": [{"metExpectation": met, "expectedOutcome": "", "reasoning": ""} for met in verdicts]}
    )
