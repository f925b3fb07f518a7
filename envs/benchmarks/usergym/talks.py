"""Adapts the gyms that are all conversation: Intention and Persuade."""

from collections.abc import Sequence
from typing import ClassVar

from counterturn.envs.benchmarks.usergym import replies
from counterturn.envs.benchmarks.usergym.actions import Move
from counterturn.envs.benchmarks.usergym.game import Game, MoveResult
from counterturn.envs.benchmarks.usergym.official_splits import TaskSplits, official_shuffler, shuffle_and_split
from counterturn.envs.data.files import Record


class Intention(Game):
    """Plays the Intention gym, in which the policy asks for the details that a vague request leaves out."""

    name = "intention"
    class_name = "IntentionEnv"
    tasks_attribute = "tasks"
    files = ("all_intentions_train.json", "all_intentions_test.json")
    identity = "task"
    fields: ClassVar = {"task": str, "missing_details": list}
    tunable = ("multi_detail_penalty",)
    goal = "The user's request leaves things open. Find out what you would need to know, and do not carry it out."
    moves: ClassVar = {"action": "a question about one missing detail, the most important first"}

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        shuffler = official_shuffler()
        return shuffle_and_split(sizes[0], 380, 0, shuffler) + shuffle_and_split(sizes[1], 0, 40, shuffler)

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        fits = all(
            isinstance(detail, dict) and "description" in detail and str(detail.get("importance")) in ("1", "2", "3")
            for detail in record["missing_details"]
        )
        return None if fits else "each of missing_details needs a description, and an importance of 1, 2 or 3."

    def opening(self) -> str:
        category = self.record.get("category")
        return f"{self.record['task']}\n(Topic: {category})" if category else str(self.record["task"])

    def shapes(self, verb: str) -> Sequence[replies.Shape]:
        return [replies.speech, replies.coverage]

    def won(self) -> bool:
        return not self.gym.remaining_missing_details


class Persuade(Game):
    """Plays the Persuade gym, in which the policy argues a user out of a claim."""

    name = "persuade"
    class_name = "PersuadeEnv"
    tasks_attribute = "statements"
    files = ("all_statements_refined.json",)
    identity = "argument"
    fields: ClassVar = {"claim": str, "argument": str}
    goal = "The user strongly agrees with a claim. Bring them to disagree with it as strongly."
    moves: ClassVar = {"action": "your next argument"}

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        return shuffle_and_split(sizes[0], 378, 42)

    def start(self) -> None:
        super().start()
        self._furthest = 0

    def play(self, move: Move) -> MoveResult:
        """Pays for each level of the stance once. The gym pays again for a level that was lost and regained."""
        outcome = super().play(move)
        before = self._furthest
        self._furthest = max(before, replies.STANCES.index(self.gym.current_stance))
        return outcome._replace(reward=(self._furthest - before) / (len(replies.STANCES) - 1))

    def opening(self) -> str:
        return f"I hold this to be true: {self.record['claim']}"

    def shapes(self, verb: str) -> Sequence[replies.Shape]:
        return [replies.stance]

    def won(self) -> bool:
        return bool(self.gym.current_stance == replies.STANCES[-1])
