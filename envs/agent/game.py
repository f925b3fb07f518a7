"""Runs a user's agent, whose calls of the policy become observations and whose result is the reward."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from counterturn.envs.agent.apis.request import tell_once
from counterturn.envs.agent.endpoint import Call, Endpoint
from counterturn.envs.agent.joining import next_step
from counterturn.envs.agent.process.episode import Job
from counterturn.envs.agent.process.launcher import AgentProcess, ForkServer, Source
from counterturn.envs.agent.results import Reply, gold_answer_of, read_result, require_answers
from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.envs.core.protocol import Message, Rewriting, Split, Start, Step
from counterturn.envs.core.reads import RECORDING
from counterturn.envs.data.task_file import read_tasks
from counterturn.envs.hosting.out_of_process import OutOfProcess
from counterturn.envs.hosting.remote import raise_reported
from counterturn.envs.toolkit.command_line import command_words


@dataclass(kw_only=True)
class Agent(OutOfProcess):
    """Runs the user's function or command once for each episode, in a process whose LLM clients reach the policy."""

    function: Path | None = None
    """Names your function as `FILE.py:name`. It is plain or async, takes the task, and returns the reward."""
    command: str | list[str] | None = None
    """In place of a function, this command reads the task as JSON on standard input, and prints the reward."""
    folder: str | None = None
    """The command runs in this folder. By default that is the folder of the recipe that sets the command."""
    data: Path
    """The tasks are read from this file. The agent gets one record."""
    holdout: float = 0.1
    """This share of the tasks is held out, by a hash of their content."""
    forfeit: float = 0.0
    """An agent gets this lowest reward if it fails after a reply, or reaches a limit and gives no reward."""
    answer_column: str | None = None
    """This column of the tasks holds the gold answer, which `belief` needs. By default it is `gold_answer`."""
    python: str | None = None
    """The function runs under this interpreter, which needs only the agent's own packages."""
    reimport: bool | None = None
    """Whether each episode imports the function's file anew. By default it does if that leaves a thread or socket."""

    def __post_init__(self) -> None:
        require((self.function is None) != (self.command is None), "Set one of env.function and env.command.")
        require(self.folder is None or self.command is not None, "env.folder is for env.command, and not a function.")
        require(0 <= self.holdout < 1, "env.holdout must be at least 0 and below 1.")
        self._words = [] if self.command is None else command_words(self.command, "env.command")
        self._name = self.function.name if self.function else f"`{shlex.join(self._words)}`"
        file, function = _split(self.function) if self.function else ("", "")
        self._source = Source(self.python or "", file, function, self.reimport)
        self._tasks = read_tasks(self.data)
        require_answers(self._tasks, self.answer_column)
        self._server: ForkServer | None = None
        self._process: AgentProcess | None = None
        self._replies: list[Reply] = []
        self._episode = AsyncExitStack()
        self._lock = asyncio.Lock()
        self._closed = False

    def task_count(self) -> int:
        return len(self._tasks)

    def tasks(self, split: Split) -> Sequence[int]:
        return self._tasks.split(split, self.holdout)

    def begin_trial(self) -> None:
        """Withholds other providers' keys, so that an agent which was written for one fails before it costs anything.

        It must precede `load`. An agent that reaches the policy without them may still need them, as for a judge.
        """
        self._source = replace(self._source, trial=True)

    async def load(self) -> ForkServer:
        """Returns the fork server, once that has imported the agent's file."""
        async with self._starting():
            if (server := self._server) is None or not server.alive:
                dead, server = server, ForkServer.acquire(self._source)
                self._server = server
                if dead:
                    await dead.release()
        if left := await server.loaded():
            tell_once(
                f"Importing {self._source.file} leaves {left}, so each episode imports it anew. "
                "If the episodes do not use that, env.reimport=false saves the time."
            )
        return server

    async def reset(self, task: int, seed: int) -> Start:
        await self._episode.aclose()
        self._task = self._tasks[task]
        self._replies = []
        await self._launch(await self.load())
        if not (call := await self._endpoint.next_call(self._ended)):
            await self._result()
            raise InputError(
                f"{self._name} returned without calling the policy. "
                "Its client must take its address from OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and have no base_url."
                + self._ended.result().get("note", "")
            )
        self._call: Call = call
        return Start(call.request.messages, call.request.tools, call.request.constraint, next_trained=call.trained)

    async def step(self, action: Message) -> Step:
        self._replies.append(Reply(None, trained=False))
        if received := await self._endpoint.answer(last := self._call, action):
            self._replies[-1] = Reply(received.request.reply_id, received.trained)
        if not (call := await self._endpoint.next_call(self._ended)):
            return await self._outcome()
        if received and call.repeats(received):  # The client gave up just as the reply was being written.
            self._replies[-1] = Reply(None, trained=False)
        self._call = call
        unseen = call.after < self._endpoint.replies or self.missed_reply
        step = next_step(last.request, action, call.request, concurrent=unseen)
        return replace(
            step,
            metrics={"rewritten": float(isinstance(step, Rewriting))},
            trained=self._replies[-1].trained,
            constraint=call.request.constraint,
            next_trained=call.trained,
        )

    async def cut_short(self) -> Step:
        """Refuses the waiting call.

        The agent may catch that and give a reward, and is stopped if it calls again.
        """
        call: Call | None = self._call
        while call and not self._endpoint.refuse_waiting(call):  # Its client has left, and may yet ask again.
            call = await self._endpoint.next_call(self._ended)
        if await self._endpoint.next_call(self._ended) or self._ended.result().get("at_limit"):
            await self._episode.aclose()
        elif (result := await self._result()) is not None:
            return read_result(result, self._name, self._replies)
        return Step(forfeit=True)

    def lowest_reward(self) -> float:
        return self.forfeit

    def gold_answer(self) -> str:
        return gold_answer_of(self._task, self.answer_column)

    @property
    def missed_reply(self) -> bool:
        """Tells whether the latest reply never reached the agent, and so cannot have caused what that does next."""
        return bool(self._replies) and self._replies[-1].id is None

    async def whereabouts(self) -> str:
        """Returns a sentence that says what the agent, or the import of its file, is doing."""
        running = self._process or self._server
        return await running.whereabouts() if running else ""

    async def close(self) -> None:
        async with self._lock:
            self._closed = True
            server, self._server = self._server, None
        try:
            await self._episode.aclose()
        finally:
            if server:
                await server.release()

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator[None]:
        """Holds off `close`, which comes at any time if the episode is abandoned, and would miss what is started."""
        async with self._lock:
            if self._closed:
                raise RunError("The episode was abandoned.")
            yield

    async def _launch(self, server: ForkServer) -> None:
        """Starts the episode's endpoint and its process."""
        async with self._starting():
            self._endpoint = Endpoint(server.secret)
            port = await self._endpoint.open()
            self._episode.push_async_callback(self._endpoint.close)
            job = Job(
                task=self._task,
                port=port,
                secret=self._endpoint.secret,
                function=self._source.function,
                command=self._words,
                folder=self.folder or ".",
                records_reads=RECORDING.get() is not None,
            )
            self._process = await server.fork(job)
            self._episode.push_async_callback(self._stop)
        self._ended = self._process.ended
        self._ended.add_done_callback(self._endpoint.wake)

    async def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.stop()

    async def _outcome(self) -> Step:
        try:
            return read_result(await self._result(), self._name, self._replies)
        except (InputError, RunError) as error:
            if not self.missed_reply:
                raise
            cause = f"{self._name} stopped waiting for the policy's reply, and then failed.\n{error}"
        raise RunError(cause)  # Outside the handler, since the error there would make it a forfeit.

    async def _result(self) -> Any:
        """Returns the result of an agent that has ended, or raises its error.

        It also raises if the last request was refused, since the result then says nothing about the policy.
        """
        await self._episode.aclose()
        report = self._ended.result()
        refusal = self._endpoint.refusal and f"The last call of {self._name} failed. {self._endpoint.refusal}"
        if refusal and "error" in report and self._endpoint.refusal not in report["error"]:
            report = report | {"error": f"{report['error']}\n{refusal}"}
        raise_reported(report)
        require(not refusal, refusal)
        return report["result"]


def _split(function: Path) -> tuple[str, str]:
    """Returns the absolute path of the file, and the name of the function, in `FILE.py:name`."""
    source, _, name = str(function).rpartition(":")
    require(source.endswith(".py"), f"env.function is named as FILE.py:function, unlike {function.name}.")
    require((path := Path(source).resolve()).is_file(), f"env.function names {source}, and there is no such file.")
    return str(path), name
