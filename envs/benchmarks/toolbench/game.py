"""Defines the ToolBench environment: a request, function calls within a budget, and a final answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from counterturn.envs.benchmarks.toolbench import prompts
from counterturn.envs.benchmarks.toolbench.facts import agreement, stated
from counterturn.envs.benchmarks.toolbench.judge import passes
from counterturn.envs.benchmarks.toolbench.server import Server, could_be_code
from counterturn.envs.benchmarks.toolbench.sources import open_collection
from counterturn.envs.benchmarks.toolbench.tasks import FINISH, Request, Response
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import says_nothing
from counterturn.envs.data.splits import split_by_content
from counterturn.envs.toolkit.calls import Call, read_action

LONGEST_ARGUMENTS = 4000
"""Arguments may have this many characters.

A server refuses long requests, which would let the policy fail an episode.
"""


@dataclass(kw_only=True)
class ToolBench(Environment):
    """The policy calls APIs to meet a request. Only its call of Finish earns a reward. The seed is not used."""

    reports_evidence: ClassVar[bool] = True

    data: Path | None = None
    """Names a file or folder of answer files, or of query files if `env.url` is set.

    Without it, tasks are generated.
    """
    max_tasks: int | None = None
    """Only this many tasks are read, from the start of the data."""
    holdout: float = 0.1
    """Sets the share of requests in the test split, by a hash of their text. Both splits use the same functions."""
    reward: Literal["facts", "judge"] | None = None
    """Chooses the reward: F1 against the recorded answer's values, or the verdict of `llm.judge`.

    The default is `facts`, or `judge` if `env.url` is set.
    """
    max_calls: int = 12
    """Limits the function calls.

    A turn with no call uses one too, and `Finish` none. A call past the limit truncates the episode.
    """
    functions: Literal["template", "prompt"] = "template"
    """Chooses whether the chat template or the system prompt lists the functions.

    Use `prompt` if the template takes no tools.
    """
    url: str = ""
    """Gives the full URL of a server that makes the calls, in place of recordings."""
    key: str = ""
    """Names the environment variable that holds the server's key. It must be set on every node."""
    timeout: float = 15
    """Limits the wait for one reply of the server, in seconds."""
    max_characters: int = 1024
    """A reply of the server is cut at this many characters."""

    def __post_init__(self) -> None:
        for name in ("max_tasks", "max_calls", "timeout", "max_characters"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"env.{name} must be above 0.")
        require(0 <= self.holdout <= 1, "env.holdout must be between 0 and 1.")
        require(self.url or not self.key, "env.key is for a server. Name one with env.url.")
        self._server = Server(self.url, self.key, self.timeout, self.max_characters) if self.url else None
        require(self.data or not self.url, "env.url needs env.data: ToolBench's query files.")
        require(not (self.url and self.reward == "facts"), "env.reward=facts needs recordings, and no env.url.")
        self._judged = bool(self.url) or self.reward == "judge"
        self._collection = open_collection(self.data, self.max_tasks, served=bool(self.url))
        self._tasks = self._collection.tasks if self._judged else self._collection.with_facts
        require(self._tasks, f"No recorded answer in {self.data} repeats a value of a response. Set env.reward=judge.")
        self.replay_safe = not self.url  # type: ignore[misc]

    def task_count(self) -> int:
        return len(self._tasks)

    def tasks(self, split: Split) -> Sequence[int]:
        queries = [task.query for task in self._tasks]
        return split_by_content(queries, split, self.holdout, [self._collection.splits[query] for query in queries])

    def helper_roles(self) -> Sequence[str]:
        return ("judge",) if self._judged else ()

    def reset(self, task: int, seed: int) -> Start:
        self._task = self._tasks[task]
        self._turns = 0
        self._used = 0
        self._obtained: dict[str, str] = {}
        recorded = self._task.recorded
        self._support = {request.id: request for request in self._task.solution if recorded[request.id].is_evidence}
        return prompts.start(self._task, self.max_calls, in_prompt=self.functions == "prompt")

    def step(self, action: Message) -> Step:
        read = read_action(action, self._turns)
        self._turns += 1
        info: dict[str, Any] = {"needed": len(self._support.keys() - self._obtained)} if self._support else {}
        if len(read.calls) == 1 and (answer := prompts.final_answer(read.calls[0])) is not None:
            return self._finish(answer, info)
        info["kind"] = "invalid" if read.calls or says_nothing(read.text) else "think"
        cost = max(len(read.calls), 1)
        over = self._used + cost > self.max_calls
        self._used = min(self._used + cost, self.max_calls)
        info |= {"budget_used": self._used / self.max_calls, "costs": {"over_budget": float(over)}}
        if over:
            return Step(info=info, truncated=True)
        ending = prompts.NO_CALLS_LEFT if self._used == self.max_calls else ""
        if not read.calls:
            reminder = [{"role": "user", "content": prompts.NO_CALL + ending}]
            return Step(reminder, info=info, metrics={"valid": 0.0})
        return self._call(read.calls, info, ending)

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        require(not self.url, "A server's tasks have no demonstrator. Give transcripts with sft.data=FILE.")
        left = [request for key, request in self._support.items() if key not in self._obtained]
        return (left[0] if left and self._used < self.max_calls else prompts.finish(self._task.answer)).text()

    def _call(self, calls: list[Call], info: dict[str, Any], ending: str) -> Step:
        requests = [Request(call.name, call.arguments) for call in calls]
        refusals = [self._refusal(call) for call in calls]
        responses = [
            Response(error=refusal) if refusal else self._respond(request)
            for request, refusal in zip(requests, refusals, strict=True)
        ]
        found = {
            request.id: response.text
            for request, response in zip(requests, responses, strict=True)
            if response.is_evidence
        }
        self._obtained |= found
        info["evidence"] = list(found)
        endings = [""] * (len(calls) - 1) + [ending]
        if not all(refusals):
            info["kind"] = "search"
        if not any(refusals):
            info["paraphrase"] = "\n".join([prompts.NEUTRAL, *(request.text() for request in requests)])
        if found and all(others := [self._unrelated(request) for request in requests]):
            info["other_evidence"] = [text + end for text, end in zip(others, endings, strict=True)]
        observation = [
            ({"role": "tool", "tool_call_id": call.id} if self.functions == "template" else {"role": "user"})
            | {"content": response.shown() + end}
            for call, response, end in zip(calls, responses, endings, strict=True)
        ]
        metrics = {"valid": refusals.count("") / len(calls)}
        if not self.url:
            metrics["unrecorded"] = responses.count(prompts.UNRECORDED) / len(calls)
        return Step(observation, info=info, metrics=metrics)

    def _refusal(self, call: Call) -> str:
        """Returns the error to show in place of making the call, or "" if the call may be made."""
        if call.refusal:
            return call.refusal.removeprefix("Error: ")
        if call.name not in self._task.functions:
            return prompts.BAD_FINISH if call.name == FINISH else prompts.NO_FUNCTION
        if self._server and could_be_code(call.arguments):
            return prompts.NOT_PLAIN
        return prompts.TOO_LONG if len(json.dumps(call.arguments, ensure_ascii=False)) > LONGEST_ARGUMENTS else ""

    def _respond(self, request: Request) -> Response:
        if self._server:
            return self._server.call(self._task.routes[request.name], request.arguments)
        return self._task.recorded.get(request.id) or self._collection.responses.get(request.id, prompts.UNRECORDED)

    def _unrelated(self, request: Request) -> str:
        """Returns a response that was recorded for another task, as counterfactual evidence, or "" if there is none."""
        ids = self._collection.ids
        first = derive_seed(request.id)
        others = (ids[(first + offset) % len(ids)] for offset in range(len(ids)))
        other = next((key for key in others if key not in self._task.recorded and key != request.id), "")
        return other and self._collection.responses[other].shown()

    def _finish(self, answer: str, info: dict[str, Any]) -> Step:
        task = self._task
        obtained = self._obtained
        answered = not says_nothing(answer)
        values = {key: stated(answer, [text], task.query) for key, text in obtained.items()}
        if not (answered and obtained):
            reward = 0.0
        elif self._judged:
            reward = float(passes(self.helper_llm("judge"), task.query, obtained, answer))
        else:
            others = (text for name in task.functions for text in self._collection.by_function.get(name, ()))
            reward = agreement(task, answer, obtained.values(), others)
        info |= {"kind": "final", "budget_used": self._used / self.max_calls, "answered": answered}
        info["costs"] = {"unsupported_claim": float(answered and not obtained)}
        if answered:
            info |= {"claim": answer, "cited": {key: obtained[key] for key in obtained if values[key]}}
        if support := [key for key in self._support if stated(task.answer, [task.recorded[key].text], task.query)]:
            info["support"] = support
        return Step(reward=reward, done=True, success=reward == 1, info=info, metrics={"gave_up": float(not answered)})
