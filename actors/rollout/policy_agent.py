"""The policy as the agent of one episode, which turns messages into tokens and sampled tokens into actions."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rollout.episode import Forfeited, Stop
from counterturn.credit.core.records import Guidance
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.images import Images
from counterturn.envs.core.protocol import Constraint, Message, Start
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.window import WHOLE, Window
from counterturn.learner.chat.renderer import Chat, TooLong, kept_length, set_context
from counterturn.learner.chat.tool_calls import Tools
from counterturn.learner.training.routes import first_recorded, pack_routes
from counterturn.learner.vision.image_tokens import images_in

SHORT = 2000
"""A turn is rendered on the event loop if its tokens so far and its observation's characters add up to less.

An action is read there if it has fewer tokens.
"""


@dataclass(frozen=True, kw_only=True)
class RolloutParams:
    """The policy's sampling settings, and the limits on an episode."""

    max_tokens: int
    max_turns: int
    max_context: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    evaluating: bool = False
    window: Window = WHOLE
    guidance: Guidance | None = None
    gold_answer: bool = False
    branch_tokens: int = 0
    """How many tokens a group's branches may sample. With 0 it has no branches."""
    ranked: frozenset[str] = frozenset()
    """The parts of a mixture, or the empty name of a lone environment, whose groups are ranked."""
    ranked_with_ids: frozenset[str] = frozenset()
    """Those of `ranked` whose `rank` also gets each episode's sampled ids, and the run's progress."""
    steps: int = 0
    """The number of steps that the run's schedules span."""
    top_logprobs: int = 0
    """How many of the sampler's likeliest tokens each action token records."""
    routes: bool = False
    """Whether turns record the experts of their tokens, for the learner to replay. Only trained branches do."""


