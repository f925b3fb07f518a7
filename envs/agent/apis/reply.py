"""Divides the policy's action into the parts that every API returns."""

from dataclasses import dataclass
from typing import Literal

from counterturn.envs.agent.apis.request import Request
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.speech import spoken
from counterturn.envs.toolkit.completions import whole_call


@dataclass(frozen=True, kw_only=True)
class Reply:
    """Holds an action as the agent receives it."""

    reasoning: str
    text: str
    calls: list[Body]
    end: Literal["finished", "length", "stop"]
    """Whether the policy ended the reply, ran out of tokens, or wrote a stop sequence."""
    stop: str | None
    """The stop sequence that it wrote, if any."""
    context_tokens: int
    tokens: int
    model: str
    name: str
    """Makes the ids in the response unique."""


def reply_to(request: Request, action: Message) -> Reply:
    """Takes the reasoning out of an action's text, and cuts that at the request's first stop sequence."""
    whole = action["content"]
    text = spoken(whole)
    reasoning = ""
    if text != whole:
        reasoning = (whole.rpartition("</think>")[0] or whole.partition("<think>")[2]).replace("<think>", "").strip()
        text = text.lstrip()
    stop = min((stop for stop in request.stops if stop in text), key=text.find, default=None)
    calls = enumerate(action.get("tool_calls") or ())
    usage = action["usage"]
    return Reply(
        reasoning=reasoning,
        text=text.partition(stop)[0] if stop else text,
        calls=[] if stop else [whole_call(call, f"call_{request.name}_{index}") for index, call in calls],
        end="stop" if stop else "length" if usage["cut"] else "finished",
        stop=stop,
        context_tokens=usage["context"],
        tokens=usage["action"],
        model=str(request.body.get("model")),
        name=request.name,
    )
