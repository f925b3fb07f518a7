"""Defines the twenty-questions environment: its options, its turns and its reward."""

import math
import random
import re
from dataclasses import dataclass
from typing import ClassVar

from counterturn.envs.benchmarks.twenty_questions.questions import DISTINCT, QUESTIONS, TRUE_OF
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment, Message, Start, Step
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.speech import spoken

TASKS = 20_000
ANSWER = re.compile(r"answer\s*:\s*(\d{1,9})?", re.IGNORECASE)
RULES = "Find my number. Ask up to {limit} of these, one in each turn: {questions} Then write Answer: and the number."


@dataclass(kw_only=True)
class TwentyQuestions(Environment):
    """The policy sees some numbers, asks a few of twenty yes/no questions, and names the hidden one.

    A task fixes the candidates and the hidden number. The seed is not used.
    """

    replay_safe: ClassVar[bool] = True

    candidates: int = 40
    """Sets how many numbers the policy sees."""
    max_questions: int = 8
    """Limits the number of questions. After the last one, any action other than an answer loses."""
    haste: float = 0.05
    """The demonstrator guesses with this probability while it could still ask."""

    def __post_init__(self) -> None:
        require(2 <= self.candidates <= len(DISTINCT), f"env.candidates must be between 2 and {len(DISTINCT)}.")
        require(self.max_questions >= 1, "env.max_questions must be at least 1.")
        require(0 <= self.haste <= 1, "env.haste must be between 0 and 1.")

    def task_count(self) -> int:
        return TASKS

    def reset(self, task: int, seed: int) -> Start:
        drawn = random.Random(derive_seed("twenty_questions", task)).sample(DISTINCT, self.candidates)
        self._target = drawn[0]
        self._possible = frozenset(drawn)
        self._asked: list[str] = []
        rules = RULES.format(limit=self.max_questions, questions=" ".join(f"{text}?" for text in QUESTIONS))
        shown = f"It is one of {' '.join(map(str, sorted(drawn)))}"
        return Start([{"role": "system", "content": rules}, {"role": "user", "content": shown}])

    def step(self, action: Message) -> Step:
        text = spoken(action["content"])
        guess = ANSWER.search(text)
        if guess or len(self._asked) == self.max_questions:
            said = int(guess[1]) if guess and guess[1] else None
            right = said == self._target
            metrics = {
                "questions": len(self._asked),
                "left": len(self._possible),
                "valid_action": float(said is not None),
            }
            return Step(reward=float(right), done=True, success=right, metrics=metrics)

        question = "_".join(text.casefold().replace("?", " ").split())
        self._asked.append(question)
        before = len(self._possible)
        reply = "unknown"
        if numbers := TRUE_OF.get(question):
            holds = self._target in numbers
            self._possible = self._possible & numbers if holds else self._possible - numbers
            reply = f"is_{question}" if holds else f"not_{question}"
        if len(self._asked) == self.max_questions:
            reply += "\nNow answer."
        bits = math.log2(before / len(self._possible))
        info = {"state": f"{' '.join(map(str, sorted(self._possible)))} after {len(self._asked)}", "bits": bits}
        metrics = {"bits_per_question": bits, "valid_action": float(numbers is not None)}
        return Step([{"role": "user", "content": reply}], info=info, metrics=metrics)

    def gold_answer(self) -> str:
        return f"Answer: {self._target}"

    def demonstrate(self, messages: list[Message], seed: int) -> str:
        """Asks at random and names a number that fits the replies, which leaves RL to find what is worth asking."""
        rng = random.Random(seed)
        unasked = [question for question in QUESTIONS if question not in self._asked]
        if unasked and len(self._asked) < self.max_questions and rng.random() >= self.haste:
            return f"{rng.choice(unasked)}?"
        return f"Answer: {rng.choice(sorted(self._possible))}"
