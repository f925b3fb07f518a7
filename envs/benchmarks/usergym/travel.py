"""Adapts the Travel gym."""

import functools
import operator
import random
from collections.abc import Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

from counterturn.envs.benchmarks.usergym import replies
from counterturn.envs.benchmarks.usergym.game import Game
from counterturn.envs.benchmarks.usergym.official_splits import TaskSplits, shuffle_and_split
from counterturn.envs.data.files import Record


class Travel(Game):
    """Plays the Travel gym, in which the policy learns a traveller's preferences and picks each part of the trip."""

    name = "travel"
    class_name = "TravelEnv"
    tasks_attribute = "tasks"
    identity = "id"
    files = tuple(f"travelgym_data_{size}.json" for size in (22, 33, 44, 2222, 233, 334, 444, 333))
    fields: ClassVar = {"id": str, "scenario": str, "initial_description": str, "dimensions": list}
    tunable = ("search_correct_reward", "preference_correct_reward", "choice_correct_reward", "choice_best_reward")
    goal = (
        "The user is planning a trip, and has preferences that they have not told you. For each part of the trip, "
        "recommend the cheapest option that meets them all. You have one recommendation for each part."
    )
    moves: ClassVar = {
        "search": "a request for the options of one part (flight, hotel, apartment, rental car or restaurant), "
        "with its places and dates",
        "action": "a message to the user, such as a question about one specific preference",
        "answer": "the id of one option, and nothing else",
    }

    @classmethod
    def official_splits(cls, sizes: list[int]) -> TaskSplits:
        return [split for size in sizes for split in shuffle_and_split(size, int(size * 0.85))]

    @classmethod
    def flaw(cls, record: Record) -> str | None:
        for dimension in record["dimensions"]:
            part = record.get(str(dimension))
            if not (
                isinstance(part, dict) and "options" in part and part.get("best_id") in part.get("correct_ids", ())
            ):
                return f"{dimension} needs options, and a best_id that is among its correct_ids."
        return None

    def task(self) -> Record:
        """Runs the upstream loader on this scenario alone, with the episode's own generator to shuffle the options."""
        loader = self.module("env.task_data").load_tasks
        scenario = {"wanted_num": ""} | super().task()
        names = {
            "load_data_file": lambda _: {scenario["id"]: scenario},
            "np": SimpleNamespace(random=random.Random(self.seed)),
        }
        return dict(FunctionType(loader.__code__, loader.__globals__ | names)(None)[0])

    def build(self, gym_class: Any, config: Any) -> Any:
        # The preference that the user volunteers goes by a draw of the episode's, not by the process's generator.
        first_drawn = functools.partial(min, key=operator.itemgetter("draw"))
        vars(self.module("env.prompts")).update(random=SimpleNamespace(choice=first_drawn))
        return super().build(gym_class, config)

    def start(self) -> None:
        super().start()
        rng = random.Random(self.seed)
        for preference in self.gym.remaining_preferences:
            preference["draw"] = rng.random()

    def opening(self) -> str:
        return str(self.record["initial_description"])  # The scenario spells out the preferences.

    def shapes(self, verb: str) -> Sequence[replies.Shape]:
        return [replies.alignment] if verb == "search" else [replies.question_type, replies.speech]

    def won(self) -> bool:
        return not self.gym.state_list["remaining_best_options"]
