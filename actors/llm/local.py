"""A helper LLM that runs on an inference engine in this actor."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from counterturn.actors.inference.actor import new_engine
from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.llm.protocol import ChatRequest, Completion, LLMError, Overflow
from counterturn.actors.llm.roles import RoleGroup
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message
from counterturn.learner.chat.renderer import Chat, TooLong
from counterturn.learner.options.model import ModelOptions

MAX_TOKENS = 1024
"""The limit on a reply's tokens where neither the role nor the caller sets one."""


class LocalModel:
    """A `Model` that renders chat requests with each role's template, and generates on an engine that it owns."""

    def __init__(self, group: RoleGroup, options: EngineOptions) -> None:
        self._chats = {
            name: Chat.load(ModelOptions(path=role.model, template=role.template)) for name, role in group.roles.items()
        }
        self._engine = new_engine(group.common.engine, options)
        self._max_context = options.max_context
        self._thread = ThreadPoolExecutor(1)

    @property
    def dead(self) -> bool:
        return self._engine.dead

    async def complete(self, call: ChatRequest, request: Body, seed: int) -> Completion:
        chat = self._chats[call.role]
        tools = request.get("tools") or []
        episode = Episode(prompt=list(map(_as_text, request["messages"])), tools=tools)
        limit = f"{call.role}.max_context={self._max_context}"
        try:
            render = partial(chat.next_context, episode, [], limit=self._max_context)
            prompt = await asyncio.get_running_loop().run_in_executor(self._thread, render)
        except TooLong:
            raise Overflow(f"its prompt is far beyond {limit}.", final=True) from None
        except InputError as error:
            raise LLMError(str(error), final=True) from None
        if (room := self._max_context - len(prompt)) <= 0:
            raise Overflow(f"its prompt of {len(prompt)} tokens fills {limit}.", final=True)
        generation = GenerationRequest(
            episode=f"{call.role}/{call.episode}",
            prompt=prompt,
            max_tokens=min(room, request.get("max_completion_tokens", MAX_TOKENS) or room),
            stops=chat.stops,
            seed=seed,
            temperature=request.get("temperature", 1.0),
            top_p=request.get("top_p", 1.0),
            mergeable=True,
        )
        (reply,) = await self._engine.generate([generation])
        message = chat.message(reply.ids, tools, len(episode.prompt), prompt)
        stops = request.get("stop", [])
        said = message["content"]
        for stop in filter(None, [stops] if isinstance(stops, str) else stops):
            message["content"] = message["content"].partition(stop)[0]
        whole = reply.ids[-1] in chat.stops or message["content"] != said
        ended = "tool_calls" if "tool_calls" in message else "stop" if whole else "length"
        return Completion(message, ended, len(prompt), len(reply.ids))

    async def close(self) -> None:
        await self._engine.close()


def _as_text(message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        if not all("text" in part for part in content):
            raise LLMError("it was sent an image, which only a model behind a URL can see.", final=True)
        content = "".join(part["text"] for part in content)
    return {key: value for key, value in message.items() if value is not None} | {"content": content}
