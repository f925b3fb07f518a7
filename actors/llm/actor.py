"""The actor that plays helper LLMs' roles, with a model of its own or through a URL."""

import asyncio
import json
from contextlib import suppress
from typing import TYPE_CHECKING

from counterturn.actors.llm.protocol import (
    ChatRequest,
    Completion,
    ContextOverflow,
    LLMError,
    Misread,
    Model,
    Overflow,
    RateLimit,
    Unusable,
)
from counterturn.actors.llm.rate_limits import LONGEST_RETRY_AFTER, RateLimiter, backoff
from counterturn.actors.llm.roles import RoleGroup
from counterturn.actors.rpc.actor import ActorDied, PoolActor
from counterturn.envs.core.errors import HelperError, UnusableReply
from counterturn.envs.core.llm import Body, corrected
from counterturn.envs.core.replies import MOST_OBJECTS, without_reasoning
from counterturn.envs.core.seeds import derive_seed

if TYPE_CHECKING:
    from counterturn.actors.inference.engine import EngineOptions

BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
"""The reasons for a reply's end that are a fault of the server."""


class LLMServer(PoolActor):
    """Serves the roles that share one model. It owns their retries, deadlines and concurrency limits."""

    _model: Model

    async def start(self, group: RoleGroup, engine: "EngineOptions | None") -> None:
        """Loads a local model if `engine` is given, and otherwise opens a session to the roles' URL."""
        if self._work is not None:
            if not self._model.dead:  # It was only out of reach.
                return
            await self._model.close()
        if engine:
            from counterturn.actors.llm.local import LocalModel

            self._model = LocalModel(group, engine)
        else:
            from counterturn.actors.llm.openai import UrlModel

            self._model = UrlModel(group)
        self._roles = group.roles
        self._rate_limiter = RateLimiter()
        self._reasoners: set[str] = set()
        """The roles whose reasoning has used up a default token limit, and which are now asked without one."""
        self._slots = {name: asyncio.Semaphore(role.concurrency) for name, role in group.roles.items()}
        self.begin()

    def check(self) -> None:
        """Raises `ActorDied` unless the actor has been started and its engine is alive."""
        super().check()
        if self._model.dead:
            raise ActorDied("Its engine has died.")

    async def complete(self, call: ChatRequest) -> Completion:
        """Returns a usable reply. It raises `UnusableReply` if the model gave none, or `HelperError` if it failed."""
        role = self._roles[call.role]
        request = call.request
        async with self._slots[call.role]:
            for tries in range(1, role.retries + 2):
                try:
                    return await self._try(call, request, derive_seed(call.seed, tries))
                except LLMError as refusal:
                    last = refusal
                if last.final or last.after > LONGEST_RETRY_AFTER:
                    break
                self._rate_limiter.pause(last.after)
                if isinstance(last, Misread):
                    request = corrected(call.request, last.reply, last, cut=last.cut)
                elif role.url and not last.after and tries <= role.retries:
                    await asyncio.sleep(backoff(tries))
        cause = f"{call.role} gave no usable reply in {tries} {'tries' if tries > 1 else 'try'}: {last}"
        if isinstance(last, Misread) and last.cut:
            cause += f" It was cut short: raise {call.role}.max_tokens."
        if isinstance(last, Overflow):
            raise ContextOverflow(cause)
        raise (UnusableReply if isinstance(last, Unusable) else HelperError)(cause)

    async def rate_limited(self, _: None) -> bool:
        """Tells whether calls are waiting for the server's rate limit now."""
        return self._rate_limiter.waiting > 0

    async def close(self) -> None:
        """Shuts down the model's engine, or its HTTP session."""
        await self._model.close()

    async def _try(self, call: ChatRequest, request: Body, seed: int) -> Completion:
        """Makes one try. Where reasoning uses up a token limit that the user did not set, the limit is lifted."""
        role = self._roles[call.role]
        ours = {"temperature": role.temperature, "max_completion_tokens": role.max_tokens}
        request = request | {key: value for key, value in ours.items() if value is not None}
        unlimited = request | {"max_completion_tokens": None}
        lifted = call.role in self._reasoners
        completion = await self._send(call, unlimited if lifted else request, seed)
        if self._ran_out_reasoning(completion) and role.max_tokens is None and not lifted:
            self._reasoners.add(call.role)
            completion = await self._send(call, unlimited, seed)
        if completion.finish_reason in BROKEN_OFF:
            raise LLMError(f"the server ended the reply with {completion.finish_reason}.")
        return self._usable(call, completion)

    async def _send(self, call: ChatRequest, request: Body, seed: int) -> Completion:
        """Sends a request until the server's rate limit lets it through, and counts the reply's tokens."""
        role = self._roles[call.role]
        began = asyncio.get_running_loop().time()
        limited = 0
        while True:
            await self._rate_limiter.wait(backoff(limited) if limited else 0)
            try:
                async with asyncio.timeout(role.deadline):
                    completion = await self._model.complete(call, request, seed)
                break
            except RateLimit as limit:
                if limit.after > LONGEST_RETRY_AFTER or not self._rate_limiter.note_limit(began):
                    raise LLMError(f"its rate limit lasts too long to wait for. {limit}", final=True) from None
                self._rate_limiter.pause(limit.after)
                limited += 1
            except TimeoutError:
                raise LLMError(f"it took more than {call.role}.deadline={role.deadline:g} s.") from None
            finally:
                self.check()
        self._rate_limiter.note_success()
        tokens = completion.prompt_tokens + completion.completion_tokens
        self.work.update({"turns": 1, "tokens": tokens, call.role: tokens})
        return completion

    def _ran_out_reasoning(self, completion: Completion) -> bool:
        """Tells whether a reply was cut at its token limit after reasoning had taken some of those tokens."""
        text = completion.message["content"]
        return completion.finish_reason == "length" and (completion.reasoned or without_reasoning(text) != text.strip())

    def _usable(self, call: ChatRequest, completion: Completion) -> Completion:
        """Returns the reply without its reasoning, which would give away what the policy is to find out."""
        if completion.finish_reason == "content_filter":
            raise Unusable("the server ended the reply with content_filter.", final=True)
        message = completion.message
        cut = completion.finish_reason == "length"
        message.pop("reasoning_content", None)
        text = message["content"] = without_reasoning(message["content"])
        if not (text or message.get("tool_calls")):
            raise Misread("the reply was empty, apart from any reasoning.", text, cut=cut)
        if call.wants_json and not _holds_json(text):
            raise Misread("the reply held no JSON object.", text, cut=cut)
        return completion


def _holds_json(text: str) -> bool:
    """Tells whether a text holds an object in strict JSON, as the package that is to parse it needs."""
    for start in [index for index, character in enumerate(text) if character == "{"][:MOST_OBJECTS]:
        with suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(text, start)
            return True
    return False
