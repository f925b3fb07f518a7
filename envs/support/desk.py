"""Defines `Support`, in which the policy speaks to the customer or calls tools, until the customer leaves."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.data.task_file import TaskFile, read_tasks
from counterturn.envs.support.customer import Customer
from counterturn.envs.support.judge import BEST, PASS, grade
from counterturn.envs.support.tools import Tools, finished
from counterturn.envs.toolkit.calls import read_action

LISTING = 'To use a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. The tools are:'


@dataclass(kw_only=True)
class Support(Environment):
    """Runs a conversation between the policy and a simulated customer. It is a base class for users' environments.

    A subclass defines `tools`, and perhaps `begin` and `check`, which may be `async`. It is not `replay_safe` unless it
    says so.
    """

    data: Path
    """The scenarios are read from this file. Each has `customer`, perhaps `opening`, and any fields of the subclass."""
    instructions: str
    """This is the policy's system prompt."""
    rubric: str = ""
    """If this is set, `llm.judge` gives the reward by it, and `check` is not called."""
    holdout: float = 0.1
    """This share is held out, by a hash of `customer`. The seed, the order and other fields do not matter."""
    functions: Literal["template", "prompt"] = "template"
    """With `prompt`, the system prompt lists the tools, for a chat template that takes none."""

    def begin(self, scenario: dict[str, Any]) -> None:
        """Sets up the state that an episode's tools work on."""

    @abstractmethod
    def tools(self) -> Sequence[Callable[..., Any]]:
        """Returns the policy's tools: functions or methods, plain or `async`, each with types and a docstring."""

    def check(self, scenario: dict[str, Any]) -> float:
        """Returns the reward for the final state, where 1 is a success."""
        raise NotImplementedError

    def task_count(self) -> int:
        require(0 <= self.holdout <= 1, "env.holdout must be between 0 and 1.")
        require(
            self.rubric or type(self).check is not Support.check,
            f"{type(self).__name__} needs a check method, or the recipe needs env.rubric.",
        )
        return len(self.__scenarios)

    def tasks(self, split: Split) -> Sequence[int]:
        return self.__scenarios.split(split, self.holdout)

    def helper_roles(self) -> Sequence[str]:
        return ("user", "judge") if self.rubric else ("user",)

    def ranks_groups(self) -> bool:
        return bool(self.rubric)

    def reset(self, task: int, seed: int) -> Start:
        self.__scenario = self.__scenarios[task]
        self.__turns = 0
        situation = str(self.__scenario["customer"])
        opening = str(self.__scenario.get("opening", "")).strip()
        finished(self.begin(self.__scenario))  # type: ignore[func-returns-value]
        self.__tools = Tools(self.tools())
        self.__customer = Customer(self.helper_llm("user"), situation, opening)
        rules = self.instructions.strip()
        schemas = self.__tools.schemas
        if schemas and self.functions == "prompt":
            listed = (json.dumps(schema, ensure_ascii=False) for schema in schemas)
            rules = "\n".join([rules, LISTING, *listed])
            schemas = []
        messages = [{"role": "system", "content": rules}, {"role": "user", "content": self.__customer.opening}]
        return Start(messages, [{"type": "function", "function": schema} for schema in schemas])

    def step(self, action: Message) -> Step:
        read = read_action(action, self.__turns)
        self.__turns = self.__turns + 1
        metrics = {"called_tools": float(bool(read.calls))}
        left = False
        if read.calls:
            answers = [self.__tools.answer(call) for call in read.calls]
            role = "tool" if self.functions == "template" else "user"
            observation = [
                {"role": role, "tool_call_id": call.id, "content": text}
                for call, (text, _) in zip(read.calls, answers, strict=True)
            ]
            metrics["tool_errors"] = fmean(failed for _, failed in answers)
        else:
            text, left = self.__customer.reply(read.text)
            observation = [{"role": "user", "content": text}] * bool(text)
        return replace(self.cut_short() if left else Step(), observation=observation, metrics=metrics)

    def cut_short(self) -> Step:
        """Scores the final state, which counts however the episode ends."""
        worth = 0.0 if self.rubric else finished(self.check(self.__scenario))
        require(hasattr(worth, "__float__"), f"check must return a number, True or False, and returned {worth!r:.80}.")
        return Step(reward=float(worth), done=True, success=worth >= 1)

    def rank(self, task: int, seed: int, conversations: list[list[Message]]) -> list[Step]:
        setting = {"instructions": self.instructions, "situation": str(self.__scenarios[task]["customer"])}
        return [
            Step(
                reward=fmean(grades),
                success=fmean(grades) >= PASS / BEST - 1e-9,
                info={"grades": grades},
                metrics={"judge_gap": max(grades) - min(grades)} if len(grades) > 1 else {},
            )
            for grades in grade(self.helper_llm("judge"), self.rubric, setting, conversations)
        ]

    @cached_property
    def __scenarios(self) -> TaskFile:
        """Reads the scenarios once, since `begin` may well put its own state in `self.data`."""
        return read_tasks(self.data, needs=("customer",))
