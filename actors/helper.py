"""The actor that plays helper LLMs' roles, with a model of its own or through a URL."""

import asyncio
import json
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from counterturn.actors.member import Lost, Member
from counterturn.actors.roles import Cast
from counterturn.envs.errors import HelperError
from counterturn.envs.llm import Body
from counterturn.envs.protocol import Message
from counterturn.envs.seeds import derive_seed
from counterturn.envs.speech import spoken

if TYPE_CHECKING:
    from counterturn.actors.engine import EngineOptions

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30
LONGEST_RETRY_AFTER = 600
MOST_BRACES = 50
"""Places at which a reply's JSON object is looked for."""


@dataclass(frozen=True, kw_only=True)
class Question:
    role: str
    request: Body
    episode: str
    seed: int
    wants_json: bool = False


@dataclass(frozen=True)
class Completion:
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class Refusal(Exception):
    """Of one try. `after` is the pause that the server asks for."""

    def __init__(self, cause: str, *, final: bool = False, after: float = 0) -> None:
        super().__init__(cause)
        self.final, self.after = final, after


class Model(Protocol):
    @property
    def dead(self) -> bool: ...

    async def complete(self, question: Question, request: Body, seed: int) -> Completion: ...

    async def close(self) -> None: ...


class Helper(Member):
    _model: Model

    async def start(self, cast: Cast, engine: "EngineOptions | None") -> None:
        if self._work is not None:
            if not self._model.dead:  # It was only out of reach.
                return
            await self._model.close()
        if engine:
            from counterturn.actors.local_model import LocalModel

            self._model = LocalModel(cast, engine)
        else:
            from counterturn.actors.url_model import UrlModel

            self._model = UrlModel(cast)
        self._roles, self._paused_until = cast.roles, 0.0
        self._slots = {name: asyncio.Semaphore(role.concurrency) for name, role in cast.roles.items()}
        self.begin()

    def check(self) -> None:
        super().check()
        if self._model.dead:
            raise Lost("Its engine has died.")

    async def complete(self, question: Question) -> Completion:
        role, loop = self._roles[question.role], asyncio.get_running_loop()
        async with self._slots[question.role]:
            for tries in range(1, role.retries + 2):
                while (pause := self._paused_until - loop.time()) > 0:
                    await asyncio.sleep(pause)
                try:
                    return await self._try(question, derive_seed(question.seed, tries))
                except Refusal as refusal:
                    cause = str(refusal)
                    if refusal.final or refusal.after > LONGEST_RETRY_AFTER:
                        break
                    # A server's limit is for all that this actor sends, so every call waits.
                    self._paused_until = max(self._paused_until, loop.time() + refusal.after)
                    if role.url and not refusal.after and tries <= role.retries:
                        await asyncio.sleep(min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(tries, 9)) * random.random())
        raise HelperError(f"{question.role} gave no usable reply in {tries} {'tries' if tries > 1 else 'try'}: {cause}")

    async def close(self) -> None:
        await self._model.close()

    async def _try(self, question: Question, seed: int) -> Completion:
        role = self._roles[question.role]
        ours = {"temperature": role.temperature, "max_completion_tokens": role.max_tokens}
        request = question.request | {key: value for key, value in ours.items() if value is not None}
        try:
            async with asyncio.timeout(role.deadline):
                completion = await self._model.complete(question, request, seed)
        except TimeoutError:
            raise Refusal(f"it took more than {question.role}.deadline={role.deadline:g} s.") from None
        finally:
            self.check()
        tokens = completion.prompt_tokens + completion.completion_tokens
        self.work.update({"turns": 1, "tokens": tokens, question.role: tokens})
        return self._usable(question, completion)

    def _usable(self, question: Question, completion: Completion) -> Completion:
        # A simulator's reasoning would give away what the policy is to find out.
        message = completion.message
        text = message["content"] = spoken(message["content"]).strip()
        if not (text or message.get("tool_calls")):
            cut = f" It was cut short: raise {question.role}.max_tokens." * (completion.finish_reason == "length")
            raise Refusal(f"the reply was empty.{cut}")
        if question.wants_json and not _holds_json(text):
            raise Refusal("the reply held no JSON object.")
        return completion


def _holds_json(text: str) -> bool:
    for start in [index for index, character in enumerate(text) if character == "{"][:MOST_BRACES]:
        with suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(text, start)
            return True
    return False
