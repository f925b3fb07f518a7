"""A model behind an OpenAI-compatible URL as the player. It leaves no token ids, so it can only be evaluated."""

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
from counterturn.envs.core.protocol import Message
from counterturn.envs.core.window import Window
from counterturn.envs.toolkit.completions import whole_call

ROLE = "model"


class Served(LLMServer):
    """Calls the model that is evaluated. A reply that is empty or cut is its own doing, and is scored.

    That does not hold where hidden reasoning used up the tokens, since the model then had no chance to act.
    """

    def _ran_out_reasoning(self, completion: Completion) -> bool:
        return completion.finish_reason == "length" and completion.reasoned

    def _usable(self, question: ChatRequest, completion: Completion) -> Completion:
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
    served: Served
    sampling: Body
    window: Window

    async def __call__(self, episode: Episode) -> Turn | Stop:
        def guessed_tokens(hidden: int) -> list[int]:
            characters = sum(len(own["content"]) for own in episode.shown(hidden=hidden).messages)
            return [0] * (characters // CHARACTERS_PER_TOKEN)

        hidden = self.window.fit(episode.turns, guessed_tokens)[1]
        shown = episode.shown(hidden=hidden)
        request = self.sampling | {"messages": for_server(shown.messages, episode.images)}
        if shown.tools:
            request["tools"] = [{"type": "function", "function": own.get("function", own)} for own in shown.tools]
        try:
            completion = await self.served.complete(ChatRequest(role=ROLE, request=request, episode="", seed=0))
        except ContextOverflow as error:
            return Stop(str(error))
        except HelperError as error:
            raise Failed(str(error)) from None
        return Turn(message=completion.message, hidden=hidden, cut=completion.finish_reason == "length")


def for_server(messages: list[Message], images: Images) -> list[Message]:
    """The protocol wants an answer to each call before anything else, and takes images from the user alone."""
    sent: list[Message] = []
    pending: list[str] = []
    shown: list[Body] = []

    def close_calls() -> None:
        sent.extend({"role": "tool", "tool_call_id": own, "content": ""} for own in pending)
        sent.extend([{"role": "user", "content": list(shown)}] * bool(shown))
        pending.clear()
        shown.clear()

    for message in messages:
        role, text = message["role"], message["content"]
        pictures = [_picture(name, images[name]) for name in names_in([message]) if name in images]
        if role == "tool" and pending:
            pending.remove(call := own if (own := message.get("tool_call_id", "")) in pending else pending[0])
            sent.append({"role": "tool", "tool_call_id": call, "content": text})
            shown += pictures
            continue
        close_calls()
        if pictures and role in ("user", "tool"):
            sent.append({"role": "user", "content": [{"type": "text", "text": text}] * bool(text) + pictures})
            continue
        sent.append({"role": "user" if role == "tool" else role, "content": text})
        shown += pictures
        if calls := message.get("tool_calls"):
            sent[-1]["tool_calls"] = [whole_call(own, f"call_{len(sent)}_{index}") for index, own in enumerate(calls)]
            if "reasoning_content" in message:
                sent[-1]["reasoning_content"] = message["reasoning_content"]
            pending += [own["id"] for own in sent[-1]["tool_calls"]]
    close_calls()
    return sent


def _picture(name: str, image: bytes) -> Body:
    address = f"data:image/{name.rpartition('.')[2]};base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}
