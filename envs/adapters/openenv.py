"""Adapts the environment of an OpenEnv server, through the upstream client."""

import importlib.util
import json
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from counterturn.envs.core.errors import HelperError, InputError, require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import spoken
from counterturn.envs.toolkit.credentials import require_plain_url

WITH_TOOLS = ("Action", "CallToolAction", "ListToolsAction")
"""The kinds of action for which the server takes calls of MCP tools."""
SECONDS = 60
"""The time that the server has to describe itself."""
NOT_IMPLEMENTED = 501


class _Invalid(Exception):
    """The policy's message is not an action."""


@dataclass
class OpenEnv(Environment):
    """Runs episodes on an OpenEnv server. An instance keeps one session, from its first episode to its last."""

    url: str = ""
    """The server is at this address, as `http://HOST:PORT`."""
    options: dict[str, Any] = field(default_factory=dict)
    """The server's `reset` gets these further arguments."""
    seeds: int = 10_000
    """There are this many tasks, where the server lists none. Task N is then `reset(seed=N)`."""
    train_split: str = "train"
    """Names the server's split to train on, where it lists tasks."""
    test_split: str = "test"
    """Names the server's held-out split. If it has none of that name, a tenth of the other tasks is held out."""
    system: str = ""
    """The prompt begins with this system message, which may give the rules."""
    show: tuple[str, ...] = ()
    """The policy sees these fields of an observation. By default it sees all but `metadata`."""
    invalid_cost: float = 0.0
    """A reply that does not fit the schema of an action costs this much reward."""
    success_reward: float = 1.0
    """An episode succeeds from this reward on."""
    replay_safe: bool = False  # type: ignore[misc]
    """Set it if the same seed and actions give the same episode, and playing again changes nothing outside."""
    forfeit: float = 0.0
    """This is the lowest reward of an episode, which it gets if the environment raises after a reply."""

    def __post_init__(self) -> None:
        require(
            importlib.util.find_spec("openenv"),
            "env.name=openenv needs OpenEnv. Install it: pip install 'counterturn[openenv]'",
        )
        require(self.url.startswith(("http://", "https://")), "env.name=openenv needs env.url, as http://HOST:PORT.")
        require_plain_url("env.url", self.url)
        require(self.seeds >= 1, "env.seeds must be at least 1.")
        require(self.train_split != self.test_split, "env.train_split and env.test_split must differ.")
        require(not self.options.keys() & {"seed", "split", "index"}, "env.options cannot set seed, split or index.")
        self._client: Any = None

    def task_count(self) -> int:
        return sum(self._sizes.values()) or self.seeds

    def tasks(self, split: Split) -> Sequence[int]:
        if self.test_split not in self._sizes:
            return super().tasks(split)
        trained = self._sizes[self.train_split]
        return range(trained) if split == "train" else range(trained, self.task_count())

    def reset(self, task: int, seed: int) -> Start:
        # The run's seed stays out of it, or training could draw a game that is held out.
        chosen: dict[str, Any] = {"seed": task}
        if self._sizes:
            past = task - self._sizes[self.train_split]
            chosen["split"], chosen["index"] = (self.train_split, task) if past < 0 else (self.test_split, past)
        self._earned = 0.0
        first = self._ask("reset", **self.options, **chosen)
        self._stalled = False
        self._socket = self._client.async_client._ws
        system = [{"role": "system", "content": self.system}] if self.system else []
        tools = self._ask("step", {"type": "list_tools"}).observation["tools"] if self._has_tools else []
        text = "\n\n".join(filter(None, (self._text(first.observation), self._format())))
        return Start([*system, {"role": "user", "content": text}], [_function(tool) for tool in tools])

    def step(self, action: Message) -> Step:
        before = self._earned
        try:
            observation, done = self._call_tools(action) if self._has_tools else self._act(action)
        except _Invalid:
            self._stalled = True
            refusal = {"role": "user", "content": f"That is not a valid action. {self._format()}".strip()}
            return Step([refusal], reward=self._earned - before - self.invalid_cost, info={"kind": "invalid"})
        success = done and self._earned >= self.success_reward
        return Step(observation, reward=self._earned - before, done=done, success=success)

    def cut_short(self) -> Step:
        """Forfeits an episode that made a free invalid reply and earned nothing.

        Where moves cost reward, using up the turns on invalid replies must not beat moving.
        """
        return Step(forfeit=self._stalled and not self.invalid_cost and self._earned <= 0)

    def lowest_reward(self) -> float:
        return self.forfeit

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _act(self, action: Message) -> tuple[list[Message], bool]:
        text = spoken(action["content"]).strip()
        move: Any = {self._text_field: text}
        if not self._text_field:
            move = {}
            with suppress(ValueError, RecursionError):
                move = json.loads(text.removeprefix("```json").strip("`"))
        if not (isinstance(move, dict) and move):
            raise _Invalid
        result = self._move(move)
        return [{"role": "user", "content": self._text(result.observation)}], result.done

    def _call_tools(self, action: Message) -> tuple[list[Message], bool]:
        """Returns the tools' replies, and whether the episode is done. A message that calls no tool ends it."""
        replies = []
        calls = action.get("tool_calls") or []
        for call in calls:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            result = self._move({"type": "call_tool", "tool_name": name, "arguments": arguments})
            replies.append({"role": "tool", "tool_call_id": call["id"], "content": _tool_text(result.observation)})
            if result.done:
                return replies, True
        return replies, not calls

    def _move(self, move: dict[str, Any]) -> Any:
        result = self._ask("step", move)
        if self._client.async_client._ws is not self._socket:  # The client reconnects silently, to a new game.
            raise HelperError(f"The session with {self.url} was lost during the episode.")
        self._earned += float(result.reward or 0)
        return result

    def _ask(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method of the client, which is made at the first call, and translates its errors."""
        from openenv import GenericEnvClient  # Here, so that a recipe can be read without the extra.
        from websockets.exceptions import ConnectionClosed

        if not self._client:
            # rollout.step_deadline is the one limit on a call.
            self._client = GenericEnvClient(base_url=self.url, message_timeout_s=None).sync()
        try:
            return getattr(self._client, method)(*arguments, **keywords)
        except ConnectionClosed as error:
            raise HelperError(f"The session with {self.url} was lost during the episode.") from error
        except RuntimeError as error:
            if method == "step" and str(error).endswith("(code: VALIDATION_ERROR)"):
                raise _Invalid from error
            if str(error).endswith("(code: CAPACITY_REACHED)"):
                raise HelperError(
                    f"{self.url} has no free session. Its max_concurrent_envs must cover all episodes in flight."
                ) from error
            raise

    def _text(self, observation: dict[str, Any]) -> str:
        names = [name for name in self.show or observation if name in observation and name != "metadata"]
        if len(names) == 1 and isinstance(text := observation[names[0]], str):
            return text
        return json.dumps({name: observation[name] for name in names}, ensure_ascii=False) if names else ""

    def _format(self) -> str:
        if self._has_tools or self._text_field:
            return ""
        return f"Reply with a JSON object of this schema: {json.dumps(self._action, ensure_ascii=False)}"

    @property
    def _has_tools(self) -> bool:
        return self._action.get("title") in WITH_TOOLS

    @property
    def _text_field(self) -> str:
        """Returns the field that takes the policy's text as it is, or "" if an action needs anything else."""
        fields = self._action["properties"]
        needed = self._action.get("required") or list(fields)
        return needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else ""

    @cached_property
    def _action(self) -> dict[str, Any]:
        schemas = self._get("schema")
        for name in self.show:
            known = [key for key in schemas["observation"]["properties"] if key != "metadata"]
            require(name in known, f"env.show names {name}, and an observation has only: {', '.join(known)}.")
        schema: dict[str, Any] = schemas["action"]
        schema["properties"].pop("metadata", None)
        return schema

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """Returns the number of tasks in each split in use. It is empty if the server lists no tasks."""
        name = self._get("list_environments")[0]
        listed = [split["name"] for split in self._get(f"{name}/splits") or ()]
        require(
            not listed or self.train_split in listed,
            f"{self.url} has no split {self.train_split!r}. Set env.train_split to one of: {', '.join(listed)}.",
        )
        used = (split for split in (self.train_split, self.test_split) if split in listed)
        return {split: self._get(f"{name}/num_tasks", {"split": split})["num_tasks"] for split in used}

    def _get(self, path: str, body: dict[str, str] | None = None) -> Any:
        """Fetches JSON that the upstream client does not ask for. Returns None if the server does not offer it."""
        address = f"{self.url.rstrip('/')}/{path}"
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(address, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=SECONDS) as reply:
                return json.load(reply)
        except (OSError, ValueError) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == NOT_IMPLEMENTED:
                return None
            raise InputError(f"No OpenEnv server answers at {address}: {error}") from error


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    described = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", "function": described}


def _tool_text(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        if error["error_type"] == "transport_error":
            raise HelperError(f"The server could not reach its tool: {error['message']}")
        return f"Error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part["text"] for part in result["content"] if "text" in part)
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
