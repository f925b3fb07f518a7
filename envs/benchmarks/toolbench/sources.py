"""Finds and reads the tasks. All instances in a process share them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from counterturn.envs.benchmarks.toolbench.facts import facts_of
from counterturn.envs.benchmarks.toolbench.generated import generate
from counterturn.envs.benchmarks.toolbench.queries import query_task
from counterturn.envs.benchmarks.toolbench.recordings import recorded_task
from counterturn.envs.benchmarks.toolbench.tasks import Response, Task
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.data_sets import split_of
from counterturn.envs.data.files import read_json

MOST_BYTES = 2 * 2**30
UNTESTED = ("", "train")


@dataclass(frozen=True)
class Collection:
    """Holds a data set's tasks, and the responses recorded for all of them."""

    tasks: list[Task]
    responses: dict[str, Response]
    """Maps a request's id to its response, if that is evidence.

    Tasks share functions, so one's recording answers another.
    """
    splits: dict[str, str]
    """Maps each query to its split in the data set, if that has splits."""

    @functools.cached_property
    def with_facts(self) -> list[Task]:
        """Returns the tasks that the `facts` reward can score."""
        return [task for task in self.tasks if facts_of(task)]

    @functools.cached_property
    def ids(self) -> list[str]:
        """Returns the ids of the recorded requests, in a fixed order."""
        return list(self.responses)

    @functools.cached_property
    def by_function(self) -> dict[str, set[str]]:
        """Returns the texts of the recorded responses, by function name."""
        texts: dict[str, set[str]] = {}
        for key, response in self.responses.items():
            texts.setdefault(key.rpartition(":")[0], set()).add(response.text)
        return texts


@shared
def open_collection(data: Path | None, most: int | None, *, served: bool) -> Collection:
    """Reads up to `most` tasks, from query files if `served` and otherwise from answer files.

    Without `data`, it generates them.
    """
    found = _read_all(data, most, served) if data else ((task, "") for task in generate())
    labelled = list(islice(found, most))
    require(tasks := [task for task, _ in labelled], f"{data} holds no tasks.")
    tested = _test_queries(data) if data else set()
    # A query that is in several splits counts as held out, so `train` is given first.
    splits = {
        task.query: split or "train" for task, split in sorted(labelled, key=lambda pair: pair[1] not in UNTESTED)
    }
    splits |= {query: "test" for query in splits if " ".join(query.split()) in tested}
    responses = {key: reply for task in reversed(tasks) for key, reply in task.recorded.items() if reply.is_evidence}
    return Collection(tasks, responses, splits)


def _read_all(data: Path, most: int | None, served: bool) -> Iterator[tuple[Task, str]]:
    for path in _files(data, most, served):
        split = split_of(path.relative_to(data)) if data.is_dir() else ""
        yield from ((task, split) for task in _read(path, served))


def _test_queries(data: Path) -> set[str]:
    """Returns the queries of ToolBench's own test sets, which are also among its training files."""
    paths = sorted((data / "test_instruction").glob("[!.]*.json"))
    return {" ".join(task.query.split()) for path in paths for task in _read(path, served=True)}


def _files(data: Path, most: int | None, served: bool) -> list[Path]:
    require(data.exists(), f"Cannot read {data}: No such file or directory.")
    inner = data / ("instruction" if served else "answer")
    folder = inner if inner.is_dir() else data
    paths = sorted(folder.rglob("[!.]*.json"))[:most] if folder.is_dir() else [data]
    require(
        sum(path.stat().st_size for path in paths if path.exists()) <= MOST_BYTES,
        f"The files of {data} are over {MOST_BYTES >> 30} GiB. Give a part of them, or set env.max_tasks.",
    )
    return paths


def _read(path: Path, served: bool) -> Iterator[Task]:
    content = read_json(path, MOST_BYTES)
    if served:
        require(isinstance(content, list), f"{path} is not a list of queries, such as G1_query.json, as env.url needs.")
        yield from (_task(entry, f"{path}, entry {number},", served) for number, entry in enumerate(content, 1))
    else:
        require(
            not isinstance(content, list),
            f"{path} holds no responses. Give env.data the answer files, or name a server for it with env.url.",
        )
        yield _task(content, str(path), served)


def _task(record: Any, where: str, served: bool) -> Task:
    kind = "query" if served else "answer file"
    try:
        task = query_task(record) if served else recorded_task(record)
    except KeyError as error:
        raise InputError(f"{where} is not a ToolBench {kind}: it has no field {error}.") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{where} is not a ToolBench {kind}: a field has the wrong type ({error}).") from error
    require(task.query, f"{where} has an empty query.")
    return task
