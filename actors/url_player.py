"""A model behind an OpenAI-compatible URL as the player. It leaves no token ids, so it can only be evaluated."""

import base64
import re
from dataclasses import dataclass
from typing import Any

from counterturn.actors.helper import Completion, Helper, Question, Refusal
from counterturn.actors.rollout import Failed, Stop
from counterturn.actors.url_model import CHARACTERS_PER_TOKEN
from counterturn.envs.completions import whole_call
from counterturn.envs.episode import Episode, Turn
from counterturn.envs.errors import HelperError
from counterturn.envs.images import Images, names_in
from counterturn.envs.llm import Body
from counterturn.envs.protocol import Message
from counterturn.envs.window import Window

ROLE = "model"
WITHHELD = ("abort", "error", "content_filter")
"""The reasons for a reply's end that are the server's doing."""
OVERFLOW = re.compile(r"HTTP 400: .*context[ _](length|window|size)", re.IGNORECASE)
"""The protocol has no status for it. These are the words of OpenAI, vLLM and llama.cpp."""


class Served(Helper):
    """Tries as for a helper LLM. But a reply that is empty or cut is the player's own doing, and is scored."""

    def _usable(self, question: Question, completion: Completion) -> Completion:
        if completion.finish_reason in WITHHELD:
            raise Refusal(f"the server ended the reply with {completion.finish_reason}.")
        calls = completion.message.get("tool_calls", [])
        if not (isinstance(calls, list) and all(map(_is_call, calls))):
            raise Refusal("the reply's tool_calls were not in OpenAI's form.")
        self.work["cut"] += completion.finish_reason == "length"
        return completion


@dataclass(frozen=True)
class UrlPlayer:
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
            completion = await self.served.complete(Question(role=ROLE, request=request, episode="", seed=0))
        except HelperError as error:
            if OVERFLOW.search(str(error)):
                return Stop(str(error))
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
            pending += [own["id"] for own in sent[-1]["tool_calls"]]
    close_calls()
    return sent


def _picture(name: str, image: bytes) -> Body:
    address = f"data:image/{name.rpartition('.')[2]};base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}


def _is_call(call: Any) -> bool:
    match call:
        case {"id": str(), "function": {"name": str(), "arguments": str()}}:
            return True
    return False