@dataclass(kw_only=True)
class PolicyAgent:
    """An `Agent` that samples from the policy. It owns the episode's tokens so far, which each turn extends."""

    chat: Chat
    params: RolloutParams
    rerender: bool
    name: str
    seed: int
    generate: Callable[[GenerationRequest], Awaitable[GenerationOutput]]
    run_in_thread: Callable[..., Awaitable[Any]]
    """Runs a function off the event loop, unless it is `short`."""
    seconds: list[float]
    """Each turn appends the seconds that it spent outside the replica."""
    parent: str = ""
    """The name of the episode that a branch forks from."""
    replaced: tuple[Turn, Message] | None = None
    """A branch's first turn as it was, and the action to play in its place."""
    trained: bool = False
    """Whether it plays a branch that is trained on."""

    def __post_init__(self) -> None:
        self._tokens: list[int] = []
        """The last turn's context, and all that followed it."""
        self._images: Images = {}
        """The images in the context of the turn under way."""
        self._routes: list[NDArray[Any]] = []
        """The experts that the engine has reported for the turn under way."""
        self._routes_from: int | None = None
        """The first position whose experts are still to be recorded, or None if none are."""
        self._waited = 0.0
        self.turns = 0
        self.sampled = 0
        """How many tokens it has sampled."""

    async def __call__(self, episode: Episode) -> Turn | Stop:
        began = time.perf_counter()
        self._waited = 0.0
        params = self.params
        episode.rerendered = self.rerender or params.window != WHOLE or not self.chat.appends(episode.tools)
        shown = episode.shown()
        self.chat.require_calls(shown.tools)
        episode.cue = params.guidance.cue if params.guidance else ""
        if episode.turns and not self._tokens:
            self._tokens = (
                deque(self.chat.with_image_ids(episode).contexts(), maxlen=1)[0] + episode.turns[-1].written()
            )
        last = episode.turns[-1] if episode.turns else None
        observation = (last.history or []) + last.observation if last else episode.prompt
        short = len(self._tokens) + sum(len(message["content"]) for message in observation) < SHORT
        render = partial(self.chat.next_context, episode, self._tokens, limit=params.max_context)
        try:
            context, hidden = await self.run_in_thread(params.window.fit, episode.turns, render, short=short)
        except TooLong as error:
            return Stop(f"{error} It fills rollout.max_context={params.max_context}.")
        self._images = images_in(context, episode.images)
        turn = self._replace(episode, *self.replaced) if self.replaced else await self._sample(episode, shown, context)
        if isinstance(turn, Turn):
            turn.hidden = hidden
            await self.run_in_thread(set_context, turn, context, self._tokens, short=short or not episode.rerendered)
            self.chat.restore_placeholders(episode, turn)
            self._tokens = context + turn.written()
            self.replaced = None
            self.turns += 1
            self.seconds.append(time.perf_counter() - began - self._waited)
        return turn

    async def _sample(self, episode: Episode, shown: Start, context: list[int]) -> Turn | Stop:
        """Samples the turn's guidance, if a method asks for one, and then its action."""
        turn = Turn(message={})
        guidance = self.params.guidance
        if shown.constraint:
            after_tool = shown.messages[-1]["role"] == "tool" and not guidance
            turn.grammar = await self._grammar(shown.constraint, shown.tools, after_tool)
        number = len(episode.turns)
        self._routes = []
        self._routes_from = None
        if self.params.routes and (self.trained or not self.parent):
            self._routes_from = first_recorded(kept_length(context, self._tokens))
        if guidance:
            seed = derive_seed(self.seed, number, "guidance")
            then = [{"role": "user", "content": guidance.then}]
            prompt = episode.shown(hidden=number)
            spare = len(self.chat.following(prompt, [-1], then)) + 1  # Or endless guidance would escape the action.
            if isinstance(said := await self._reply(turn, context, seed, guidance.max_tokens, spare), Stop):
                return said
            turn.guidance, turn.guidance_tokens = self.chat.message(said)["content"], len(said)
            turn.bridge = self.chat.following(prompt, said, then)
        if isinstance(
            action := await self._reply(turn, context, derive_seed(self.seed, number), grammar=turn.grammar), Stop
        ):
            return action
        read = partial(self.chat.message, action, shown.tools, number, context + turn.bridge)
        turn.message = await self.run_in_thread(read, short=len(action) < SHORT)
        turn.cut = action[-1] not in self.chat.stops
        turn.routes = pack_routes(self._routes) if self._routes else b""
        return turn

    async def _grammar(self, constraint: Constraint, tools: Tools, after_tool: bool) -> str:
        """Returns the grammar of the next action. A refusal forfeits, since a constraint may come from a reply."""

        def build() -> str | Forfeited:  # `run_in_thread` would blame an error that it meets on a message.
            try:
                return self.chat.grammars.of(constraint, tools, after_tool)
            except InputError as error:
                return Forfeited(str(error))

        grammar: str | Forfeited = await self.run_in_thread(build, short=False)
        if isinstance(grammar, Forfeited):
            raise grammar
        return grammar

    async def _reply(
        self, turn: Turn, context: list[int], seed: int, most: int | None = None, spare: int = 0, grammar: str = ""
    ) -> list[int] | Stop:
        """Samples a continuation of the turn, appends it and returns its ids. `spare` tokens of context stay free."""
        params = self.params
        prompt = context + turn.written()
        asked = time.perf_counter()
        if (room := params.max_context - len(prompt) - spare) <= 0:
            return Stop(f"The context of {len(prompt)} tokens fills rollout.max_context={params.max_context}.")
        reply = await self.generate(
            GenerationRequest(
                episode=self.name,
                parent=self.parent,
                prompt=prompt,
                images=self._images,
                max_tokens=min(most or params.max_tokens, room),
                stops=self.chat.stops,
                seed=seed,
                temperature=params.temperature,
                top_k=params.top_k,
                top_p=params.top_p,
                top_logprobs=params.top_logprobs,
                routes_from=self._routes_from,
                grammar=grammar,
            )
        )
        self._record_routes(reply.routed_experts, end=len(prompt) + len(reply.ids) - 1)
        self._waited += time.perf_counter() - asked
        self.sampled += len(reply.ids)
        turn.first_version = turn.first_version if turn.action else reply.first_version
        turn.action, turn.logprobs = turn.action + reply.ids, turn.logprobs + reply.logprobs
        turn.top_ids, turn.top_logprobs = turn.top_ids + reply.top_ids, turn.top_logprobs + reply.top_logprobs
        turn.last_version = reply.last_version
        return reply.ids

    def _record_routes(self, routes: NDArray[Any] | None, end: int) -> None:
        """Adds a reply's experts, which are those of the tokens before `end`. A reply without any ends the record."""
        if routes is None or self._routes_from is None:
            self._routes_from = None
            return
        if len(routes) != end - self._routes_from:
            raise RunError(
                f"The engine reported the experts of {len(routes)} tokens, and not of {end - self._routes_from}. "
                "Set learner.replay_routing=false."
            )
        self._routes.append(routes)
        self._routes_from = end

    def _replace(self, episode: Episode, turn: Turn, message: Message) -> Turn:
        """Returns a copy of the turn with `message` as its action. Any guidance stays as it was."""
        action = turn.action[: turn.guidance_tokens] + self.chat.action(message, episode)
        return replace(
            turn, message=message, action=action, logprobs=[], replies=[], scores={}, cut=False, routes=b"", grammar=""
        )
