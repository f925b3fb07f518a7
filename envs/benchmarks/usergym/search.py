"""Adapts the Search gym, with the search back end that the recipe names."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

from counterturn.envs.benchmarks.usergym import replies
from counterturn.envs.benchmarks.usergym.actions import Move
from counterturn.envs.benchmarks.usergym.client import escaping
from counterturn.envs.benchmarks.usergym.game import Game, MoveResult
from counterturn.envs.benchmarks.usergym.official_splits import TaskSplits


class Search(Game):
    """Plays the Search gym, in which the policy answers a multi-hop question with a few searches."""

    name = "search"
    class_name = "SearchEnv"
    tasks_attribute = "questions"
    role = "judge"
    files = ("questions.json",)
    identity = "question"
    fields: ClassVar = {"question": str, "answer": str}
    tunable = ("max_search_steps", "max_search_results")
    goal = "Answer the user's question. You have a few searches to find the facts."
    moves: ClassVar = {"search": "a query", "answer": "the answer alone, in a few words"}

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        return ["test"] * sizes[0]

    def start(self) -> None:
        # The module for the upstream search service looks for its key at import, so a stub takes its place.
        service = ModuleType("searchgym.utils")
        vars(service).update(search_serper=None)
        sys.modules.setdefault(service.__name__, service)
        super().start()

    def build(self, gym_class: Any, config: Any) -> Any:
        search = self.search
        count = int(config.max_search_results)
        assert search is not None

        def searched(action: str) -> tuple[str, float]:
            with escaping():
                return search(action.removeprefix("[search]").strip(), count), 0.0

        gym = super().build(gym_class, config)
        gym._handle_search_action = searched
        return gym

    def play(self, move: Move) -> MoveResult:
        # The gym fills this slot of its judge's prompt after the policy's answer is in it.
        return super().play(move._replace(text=move.text.replace("<correct_answer>", "(correct_answer)")))

    def opening(self) -> str:
        return str(self.record["question"])

    def shapes(self, verb: str) -> Sequence[replies.Shape]:
        return [replies.verdict]

    def won(self) -> bool:
        return bool(self.gym.answered_correctly)
