"""Defines the Akinator environment: its options, its turns and its reward."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from counterturn.envs.benchmarks.akinator.demonstrator import play_poorly
from counterturn.envs.benchmarks.akinator.drift import has_drifted
from counterturn.envs.benchmarks.akinator.languages import LANGUAGES
from counterturn.envs.benchmarks.akinator.llm_oracle import ask_oracle
from counterturn.envs.benchmarks.akinator.oracle import Oracle
from counterturn.envs.benchmarks.akinator.personas import personas
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.sharing import shared
from counterturn.envs.core.speech import spoken
from counterturn.envs.data.splits import split_by_content
from counterturn.envs.data.table import Row, Table, read_table

SILENCE = "No information found."


class CandidatePool:
    """Holds a table with its oracle and splits, and samples each game's candidate rows.

    All instances of the environment in a process share one pool.
    """

    def __init__(self, table: Table, holdout: float) -> None:
        self.table = table
        self.oracle = Oracle(table)
        # Rows that no question can tell apart count as one row, and so fall on the same side of the holdout.
        self.identities = [self.oracle.identity(row) for row in table.rows]
        self.splits = {
            split: split_by_content(self.identities, split, holdout, table.splits) for split in ("train", "test")
        }
        for tasks in self.splits.values():
            tasks[:] = {self.identities[task]: task for task in tasks}.values()
        self.held_out = {self.identities[task] for task in self.splits["test"]}
        self.distinct = list({identity: task for task, identity in enumerate(self.identities)}.values())

    def sample(self, task: int, size: int, rng: random.Random) -> list[Row]:
        """Returns the task's row among others of its own split, in random order.

        A test split with fewer than `size` rows is filled up with other rows. A training split that is too small gives
        fewer candidates, so that it never shows a held-out row.
        """
        eligible: list[int] = self.splits["train"]
        if self.identities[task] in self.held_out:
            eligible = self.splits["test"] if len(self.splits["test"]) >= size else self.distinct
        drawn = rng.sample(eligible, min(size, len(eligible)))
        shown = [task, *(other for other in drawn if self.identities[other] != self.identities[task])][:size]
        return [self.table.rows[row] for row in rng.sample(shown, len(shown))]


@shared
def _load_pool(data: Path | None, columns: tuple[str, ...], holdout: float) -> CandidatePool:
    return CandidatePool(
        read_table(data, columns) if data else personas().select(columns, "the generated table"), holdout
    )


@dataclass(kw_only=True)
class Akinator(Environment):
    """The policy sees some rows as P1, P2, ..., asks yes/no questions and names one. Task N hides row N."""

    replay_safe: ClassVar[bool] = True

    data: Path | None = None
    """Names a table's file or a data set's folder. Without it, a table of personas is generated."""
    columns: tuple[str, ...] = ()
    """Selects the columns to show, by default all. Case and spacing do not matter."""
    candidates: int = 4
    """Sets K, the number of candidate rows that the policy sees."""
    max_questions: int = 6
    """Limits the number of questions. After the last one, any action other than an answer loses."""
    question_cost: float = 0.0
    """Each question subtracts this from a right answer's reward of 1, down to 0."""
    lucky_guesses: bool = True
    """If false, a right answer counts only once every other row is ruled out. That needs `env.oracle=exact`."""
    holdout: float = 0.1
    """Sets the share of rows in the test split, where the data has no splits of its own."""
    silence: float = 0.0
    """The oracle says "No information found." with this probability, so a warm start can teach InfoPO's placeholder."""
    haste: float = 0.4
    """The demonstrator guesses with this probability while it could still ask."""
    oracle: Literal["exact", "llm"] = "exact"
    """Chooses who answers the questions: a rule-based parser, or the model in `llm.oracle`."""
    language: Literal["en", "ja"] = "en"
    """Sets the language of the rules and of the oracle's replies."""

    def __post_init__(self) -> None:
        require(self.candidates >= 2, "env.candidates must be at least 2.")
        require(self.max_questions >= 1, "env.max_questions must be at least 1.")
        for key in ("question_cost", "holdout", "silence", "haste"):
            require(0 <= getattr(self, key) <= 1, f"env.{key} must be between 0 and 1.")
        require(self.lucky_guesses or self.oracle == "exact", "env.lucky_guesses=false needs env.oracle=exact.")
        self._language = LANGUAGES[self.language]
        self._pool = _load_pool(self.data, self.columns, self.holdout)
        require(
            len(self._pool.distinct) >= self.candidates,
            f"{self.data or 'The generated table'} has {len(self._pool.distinct)} distinct rows in the columns "
            f"{', '.join(self._pool.table.columns)}, fewer than env.candidates={self.candidates}.",
        )

    def task_count(self) -> int:
        return len(self._pool.table.rows)

    def tasks(self, split: Split) -> Sequence[int]:
        # A repeated row is one task. Were it the target more often, guessing the most typical row would beat asking.
        return self._pool.splits[split]

    def helper_roles(self) -> Sequence[str]:
        return ["oracle"] if self.oracle == "llm" else []

    def reset(self, task: int, seed: int) -> Start:
        self._rng = random.Random(seed)
        shown = self._pool.sample(task, self.candidates, self._rng)
        self._shown = self._possible = {f"P{number}": row for number, row in enumerate(shown, 1)}
        self._target = f"P{shown.index(self._pool.table.rows[task]) + 1}"
        self._questions = 0
        self._bits_known = True
        self._state = ""
        columns = self._pool.table.columns
        lines = [("name", *columns), *((name, *row) for name, row in self._possible.items())]
        self._table = "\n".join(" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
        example = self._pool.table.rows[0][0] or "empty"
        rules = self._language.rules.format(column=columns[0], value=example, questions=self.max_questions)
        return Start([{"role": "system", "content": rules}, {"role": "user", "content": self._table}])

    def step(self, action: Message) -> Step:
        text = spoken(action["content"])
        language = self._language
        metrics = {"drifted": float(has_drifted(action["content"] or "", self.language, self._table))}
        guesses = language.guesses(text)
        if guesses or self._questions == self.max_questions:
            right = bool(guesses) and f"P{int(guesses[-1])}" == self._target
            return self._finish(right and (self.lucky_guesses or len(self._possible) == 1), metrics)
        self._questions += 1
        before = len(self._possible)
        reply = SILENCE if self._rng.random() < self.silence else language.replies[self._answer(text, metrics)]
        if self._questions == self.max_questions:
            reply += language.last_call
        info: dict[str, object] = {}
        if self._bits_known:
            info["state"] = self._state = f"{' '.join(self._possible)} after {self._questions}"
            info["bits"] = metrics["bits_per_question"] = math.log2(before / len(self._possible))
        else:  # The reply alone would make every "Yes." the same state.
            info["state"] = self._state = f"{derive_seed(self._state, text, reply):x}"
        return Step([{"role": "user", "content": reply}], info=info, metrics=metrics)

    def gold_answer(self) -> str:
        return f"Answer: {self._target}"

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        haste = 1.0 if self._questions == self.max_questions else self.haste
        return play_poorly(self._pool.table.columns, self._shown, list(self._possible), haste, random.Random(seed))

    def _answer(self, text: str, metrics: dict[str, float]) -> bool | None:
        """Returns the oracle's answer, None for "unknown", and drops the candidates that a true answer rules out."""
        columns = self._pool.table.columns
        target = self._shown[self._target]
        holds = self._pool.oracle.understand(text) or self._pool.oracle.understand(
            self._language.english(text, columns)
        )
        said = truth = holds(target) if holds else None
        if self.oracle == "llm":
            said = ask_oracle(self.helper_llm("oracle"), self._language, dict(zip(columns, target, strict=True)), text)
            if truth is not None:
                metrics["oracle_right"] = float(said == truth)
        if holds and said is not None and said == truth:
            self._possible = {name: row for name, row in self._possible.items() if holds(row) == truth}
        elif said is not None:  # The exact oracle cannot confirm this answer, so the rows that it leaves are unknown.
            self._bits_known = False
        return said

    def _finish(self, right: bool, metrics: dict[str, float]) -> Step:
        metrics |= {"questions": self._questions, "questions_over_bound": self._questions - math.log2(len(self._shown))}
        reward = max(0.0, 1 - self.question_cost * self._questions) if right else 0.0
        return Step(reward=reward, done=True, success=right, metrics=metrics)
