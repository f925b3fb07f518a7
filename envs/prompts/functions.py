"""Loads a reward function, and calls it on a group's replies as TRL or verl would."""

import asyncio
import copy
import inspect
import math
import os
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.protocol import Step
from counterturn.envs.data.files import Record
from counterturn.envs.data.task_file import Task
from counterturn.envs.hosting.user_code import import_file, import_module
from counterturn.envs.prompts.rows import object_in
from counterturn.envs.toolkit.scores import number_of, read_score

TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH = tuple(f"{name}s" for name in VERL)
VERL_EXTRA = {"num_turns": 2, "rollout_reward_scores": {}}
"""What verl adds to `extra_info` for a single reply. It counts the prompt as a turn."""
SIGNATURES = (
    "TRL's is (prompts, completions, **kwargs), and verl's (data_source, solution_str, ground_truth, extra_info)."
)


@dataclass(frozen=True, kw_only=True)
class Replies:
    """Holds a group's replies to one row, in the form in which functions get them."""

    row: Record
    """Every column of the data. One that this row does not fill is None."""
    prompt: Any
    """Text, or for a conversational prompt its messages."""
    truth: Any
    texts: list[str]
    ids: list[list[int] | None]
    step: int
    steps: int
    logged: list[dict[str, Any]] = field(default_factory=list)
    """For each reply, what functions have given to `log_extra` and `log_metric`."""


