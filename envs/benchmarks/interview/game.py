"""Defines the interview environment: the policy chooses which fields of a hidden row to see, and predicts its label."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from counterturn.envs.benchmarks.interview.rows import read_rows, spaced
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import spoken
from counterturn.envs.data.records import column_key

ANSWER = re.compile(r"answer\s*:(.*)", re.IGNORECASE | re.DOTALL)
RULES = (
    "I have picked a record. Ask for up to {questions} of its fields, one in each turn: {fields} "
    "Then write Answer: and its {target}, which is one of: {answers}"
)


@dataclass(kw_only=True)
class Interview(Environment):
    """The policy asks for a few fields of a hidden row, one a turn, and predicts its label. Task N hides row N."""

    replay_safe: ClassVar[bool] = True

    data: Path | None = None
    """Names a table's file or a data set's folder. It is required."""
    target: str
    """Names the column that holds the label."""
    columns: tuple[str, ...] = ()
    """Selects the columns that the policy may ask for, by default all but the target."""
    labels: tuple[str, ...] = ()
    """Selects the target's values to tell apart, by default all. Rows with another value are left out."""
    max_questions: int = 3
    """Limits the number of questions. After the last one, any action other than an answer loses."""
    holdout: float = 0.3
    """Sets the share of rows in the test split, where the data has no splits of its own."""

    def __post_init__(self) -> None:
        if self.data is None:
            raise InputError("The interview needs a table in env.data. For the built-in recipe, that is UCI Adult.")
        require(self.max_questions >= 1, "env.max_questions must be at least 1.")
        require(0 <= self.holdout <= 1, "env.holdout must be between 0 and 1.")
        self._rows = read_rows(self.data, self.target, self.columns, self.labels, self.holdout)

    def task_count(self) -> int:
        return len(self._rows.labels)

    def tasks(self, split: Split) -> Sequence[int]:
        return self._rows.splits[split]

    def reset(self, task: int, seed: int) -> Start:
        self._task = task
        self._questions = 0
        self._seen: dict[str, str] = {}
        rules = RULES.format(
            questions=self.max_questions,
            fields=" ".join(f"{column}?" for column in self._rows.columns),
            target=self._rows.target,
            answers=", ".join(self._rows.choices),
        )
        return Start([{"role": "system", "content": rules}, {"role": "user", "content": "Begin."}])

    def step(self, action: Message) -> Step:
        text = spoken(action["content"]).strip()
        rows = self._rows
        answer = ANSWER.fullmatch(text)
        if answer or self._questions == self.max_questions:
            said = answer[1].strip() if answer else None
            right = said == rows.labels[self._task]
            metrics = {"valid_action": float(said in rows.choices), "questions": float(self._questions)}
            return Step(reward=float(right), done=True, success=right, metrics=metrics)

        self._questions += 1
        reply = "There is no such field."
        valid = False
        for column, value in zip(rows.columns, rows.fields[self._task], strict=True):
            if column_key(column) == column_key(spaced(text.removesuffix("?"))):
                reply = self._seen[column] = value or "empty"
                valid = True
        if self._questions == self.max_questions:
            # A small model learns much sooner to use the fields when they stand together.
            known = "".join(f"{column}: {value}\n" for column, value in sorted(self._seen.items()))
            reply = f"{known}Now answer."
        info = {"state": f"{', '.join(sorted(self._seen))} after {self._questions}"}
        return Step([{"role": "user", "content": reply}], info=info, metrics={"valid_action": float(valid)})

    def gold_answer(self) -> str:
        return f"Answer: {self._rows.labels[self._task]}"

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        """Asks for fields at random and answers sensibly from them, which leaves RL to find what is worth asking."""
        unseen = [column for column in self._rows.columns if column not in self._seen]
        if unseen and self._questions < self.max_questions:
            return f"{random.Random(seed).choice(unseen)}?"
        return f"Answer: {self._rows.likeliest_label(self._seen)}"
