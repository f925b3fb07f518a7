"""Asks the simulated user and the judge through the gateway, and accepts only replies that the package can use."""

import json
from typing import Any

from counterturn.envs.benchmarks.tau2.actions import read_action
from counterturn.envs.core.llm import HelperLLM, ask_for_message
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.replies import Fields, field, read_json
from counterturn.envs.toolkit.calls import Action

TEMPERATURE = 0
"""The benchmark runs its user and judge at this temperature. A role's own `temperature` replaces it."""
MET = {"true": True, "yes": True, "false": False, "no": False}


def ask_user(user: HelperLLM, messages: list[Message], tools: list[dict[str, Any]]) -> Action:
    """Returns the simulated user's next text or tool calls. Its reasoning, which reveals its instructions, is cut."""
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
    """Returns the judge's verdict on each assertion, as bare JSON.

    Only a reply with all the verdicts is accepted, since the package would take one with none for a pass.
    """
    graded = "\n".join(message["content"] for message in messages if message["role"] != "system")

    def shape(fields: Fields) -> list[bool]:
        results = field(fields, "results")
        words = (
            [field(result, "metExpectation") for result in results if isinstance(result, dict)]
            if type(results) is list
            else []
        )
        if len(words) != assertions or not all(str(word).lower() in MET for word in words):
            raise ValueError(
                f'its JSON must hold {assertions} "results", each with a "metExpectation" of true or false'
            )
        return [MET[str(word).lower()] for word in words]

    verdicts = judge.ask(messages, lambda reply: read_json(reply, shape, graded), temperature=TEMPERATURE)
    return json.dumps(
        {"results": [{"metExpectation": met, "expectedOutcome": "", "reasoning": ""} for met in verdicts]}
    )
