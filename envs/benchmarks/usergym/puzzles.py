"""Adapts the gyms in which the policy works out a secret: Function, Telepathy and Turtle."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from counterturn.envs.benchmarks.usergym import replies
from counterturn.envs.benchmarks.usergym.actions import Move
from counterturn.envs.benchmarks.usergym.game import Game, MoveResult
from counterturn.envs.benchmarks.usergym.official_splits import TaskSplits, shuffle_and_split
from counterturn.envs.data.files import Record

NEAREST_PROBE = 1
"""Function's formula is evaluated only at this distance from the test case, or further."""
TOO_NEAR = "Those numbers are the test case or next to it, so I will not evaluate them."
ROUNDING = 1e-9
"""Turtle sums weights as floats, so a score of 0.9 or 1 can come out just below it."""


class Function(Game):
    """Plays the Function gym, in which the policy infers a formula of four numbers from examples. It needs no LLM."""

    name = "function"
    class_name = "FunctionEnv"
    tasks_attribute = "functions"
    role = None
    files = ("functions.json",)
    identity = "rule"
    fields: ClassVar = {"rule": str, "test_case": list, "expected_result": (int, float)}
    goal = "A hidden formula turns four numbers into one. Work it out, and give its value for the test case."
    moves: ClassVar = {
        "action": "four numbers, to see their result",
        "search": "the word test, to see the test case",
        "answer": "the result for the test case, as a bare number",
    }

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        return shuffle_and_split(sizes[0], 460)

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        case = record["test_case"]
        fits = len(case) == 4 and all(isinstance(number, int | float) and abs(number) < math.inf for number in case)
        return None if fits else "test_case must be four numbers."

    def play(self, move: Move) -> MoveResult:
        """Refuses numbers next to the test case. The gym refuses only the case itself, and 3.0000001 for 3 wins."""
        numbers = self.gym._parse_numbers(move.text)
        case = self.record["test_case"]
        if move.verb == "action" and len(numbers) == len(case) and math.dist(numbers, case) < NEAREST_PROBE:
            return MoveResult(TOO_NEAR)
        return super().play(move)

    def opening(self) -> str:
        return "I have chosen a formula."

    def won(self) -> bool:
        return bool(self.gym.answered_correctly)


class Telepathy(Game):
    """Plays the Telepathy gym, in which the policy identifies what the user has in mind by yes/no questions."""

    name = "telepathy"
    class_name = "TelepathyEnv"
    tasks_attribute = "entities"
    files = ("all_entities_refined.json",)
    identity = "title"
    fields: ClassVar = {"title": str, "description": str, "target_entity": str}
    goal = "The user has something in mind. Narrow it down, and name it."
    moves: ClassVar = {"action": "a question, which is answered Yes, No or Maybe", "answer": "your guess"}

    def task(self) -> Record:
        return {"goal": ""} | super().task()

    def opening(self) -> str:
        return str(self.record["description"])  # The title is the answer.

    def shapes(self, verb: str) -> Sequence[replies.Shape]:
        return [replies.verdict if verb == "answer" else replies.yes_or_no]

    def won(self) -> bool:
        return bool(self.gym.best_score == 1)


class Turtle(Game):
    """Plays the Turtle gym, in which the policy explains a puzzling story and is scored against a rubric."""

    name = "turtle"
    class_name = "StoryEnv"
    tasks_attribute = "stories"
    files = ("all_stories_refined.json",)
    identity = "new_bottom"
    tunable = ("success_threshold",)
    fields: ClassVar = {"new_title": str, "new_surface": str, "new_bottom": str, "evaluation": list}
    goal = "The user tells the puzzling surface of a story. Find out what really happened."
    moves: ClassVar = {
        "action": "a question about the story, which is answered Yes, No or Maybe",
        "answer": "your account of the whole story, which you may improve later",
    }

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        fits = all(
            isinstance(point, dict) and "statement" in point and isinstance(point.get("score"), int | float)
            for point in record["evaluation"]
        )
        return None if fits else "each point of evaluation needs a statement, and a score that is its weight."

    def task(self) -> Record:
        story = super().task()
        return {
            "id": story["id"],
            "title": story["new_title"],
            "description": story["new_surface"],
            "goal": "",
            "ground_truth": story["new_bottom"],
            "evaluation_criteria": story["evaluation"],
        }

    def build(self, gym_class: Any, config: Any) -> Any:
        config.success_threshold = max(config.success_threshold - ROUNDING, 0)
        return super().build(gym_class, config)

    def opening(self) -> str:
        return f"{self.record['new_title']}\n\n{self.record['new_surface']}"

    def shapes(self, verb: str) -> Sequence[replies.Shape]:
        scores = functools.partial(replies.rubric, len(self.record["evaluation"]))
        return [scores if verb == "answer" else replies.yes_or_no]

    def won(self) -> bool:
        return bool(self.gym.best_score >= self.gym.config.success_threshold)
