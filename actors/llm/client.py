"""The typed client through which a sandbox calls helper LLMs."""

from dataclasses import dataclass

from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.protocol import ChatRequest, Completion
from counterturn.actors.rpc.registry import ActorRegistry


@dataclass(frozen=True)
class LLMClient:
    """Calls one pool of helper LLMs for one episode, which stays with one actor so that its prefix cache is hit."""

    registry: ActorRegistry
    pool: str
    episode: str

    async def complete(self, request: ChatRequest) -> Completion:
        """Returns a usable reply. It raises `UnusableReply` if the model gave none, or `HelperError` if it failed."""
        return await self.registry.call(self.pool, LLMServer, lambda llm: llm.complete(request), key=self.episode)

    async def rate_limited(self) -> bool:
        """Tells whether the episode's actor is waiting out its server's rate limit now."""
        return await self.registry.call(self.pool, LLMServer, lambda llm: llm.rate_limited(None), key=self.episode)
