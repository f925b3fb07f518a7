"""Adapts the Tau gym, which runs on the tools and databases of tau-bench."""

import os
import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

from counterturn.envs.benchmarks.usergym.actions import Move, encodable
from counterturn.envs.benchmarks.usergym.arithmetic import calculate
from counterturn.envs.benchmarks.usergym.client import escaping
from counterturn.envs.benchmarks.usergym.game import Game, MoveResult
from counterturn.envs.benchmarks.usergym.official_splits import TaskSplits
from counterturn.envs.benchmarks.usergym.packages import load
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.core.protocol import Message
from counterturn.envs.data.files import Record

TASK = re.compile(r"(retail(-train)?|airline)-\d+")


@dataclass
class Customer:
    """Runs tau-bench's simulated user on `llm.user`, with the methods that tau-bench calls.

    Its first message is the recorded one, so that the episodes of a group share a prompt.
    """

    llm: HelperLLM
    upstream_user: Any
    opening: str
    messages: list[Message] = field(default_factory=list)

    def reset(self, instruction: str) -> str:
        """Starts a conversation with tau-bench's own prompt, and returns the recorded first message."""
        user = self.upstream_user.__new__(self.upstream_user)
        user.generate_next_message = lambda _: self.opening
        user.reset(instruction)
        self.messages = [*user.messages, {"role": "assistant", "content": self.opening}]
        return self.opening

    def step(self, content: str) -> str:
        """Returns the customer's reply to the policy's message."""
        self.messages.append({"role": "user", "content": content})
        with escaping():
            reply: str = self.llm.ask(list(self.messages), _said)
        self.messages.append({"role": "assistant", "content": reply})
        return reply

    def get_total_cost(self) -> float:
        """Returns 0, since tau-bench asks for a cost and none is tracked here."""
        return 0.0


def _said(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    return encodable(text)


class Tau(Game):
    """Plays the Tau gym, in which the policy serves a customer of a shop or an airline."""

    name = "tau"
    class_name = "TauEnv"
    identity = "id"
    files = ("tau_train.json", "tau_test.json")
    fields: ClassVar = {"id": str, "obs": str}
    goal = "You serve a customer of a shop or an airline. Find out what they want, and do it with the company's tools."
    moves: ClassVar = {
        "search": "the word tools, to see the company's tools",
        "action": "a message to the customer",
        "answer": 'a call of one of those tools, as {"name": "...", "arguments": {...}}',
    }

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        return ["train" if task < sizes[0] else "test" for task in range(sum(sizes))]

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        return None if TASK.fullmatch(record["id"]) else "id must be like retail-train-7, retail-7 or airline-7."

    def start(self) -> None:
        # tau-bench imports LiteLLM, which would download a table of prices.
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        super().start()

    def build(self, gym_class: Any, config: Any) -> Any:
        assert self.llm is not None
        customer = Customer(self.llm, load(self.name, "tau_bench.envs.user").LLMUserSimulationEnv, self.record["obs"])
        config.task_category = self.record["id"].partition("-")[0]
        config.task_split = "train" if "train" in self.record["id"] else "test"
        config.user_strategy = "human"  # The only one that calls no LLM while it is made.
        load(self.name, f"tau_bench.envs.{config.task_category}")
        gym = gym_class(config)
        gym._setup_tau_env(gym._get_task_index_from_id(self.record["id"]))
        gym._setup_tau_env = lambda _: None
        gym.tau_env.user = customer
        gym.tau_env.tools_map["calculate"] = SimpleNamespace(invoke=calculate)
        return gym

    def play(self, move: Move) -> MoveResult:
        # As a tool, `respond` would pass any value to the user's model, and can break the scoring.
        if (
            move.verb == "answer"
            and self.module("env.tau_env").parse_tau_action(f"[answer] {move.text}").name == "respond"
        ):
            return MoveResult("That is not a tool. Speak to the customer with an action.")
        return super().play(move)

    def opening(self) -> str:
        return str(self.record["obs"])

    def won(self) -> bool:
        return bool(self.gym.total_reward == 1)
