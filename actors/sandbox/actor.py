"""The actor that hosts environments."""

import asyncio
import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

import psutil

from counterturn.actors.llm.client import LLMClient
from counterturn.actors.llm.protocol import ChatRequest, Completion
from counterturn.actors.llm.rate_limits import with_deadline_extended
from counterturn.actors.rpc.actor import ActorDied, PoolActor
from counterturn.actors.rpc.registry import ActorRegistry, Endpoints
from counterturn.actors.sandbox.env_instance import OPENING, EnvCall, EnvInstance, EnvResult, EpisodeContext
from counterturn.actors.sandbox.env_threads import EnvThreads
from counterturn.actors.sandbox.llm_gateway import Gateway
from counterturn.actors.sandbox.overdue import Overdue, within
from counterturn.actors.sandbox.threads import DaemonThread, LoopThread
from counterturn.envs.core.faults import EnvironmentKilled, is_infrastructure
from counterturn.envs.hosting.build import class_of, with_local_data
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import cause_of
from counterturn.envs.hosting.writes import report_writes

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 5


@dataclass(frozen=True)
class SandboxOptions:
    """The environments that a sandbox hosts, and the limits on their calls."""

    environments: Mapping[str, Plugin]
    """Each is under the name of its part of a mixture. A lone environment has the empty name."""
    deadline: float | None = None
    """The seconds that one call may take. Without a deadline, as under a debugger, the calls run one at a time."""
    pools: Mapping[str, str] = field(default_factory=dict)
    """The pool that serves each helper LLM's role."""
    owns_process: bool = False
    """Whether the sandbox has its process to itself, and so kills that process's children when it closes."""
    write_log: Path | None = None
    """The folder in which it reports writes to the files that the run is tied to."""


class Sandbox(PoolActor):
    """Hosts environment instances, one for each episode under way, and reuses those whose episodes end cleanly."""

    async def start(self, options: SandboxOptions) -> None:
        """Prepares to host the environments, and opens the gateway to the helper LLMs if there are any."""
        if self._work is not None:  # It was out of reach, and not dead.
            return
        report_writes(options.write_log)
        # A data set is downloaded now, and not within an episode's deadline.
        local = {part: await asyncio.to_thread(with_local_data, own) for part, own in options.environments.items()}
        self._options = options = replace(options, environments=local)
        self._registry = ActorRegistry()
        self._classes = {part: class_of(plugin) for part, plugin in options.environments.items()}
        self._threads = EnvThreads(has_deadline=options.deadline is not None, has_llms=bool(options.pools))
        self._idle: dict[str, list[EnvInstance]] = {part: [] for part in options.environments}
        self._playing: dict[str, tuple[EpisodeContext, EnvInstance]] = {}
        self._deadlines: WeakValueDictionary[str, asyncio.Timeout] = WeakValueDictionary()
        self._closing: set[asyncio.Task[None]] = set()
        self._gateway = Gateway(list(options.pools), self._ask) if options.pools else None
        if self._gateway:
            await self._gateway.open()
        self.begin()

    async def use(self, endpoints: Endpoints) -> None:
        """Takes the driver's latest list of the helper LLMs that serve."""
        self.check()
        self._registry.update(endpoints)

    async def run(self, calls: Sequence[EnvCall]) -> list[EnvResult | ActorDied]:
        """Runs the calls concurrently, and returns each one's result, or `ActorDied` if its episode is unknown here."""
        self.check()
        return [await self._guarded(calls[0])] if len(calls) == 1 else await asyncio.gather(*map(self._guarded, calls))

    async def abandon(self, attempt: str) -> None:
        """Ends the episodes whose names end in `attempt`, which nobody will finish."""
        self.check()
        for episode in [name for name in self._playing if name.endswith(attempt)]:
            self._discard(episode)

    async def close(self) -> None:
        """Closes every instance and the gateway, and kills the processes that the environments left behind."""
        processes = psutil.Process().children(recursive=True) if self._options.owns_process else []
        for idle in self._idle.values():
            for instance in idle:
                self._close(instance)
        await self.abandon("")
        if self._closing:
            await asyncio.wait(self._closing)
        self._threads.shutdown()
        if self._gateway:
            await self._gateway.close()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()

    async def _ask(self, request: ChatRequest) -> Completion:
        """Calls a helper LLM. Time that it spends waiting out a rate limit does not count against the deadline."""
        llm = LLMClient(self._registry, self._options.pools[request.role], request.episode)
        return await with_deadline_extended(
            self._deadlines.get(request.episode), llm.complete(request), llm.rate_limited
        )

    def _discard(self, episode: str) -> None:
        """Closes an episode's instance. One that was cut off may be in any state, so it is not used again."""
        if episode in self._playing:
            self._close(self._playing.pop(episode)[1])

    def _close(self, instance: EnvInstance) -> None:
        async def close() -> None:
            with suppress(Exception):  # A user's `close` may raise, or wait behind a call that never ends.
                await asyncio.wait_for(instance.close(), CLOSING_SECONDS)
            instance.kill()

        self._closing.add(closing := asyncio.create_task(close()))
        closing.add_done_callback(self._closing.discard)

    async def _guarded(self, call: EnvCall) -> EnvResult | ActorDied:
        """Runs one call under the deadline, and turns an error into a failure that says whether it is a forfeit."""
        if call.method in OPENING:
            context = call.context or EpisodeContext()
            self._playing[call.episode] = context, self._instance(context)
        if call.episode not in self._playing:
            return ActorDied()
        context, instance = self._playing[call.episode]
        try:
            async with within(self._options.deadline, instance, call) as deadline:
                self._deadlines[call.episode] = deadline
                answer = EnvResult() if call.method == "leave" else await instance.answer(call)
        except Exception as error:
            replies = instance.take_replies()
            # An isolated group has killed its sandbox before, so a kill is no accident, as when memory runs out.
            forfeits = not is_infrastructure(error) or (context.isolated and isinstance(error, EnvironmentKilled))
            if isinstance(error, Overdue):
                forfeits = error.forfeits
                # A thread cannot be killed, nor its processes told from others'. The pool ends the sandbox.
                self.work["hung"] += error.hung and not instance.kill()
            self._discard(call.episode)
            if isinstance(error, Overdue) and error.held_up and self._options.owns_process:
                if not self.work["held_up"]:
                    logger.warning(str(error))
                self.work["held_up"] += 1
                return ActorDied()  # As after a death, the episode is played again if that is safe.
            return EnvResult(failure=cause_of(error), forfeits=forfeits, replies=replies)
        stepped = call.method == "step"
        over = call.method in ("leave", "cut_short", "rank") or (stepped and answer.result.done)
        if over and self._playing.pop(call.episode, None):
            instance.close_channel()
            if context.isolated:
                self._close(instance)
            else:
                self._idle[context.part].append(instance)
            self.work["episodes"] += call.method != "rank"
        self.work["turns"] += stepped
        return answer

    def _instance(self, context: EpisodeContext) -> EnvInstance:
        plugin, idle = self._options.environments[context.part], self._idle[context.part]
        if context.isolated:
            return EnvInstance(replace(plugin, python=plugin.python or sys.executable), DaemonThread(), self._gateway)
        while idle:
            if not (isinstance(thread := idle[-1].thread, LoopThread) and thread.blocked):
                return idle.pop()
            self._close(idle.pop())
        return EnvInstance(plugin, self._threads.thread_for(self._classes[context.part]), self._gateway)