class RewardFunction:
    """One of the user's functions, with the convention that its parameters show: `TRL`, `VERL` or `VERL_BATCH`."""

    def __init__(self, name: str, folder: Path, columns: list[str], keywords: Mapping[str, Any]) -> None:
        self.name = name.rpartition(":")[2]
        self._function = _find(name, folder)
        parameters = inspect.signature(self._function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._named = [one.name for one in named]
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.convention = self._convention(has_verl_layout="reward_model" in columns)
        self.keywords = {key: value for key, value in keywords.items() if self.takes(key)}
        offered = Task.fromkeys([*self.convention, *self.keywords, *columns * (self.convention is TRL)])
        for one in named:
            require(
                (one.name in offered and one.kind is not one.POSITIONAL_ONLY) or one.default is not one.empty,
                f"{self.name} needs the argument {one.name}, which neither the data nor env.reward_kwargs gives by "
                f"name. {suggest(one.name, offered)}",
            )

    def takes(self, keyword: str) -> bool:
        """Says whether the function can be called with a keyword."""
        return self._takes_any or keyword in self._named

    @property
    def needs_truth(self) -> bool:
        """Says whether it has verl's parameter for the ground truth."""
        return self.convention is not TRL and self.convention[2] in self._named

    def score(self, replies: Replies, pass_mark: float) -> list[Step | None]:
        """Returns each reply's score, or None where the function does not apply.

        A reply succeeds if the function says so, or else if its value reaches `pass_mark`.
        """
        count = len(replies.texts)
        if self.convention is TRL:
            (results,) = _awaited([self._call(_as_trl(replies))])
        else:
            each = [_as_verl(replies, text) for text in replies.texts]
            if self.convention is VERL:
                results = _awaited(list(map(self._call, each)))
            else:
                (results,) = _awaited([self._call({f"{key}s": [one[key] for one in each] for key in VERL})])
        results = results.tolist() if hasattr(results, "tolist") else results
        is_list = hasattr(results, "__iter__") and not isinstance(results, str | Mapping)
        results = list(results) if is_list else results
        require(
            is_list and len(results) == count,
            f"{self.name} must return a list with a reward for each of {count} replies, and returned {results!r:.80}.",
        )
        return [self._read(result, pass_mark) for result in results]

    def _convention(self, has_verl_layout: bool) -> tuple[str, ...]:
        for convention, telling in ((VERL_BATCH, VERL_BATCH[1:2]), (VERL, VERL[1:2]), (TRL, TRL[:3])):
            if set(telling) & set(self._named):
                return convention
        require(
            self._takes_any,
            f"{self.name}({', '.join(self._named)}) has no reward function's signature. {SIGNATURES} If it makes a "
            "reward function, or has other names for these, call it from a function in a file of your own.",
        )
        return VERL if has_verl_layout else TRL

    def _call(self, offered: Record) -> Any:
        """Calls the function with what it takes. A parameter finds a column whatever the case of its name."""
        found = Task(offered)
        arguments = {name: found[name] for name in self._named if name in found}
        return self._function(**(offered if self._takes_any else {}) | arguments | copy.deepcopy(self.keywords))

    def _read(self, result: Any, pass_mark: float) -> Step | None:
        if self.convention is TRL and (result is None or math.isnan(number_of(result) or 0)):
            return None
        if isinstance(result, Mapping) and {"score", "reward"} <= result.keys():  # verl trains on the score.
            result = {"own_reward" if key == "reward" else key: value for key, value in result.items()}
        step = read_score(result, self.name)
        judged = isinstance(result, Mapping) and any(result.get(key) is not None for key in ("success", "acc"))
        return step if judged else replace(step, success=step.reward >= pass_mark)


def _as_trl(replies: Replies) -> Record:
    """Returns the keywords of TRL's `GRPOTrainer`. Each function gets copies, so that none can change another's."""
    count = len(replies.texts)
    columns = {name: value for name, value in replies.row.items() if name != "prompt"}
    lists = {name: [copy.deepcopy(value) for _ in range(count)] for name, value in columns.items()}
    plain = isinstance(replies.prompt, str)
    progress = {"global_step": replies.step, "max_steps": replies.steps}
    return lists | {
        "prompts": [copy.deepcopy(replies.prompt) for _ in range(count)],
        "completions": [text if plain else [{"role": "assistant", "content": text}] for text in replies.texts],
        "completion_ids": copy.deepcopy(replies.ids),
        "trainer_state": SimpleNamespace(**progress, is_world_process_zero=True, is_local_process_zero=True),
        "log_extra": partial(_log_extra, replies),
        "log_metric": partial(_log_metric, replies),
    }


def _log_extra(replies: Replies, column: str, values: list[Any]) -> None:
    for logged, value in zip(replies.logged, values, strict=False):
        logged[column] = value


def _log_metric(replies: Replies, name: str, value: float) -> None:
    _log_extra(replies, name, [value] * len(replies.logged))


def _as_verl(replies: Replies, text: str) -> Record:
    row = Task(replies.row)
    values = (row.get("data_source"), text, replies.truth, object_in(row, "extra_info") | VERL_EXTRA)
    return dict(zip(VERL, copy.deepcopy(values), strict=True))


def _awaited(results: list[Any]) -> list[Any]:
    """Returns the results of calls, and runs those of async functions side by side."""

    async def outcome(result: Any) -> Any:
        return await result if isinstance(result, Awaitable) else result

    async def outcomes() -> list[Any]:  # None is left running when another raises.
        return await asyncio.gather(*map(outcome, results), return_exceptions=True)

    if not any(map(inspect.isawaitable, results)):
        return results
    results = _loop().run_until_complete(outcomes())
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop of all calls, since a client that a function keeps is bound to the first it meets."""
    return asyncio.new_event_loop()


def _find(name: str, folder: Path) -> Any:
    """Imports `FILE.py:function` or `module:function`. A module may be in `folder`."""
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py"):
        require(os.path.isfile(source), f"env.reward names {source}, and there is no such file.")  # noqa: PTH113
    try:
        module = import_file(Path(source).resolve()) if source.endswith(".py") else import_module(source, folder)
        function = getattr(module, attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot load the reward function {name}: {error}") from error
    known = (key for key in dir(module) if not key.startswith("_"))
    require(function is not None, f"{source} has no function {attribute}. {suggest(attribute, known):.500}")
    require(callable(function), f"{attribute} in {source} is no function. List several in env.reward itself.")
    return function
