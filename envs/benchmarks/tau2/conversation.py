"""Plays an episode in the package's orchestrator, which is stepped from outside and so needs no thread."""

import json
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from counterturn.envs.benchmarks.tau2.package import answered_by
from counterturn.envs.benchmarks.tau2.replies import ask_judge, ask_user
from counterturn.envs.benchmarks.tau2.tasks import assertions
from counterturn.envs.core.errors import HelperError, UnusableReply
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.core.protocol import Message, Start
from counterturn.envs.core.speech import says_nothing
from counterturn.envs.toolkit.calls import Action

UNHEARD = "Error: Your reply was empty. Write to the user, or call a tool."
SILENT_ROUNDS = 32
"""A user that calls tools this many times without a word to the policy is taken to be stuck."""

_schemas: dict[str, str] = {}
"""Caches each domain's tool schemas, the policy's and the user's, as JSON. The package is slow to derive them."""


class Conversation:
    """Owns one episode's orchestrator and database, and sends the package's LLM calls to our user and judge."""

    def __init__(
        self,
        tau2: SimpleNamespace,
        domain: str,
        task: dict[str, Any],
        helper_llm: Callable[[str], HelperLLM],
        *,
        max_steps: int,
        max_errors: int,
    ) -> None:
        self._tau2 = tau2
        self._helper_llm = helper_llm
        self._assertions = len(assertions(task))
        self._task = tau2.Task.model_validate(task)
        world = tau2.registry.get_env_constructor(domain)()
        if domain not in _schemas:
            kits = world.get_tools(), world.get_user_tools() if world.user_tools else []
            _schemas[domain] = json.dumps([[tool.openai_schema for tool in kit] for kit in kits])
        self._tools, user_tools = json.loads(_schemas[domain])
        allowed = self._task.user_tools
        self._user_tools = [tool for tool in user_tools if allowed is None or tool["function"]["name"] in allowed]
        agent = tau2.LLMAgent([], world.get_policy(), llm="policy")
        user = tau2.UserSimulator("user", str(self._task.user_scenario), self._user_tools or None)
        self._run = tau2.Orchestrator(domain, agent, user, world, self._task, max_steps, max_errors)

    @property
    def end(self) -> str | None:
        """Returns the package's reason for ending, such as `user_stop`, or None while the conversation goes on."""
        return str(self._run.termination_reason.value) if self._run.done else None

    @property
    def errors(self) -> int:
        """Returns the number of the policy's failed calls and empty replies so far."""
        return int(self._run.num_errors)

    def start(self) -> Start:
        """Plays up to the policy's first turn, and returns its prompt and tools."""
        run = self._run
        run.initialize()
        heard = self._advance()
        if run.done:
            raise HelperError(f"llm.user ended the conversation before the policy's first turn ({self.end}).")
        messages = [*run.agent_state.system_messages, *run.agent_state.messages, *heard]
        return Start([_plain(message) for message in messages], self._tools)

    def act(self, action: Action) -> list[Message]:
        """Plays the policy's action, and returns its calls' results, or else the user's next message."""
        run = self._run
        if says_nothing(action.text) and not action.calls:  # The package raises at an empty message.
            run.num_errors += 1
            run._check_termination()
            return [{"role": "user", "content": UNHEARD}]
        with answered_by(lambda _: self._message(action)):
            run.step()
        run._check_termination()
        heard = [_plain(reply) for reply in self._advance()]
        for message, call in zip(heard, action.calls, strict=False):
            message["content"] = call.refusal or message["content"]
        return heard

    def score(self) -> float:
        """Returns the product of the task's checks.

        The judge is asked last, and only if its verdict can change the result.
        """
        self._run.environment = None  # The evaluator builds its own, and each holds a database.
        task = self._task.model_copy(deep=True)
        if self._assertions:
            task.evaluation_criteria.nl_assertions = None
        reward = self._evaluate(task)
        if reward and self._assertions:
            with answered_by(self._judge):
                reward *= self._tau2.NLAssertionsEvaluator.calculate_reward(self._task, self._run.trajectory).reward
        return reward

    def _advance(self) -> list[Any]:
        """Plays the user's and the tools' moves, and gives the messages that are then addressed to the policy."""
        run = self._run
        rounds = 0
        while not run.done and run.to_role != "agent":
            rounds += run.to_role == "user"
            if rounds > SILENT_ROUNDS:
                raise UnusableReply(f"llm.user called tools {SILENT_ROUNDS} times in a row, and said nothing.")
            errors = run.num_errors
            users_move = run.from_role == "user"
            with answered_by(self._user):
                run.step()
            if users_move:  # The package counts the user's bad calls against the policy.
                run.num_errors = errors
            run._check_termination()
        return list(getattr(run.message, "tool_messages", [run.message])) if run.to_role == "agent" else []

    def _evaluate(self, task: Any) -> float:
        tau2 = self._tau2
        run = self._run
        simulation = tau2.SimulationRun.model_construct(
            termination_reason=run.termination_reason, messages=run.trajectory
        )
        try:
            # Telecom numbers a new bill at random, so a strict replay of a call that names it would raise.
            result = tau2.evaluate_simulation(
                simulation, task, tau2.EvaluationType.ALL, solo_mode=False, domain=run.domain, strict_replay=False
            )
        except ValueError as error:
            # An assertion about a record that the policy never made raises, where it should be unmet.
            if any(frame.f_code.co_name == "run_env_assertion" for frame, _ in traceback.walk_tb(error.__traceback__)):
                return 0.0
            raise
        return float(result.reward)

    def _user(self, messages: list[Any]) -> Any:
        return self._message(
            ask_user(self._helper_llm("user"), [_plain(message) for message in messages], self._user_tools)
        )

    def _judge(self, messages: list[Any]) -> Any:
        verdicts = ask_judge(self._helper_llm("judge"), [_plain(message) for message in messages], self._assertions)
        return self._message(Action(verdicts, []))

    def _message(self, action: Action) -> Any:
        calls = [self._tau2.ToolCall(id=call.id, name=call.name, arguments=call.arguments) for call in action.calls]
        return self._tau2.AssistantMessage(role="assistant", content=action.text or None, tool_calls=calls or None)


def _plain(message: Any) -> Message:
    """Converts one of the package's messages to OpenAI's format."""
    plain: Message = {"role": message.role, "content": message.content or ""}
    if message.role == "tool":
        plain["tool_call_id"] = message.id
    for call in getattr(message, "tool_calls", None) or []:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain
