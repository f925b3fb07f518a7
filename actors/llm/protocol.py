"""The requests, replies and errors of a helper LLM, whether its model is local or behind a URL."""

from dataclasses import dataclass
from typing import Protocol

from counterturn.envs.core.errors import UnusableReply
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """One call of an episode to a helper LLM."""

    role: str
    """The role's section of the recipe, such as `llm.user`."""
    request: Body
    """The body of an OpenAI chat completion request."""
    episode: str
    seed: int
    wants_json: bool = False
    """Whether a reply that holds no JSON object is unusable."""


@dataclass(frozen=True)
class Completion:
    """A helper LLM's reply, with its token usage."""

    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    reasoned: bool = False
    """Whether some of its tokens went to reasoning that the message's content does not show."""


class LLMError(Exception):
    """One try has failed. If it is `final` no other will succeed, and `after` is the pause that the server asks for."""

    def __init__(self, cause: str, *, final: bool = False, after: float = 0) -> None:
        super().__init__(cause)
        self.final, self.after = final, after


class RateLimit(LLMError):
    """The server is up but asks for fewer calls. It is waited out, and does not count as a try."""


class Unusable(LLMError):
    """The model works, but gave no usable reply to this conversation. The policy's text may be the cause."""


class Overflow(Unusable):
    """The conversation does not fit the model's context."""


class Misread(Unusable):
    """The reply's text cannot be used, and the model can be told why."""

    def __init__(self, cause: str, reply: str, *, cut: bool) -> None:
        super().__init__(cause)
        self.reply, self.cut = reply, cut


class ContextOverflow(UnusableReply):
    """A call has failed because its conversation does not fit the model's context."""


class Model(Protocol):
    """The back end of an `LLMServer`, which is a local engine or a URL."""

    @property
    def dead(self) -> bool:
        """Tells whether the model's engine has died."""

    async def complete(self, call: ChatRequest, request: Body, seed: int) -> Completion:
        """Makes one try with the body `request`, and returns the reply or raises an `LLMError`."""

    async def close(self) -> None:
        """Frees the model's engine or connections."""
