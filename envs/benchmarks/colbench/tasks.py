"""Reads tasks in ColBench's own format, and splits them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.sharing import shared
from counterturn.envs.core.speech import storable
from counterturn.envs.data.records import DataSet
from counterturn.envs.data.splits import split_by_content

Track = Literal["backend", "frontend"]


@dataclass(frozen=True)
class Task:
    """Holds one task. `calls` are a function's test cases, and `where` locates the task for error messages."""

    request: str
    """The policy is shown this description."""
    reference: str
    """This is the function or the page that the user has in mind."""
    calls: tuple[str, ...] = ()
    where: str = "A built-in task"

    @property
    def identity(self) -> str:
        """Returns the key for splitting. Tasks with the same reference share a split, however they are worded."""
        return " ".join(self.reference.split())


@dataclass(frozen=True)
class TaskSet:
    """Holds all tasks, and the task numbers of each split."""

    tasks: list[Task]
    splits: dict[Split, list[int]]

    @classmethod
    def joined(cls, train: list[Task], test: list[Task]) -> "TaskSet":
        """Joins a training list and a test list into one set.

        A training task whose reference is also among the test tasks keeps its number, but is in neither split.
        """
        return cls.divided(train + test, 0, ["train"] * len(train) + ["test"] * len(test))

    @classmethod
    def divided(cls, tasks: list[Task], holdout: float, own_splits: list[str]) -> "TaskSet":
        """Splits tasks by their reference, following the data set's `own_splits` if it has any, or else `holdout`."""
        identities = [task.identity for task in tasks]
        return cls(
            tasks, {split: split_by_content(identities, split, holdout, own_splits) for split in get_args(Split)}
        )

    def of_split(self, split: Split) -> list[Task]:
        """Returns the tasks of a split."""
        return [self.tasks[task] for task in self.splits[split]]


@shared
def load(track: Track, data: Path, test_data: Path | None, holdout: float) -> TaskSet:
    """Reads a file or a data set's folder. `test_data` takes the place of its own test split, or of the holdout."""
    if not test_data:
        return _read(data, track, holdout)
    joined = TaskSet.joined(_read(data, track, 0).of_split("train"), _read(test_data, track, 1).of_split("test"))
    require(joined.splits["train"], f"Every task of {data} is also in {test_data}, so none is left to train on.")
    return joined


def _read(path: Path, track: Track, holdout: float) -> TaskSet:
    data = DataSet(path, default_format=".jsonl")
    tasks = [_task(record, where, track) for where, record in data]
    require(tasks, f"{path} holds no tasks.")
    return TaskSet.divided(tasks, holdout, data.splits)


def _task(record: dict[str, Any], where: str, track: Track) -> Task:
    request, reference = (_text(record, field, where) for field in ("problem_description", "ground_truth"))
    cases = record.get("test_cases")
    if track == "frontend":
        require(not cases, f"{where} has test_cases, so it is a back-end task. Set env.track=backend.")
        require("<" in reference, f"{where}: ground_truth is not HTML.")
        return Task(request, reference, where=where)
    require(cases is not None, f"{where} has no test_cases. If its tasks are web pages, set env.track=frontend.")
    listed = list(cases.values()) if isinstance(cases, dict) else cases
    # A table's export gives each task the names of all tasks' cases, with nulls.
    calls = tuple(call for call in listed if call is not None) if isinstance(listed, list) else ()
    require(
        calls and all(isinstance(call, str) for call in calls),
        f'{where}: test_cases must hold calls as text, such as {{"test1": "add(1, 2)"}}.',
    )
    return Task(request, reference, calls, where)


def _text(record: dict[str, Any], field: str, where: str) -> str:
    text = record.get(field)
    require(field in record, f"{where} has no {field}. Its fields are: {', '.join(record) or 'none'}.")
    require(isinstance(text, str) and text.strip(), f"{where}: {field} must be a text that is not empty.")
    return storable(str(text))
