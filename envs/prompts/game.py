"""Poses each row of a table as a single-turn task, and scores the reply with the user's reward functions."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.envs.core.faults import EnvironmentCrash
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.reads import RECORDING
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.table import cell_text
from counterturn.envs.data.task_file import Task, TaskFile, read_tasks, task_from
from counterturn.envs.hosting.results import checked
from counterturn.envs.prompts.functions import Replies, RewardFunction
from counterturn.envs.prompts.processes import RewardProcesses
from counterturn.envs.prompts.rows import ANSWERS, answer_column, prompt_of, value_in
from counterturn.envs.toolkit.scores import read_score

NONE_APPLIES = "No reward function applies to the task: each returned None."
AS_TEXT = "The prompts are plain text, so completions are too. For lists of messages, set env.conversational=true."
FORMAT = re.compile(r"(?<![a-z])format|Format")
"""Matches the name of a function that checks a reply's form, and not whether it is right."""


@dataclass(kw_only=True)
class Prompts(Environment):
    """Trains on a table of prompts, with reward functions that have the signature of TRL or of verl.

    A group's replies are scored together in `rank`. The functions run in subprocesses, where another instance of this
    class, which reads no data, serves `load_here` and `score_here`.
    """

    data: Path
    """The table of prompts: a file, a folder with splits, or `hf:OWNER/NAME`."""
    reward: list[str]
    """The reward functions, each as `FILE.py:function` or `module:function`."""
    reward_weights: list[float] = field(default_factory=list)
    """The weight of each function in the sum that is the reward. By default each has 1."""
    reward_kwargs: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments, which go to each function that takes them."""
    prompt: str = "prompt"
    """The column that holds the prompt, as text or as a list of messages."""
    system: str = ""
    """A system prompt, which goes before each prompt that has none."""
    conversational: bool = False
    """Gives TRL's functions lists of messages even where the prompt is plain text. `env.system` does so too."""
    answer: str = ""
    """The column, or `COLUMN.FIELD`, of the ground truth. By default it is the first that the data has of
    `reward_model.ground_truth`, `ground_truth`, `answer` and `solution`.
    """
    pass_mark: float = 1.0
    """A reply is a success if the first function that applies gives it at least this, or returns `success` or `acc`.
    Functions with the word `format` in their name are passed over, unless there are no others.
    """
    holdout: float = 0.1
    """This share of the tasks is held out, by a hash of their prompt, if the data has no splits."""
    forfeit: float = 0.0
    """A reply gets at most this reward if it makes a function raise, crash, time out or return what is no reward."""
    reward_timeout: float = 120.0
    """The seconds that the functions may take for one group. It may be at most half of `rollout.step_deadline`."""
    reward_processes: int = 4
    """The most processes in which each sandbox runs the functions. Each scores one group at a time."""

    replay_safe = True

    def __post_init__(self) -> None:
        require(self.reward, "env.reward must name a function, as FILE.py:function or module:function.")
        for name in self.reward:
            source, _, attribute = name.rpartition(":")
            require(source and attribute, f"env.reward is named as FILE.py:function or module:function, unlike {name}.")
            require(
                source != "__main__",
                f"{attribute} is defined in the notebook or script itself, and reward functions run in processes of "
                f"their own. Move it to a file (%%writefile mine.py) and name it mine.py:{attribute}.",
            )
        require(
            len(self.reward_weights) in (0, len(self.reward)),
            f"env.reward_weights has {len(self.reward_weights)} weights for {len(self.reward)} functions.",
        )
        require(0 <= self.holdout < 1, "env.holdout must be at least 0 and below 1.")
        require(
            self.reward_timeout > 0 and self.reward_processes >= 1,
            "env.reward_timeout and env.reward_processes must be above 0.",
        )
        self._held = ExitStack()

    @cached_property
    def _table(self) -> tuple[TaskFile, str]:
        return _read(self.data, self.prompt, self.answer)

    @cached_property
    def _processes(self) -> RewardProcesses:
        rows, answer = self._table
        return self._held.enter_context(RewardProcesses.shared(asdict(self), list(rows.columns), bool(answer)))

    def task_count(self) -> int:
        return len(self._table[0])

    def tasks(self, split: Split) -> Sequence[int]:
        return self._table[0].split(split, self.holdout)

    def reset(self, task: int, seed: int) -> Start:
        self._processes.require_loadable()
        self._row = self._table[0][task]
        return Start(self._messages(prompt_of(self._row, self.prompt, f"Task {task}")))

    def step(self, action: Message) -> Step:
        return Step(done=True)

    def gold_answer(self) -> str:
        return cell_text(value_in(self._row, self._table[1])) if self._table[1] else ""

    def lowest_reward(self) -> float:
        return self.forfeit

    def ranks_groups(self) -> bool:
        return True

    def rank(self, task: int, seed: int, conversations: list[list[Message]]) -> list[Step]:
        rows, answer = self._table
        try:
            scores = self._processes.score(rows.text(task), answer, [messages[-1] for messages in conversations])
        except (InputError, EnvironmentCrash) as error:
            as_text = isinstance(self._given(prompt_of(rows[task], self.prompt, "")), str)
            advice = f"\n{AS_TEXT}" * (as_text and "string indices" in str(error))
            raise EnvironmentCrash(f"A reward function failed on task {task}.\n{error}{advice}") from None
        if not (rewards := [score["reward"] for score in scores if score]):
            raise RunError(NONE_APPLIES)
        # With the mean of the others, a reply has no advantage over its group.
        return [Step(**score) if score else Step(reward=fmean(rewards)) for score in scores]

    def close(self) -> None:
        self._held.close()
        vars(self).pop("_processes", None)

    def load_here(self, folder: str, columns: list[str], has_truth: bool) -> None:
        """Imports the functions into this process, and checks that the data and the keys give what they need."""
        self._columns = columns
        self._functions = [RewardFunction(name, Path(folder), columns, self.reward_kwargs) for name in self.reward]
        for function in self._functions:
            require(
                has_truth or not function.needs_truth,
                f"{function.name} needs a ground truth, and the data has none of {', '.join(ANSWERS)}. "
                "Name its column in env.answer.",
            )
        for key in self.reward_kwargs:
            require(any(one.takes(key) for one in self._functions), f"No function takes env.reward_kwargs.{key}.")

    def score_here(self, text: str, answer: str, actions: list[Message]) -> list[dict[str, Any] | None]:
        """Returns the fields of each action's `Step`, or None if no function applies to it. `text` is their row."""
        RECORDING.set(None)
        row = task_from(text)
        sampled = [action.get("sampled", {}) for action in actions]
        replies = Replies(
            row=dict.fromkeys(self._columns) | row,
            prompt=self._given(prompt_of(row, self.prompt, "")),
            truth=value_in(row, answer) if answer else None,
            texts=[action["content"] for action in actions],
            ids=[how.get("ids") for how in sampled],
            step=min(how.get("version", 0) for how in sampled),
            steps=sampled[0].get("steps", 1),
            logged=[{} for _ in actions],
        )
        by_reply = zip(*(function.score(replies, self.pass_mark) for function in self._functions), strict=True)
        steps = map(self._summed, by_reply, replies.logged)
        return [vars(checked("step", step)) if step else None for step in steps]

    def _summed(self, scores: Sequence[Step | None], logged: dict[str, Any]) -> Step | None:
        """Returns the weighted sum of one reply's scores, with each function's value and notes."""
        names = [function.name for function in self._functions]
        names = [f"{name}_{at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]
        weights = self.reward_weights or [1.0] * len(names)
        entries = zip(names, weights, scores, strict=True)
        if not (applying := [(name, weight, score) for name, weight, score in entries if score]):
            return None
        total = read_score({"reward": 0, "metrics": logged}, "log_extra")
        for name, _, score in applying:
            prefix = f"{name}_" if len(names) > 1 else ""
            total.metrics.update({prefix + key: value for key, value in score.metrics.items()} | {name: score.reward})
            total.info.update({prefix + key: value for key, value in score.info.items()})
        reward = math.fsum(weight * score.reward for _, weight, score in applying)
        deciding = [name for name in names if not FORMAT.search(name)] or names
        success = next((score.success for name, _, score in applying if name in deciding), False)
        return replace(total, reward=reward, success=success)

    def _messages(self, prompt: str | list[Message]) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        has_room = self.system and messages[0]["role"] != "system"
        return [{"role": "system", "content": self.system}, *messages] if has_room else messages

    def _given(self, prompt: str | list[Message]) -> str | list[Message]:
        """Returns a prompt as TRL's functions get it."""
        return (
            prompt if isinstance(prompt, str) and not (self.conversational or self.system) else self._messages(prompt)
        )


@shared
def _read(data: Path, prompt: str, answer: str) -> tuple[TaskFile, str]:
    """Returns the rows, each with a usable prompt, and the name of the ground truth in them, which may be empty."""
    try:
        rows = read_tasks(data, [prompt])
    except InputError as error:
        advice = " env.prompt names the prompt's column." * (f" has no {prompt}." in str(error))
        raise InputError(f"{error}{advice}") from error
    for task in range(len(rows)):
        prompt_of(rows[task], prompt, f"Task {task} of {data}")
    columns = Task.fromkeys(rows.columns)
    names = [name for name in ([answer] if answer else ANSWERS) if name in columns or name.split(".")[0] in columns]
    found = answer_column(rows, names)
    require(found or not answer, f"No row of {data} has env.answer={answer}. Its columns: {', '.join(columns):.500}.")
    return rows, found
