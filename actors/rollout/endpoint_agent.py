"""An agent that is a model behind an OpenAI-compatible URL. It records no token ids, so it can only be evaluated."""

import base64
from dataclasses import dataclass

from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.openai import CHARACTERS_PER_TOKEN
from counterturn.actors.llm.protocol import ChatRequest, Completion, ContextOverflow, LLMError
from counterturn.actors.rollout.episode import Failed, Stop
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.images import Images, names_in
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Constraint, Message
from counterturn.envs.core.window import Window
from counterturn.envs.toolkit.completions import whole_call

ROLE = "model"


class EvaluatedLLM(LLMServer):
    """Calls the model that is evaluated. A reply that is empty or cut is its own doing, and is scored.

    That does not hold where hidden reasoning used up the tokens, since the model then had no chance to act.
    """

    def _ran_out_reasoning(self, completion: Completion) -> bool:
        return completion.finish_reason == "length" and completion.reasoned

    def _usable(self, call: ChatRequest, completion: Completion) -> Completion:
        if completion.finish_reason == "content_filter":
            raise LLMError("the server ended the reply with content_filter.")
        message = completion.message
        empty = not (message["content"].strip() or message.get("tool_calls"))
        if empty and self._ran_out_reasoning(completion):
            remedy = "Raise eval.max_tokens, or lower the model's reasoning effort."
            raise LLMError(f"hidden reasoning used up the reply's tokens. {remedy}", final=True)
        self.work["cut"] += completion.finish_reason == "length"
        self.work["empty"] += empty
        self.work["unlimited"] = len(self._reasoners)
        return completion


@dataclass(frozen=True)
class EndpointAgent:
    """An `Agent` that gets each action from a chat completion. It fits the history by an estimate of its tokens."""

    served: EvaluatedLLM
    sampling: Body
    window: Window

    async def __call__(self, episode: Episode) -> Turn | Stop:
        def guessed_tokens(hidden: int) -> list[int]:
            characters = sum(len(message["content"]) for message in episode.shown(hidden=hidden).messages)
            return [0] * (characters // CHARACTERS_PER_TOKEN)

        hidden = self.window.fit(episode.turns, guessed_tokens)[1]
        shown = episode.shown(hidden=hidden)
        request = self.sampling | {"messages": for_server(shown.messages, episode.images)}
        if shown.tools:
            request["tools"] = [{"type": "function", "function": tool.get("function", tool)} for tool in shown.tools]
        if shown.constraint:
            request |= constraint_fields(shown.constraint, has_tools=bool(shown.tools))
        try:
            completion = await self.served.complete(ChatRequest(role=ROLE, request=request, episode="", seed=0))
        except ContextOverflow as error:
            return Stop(str(error))
        except HelperError as error:
            raise Failed(str(error)) from None
        return Turn(message=completion.message, hidden=hidden, cut=completion.finish_reason == "length")


def constraint_fields(constraint: Constraint, has_tools: bool) -> Body:
    """Returns the fields of a chat completion request that ask for a constraint. The server is to enforce them."""
    fields: Body = {}
    if constraint.schema is not None:
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": constraint.schema},
        }
    if constraint.tool:
        fields["tool_choice"] = {"type": "function", "function": {"name": constraint.tool}}
    elif constraint.must_call:
        fields["tool_choice"] = "required"
    if constraint.single_call and has_tools:
        fields["parallel_tool_calls"] = False
    return fields


def for_server(messages: list[Message], images: Images) -> list[Message]:
    """Returns the messages in a form that OpenAI's protocol accepts.

    It wants an answer to each tool call before anything else, and takes images from the user alone.
    """
    sent: list[Message] = []
    pending: list[str] = []
    shown: list[Body] = []

    def close_calls() -> None:
        sent.extend({"role": "tool", "tool_call_id": call_id, "content": ""} for call_id in pending)
        sent.extend([{"role": "user", "content": list(shown)}] * bool(shown))
        pending.clear()
        shown.clear()

    for message in messages:
        role, text = message["role"], message["content"]
        image_parts = [_image_part(name, images[name]) for name in names_in([message]) if name in images]
        if role == "tool" and pending:
            named = message.get("tool_call_id", "")
            pending.remove(call := named if named in pending else pending[0])
            sent.append({"role": "tool", "tool_call_id": call, "content": text})
            shown += image_parts
            continue
        close_calls()
        if image_parts and role in ("user", "tool"):
            sent.append({"role": "user", "content": [{"type": "text", "text": text}] * bool(text) + image_parts})
            continue
        sent.append({"role": "user" if role == "tool" else role, "content": text})
        shown += image_parts
        if calls := message.get("tool_calls"):
            sent[-1]["tool_calls"] = [
                whole_call(tool_call, f"call_{len(sent)}_{index}") for index, tool_call in enumerate(calls)
            ]
            if "reasoning_content" in message:
                sent[-1]["reasoning_content"] = message["reasoning_content"]
            pending += [tool_call["id"] for tool_call in sent[-1]["tool_calls"]]
    close_calls()
    return sent


def _image_part(name: str, image: bytes) -> Body:
    address = f"data:image/{name.rpartition('.')[2]};base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}
