"""Chooses a run's training and held-out tasks, and keeps the two apart."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.local_envs import LocalEnvs
from counterturn.cluster.planning.task_sampler import MixtureComponent, training_requests
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.reads import absolute
from counterturn.envs.data.data_sets import TABLES, format_of, split_of
from counterturn.envs.data.splits import EVAL_PART, TaskList, held_out_split, split_by_content
from counterturn.envs.data.store import read_columns
from counterturn.envs.data.task_file import read_tasks

CHECKED_STEPS = 4


def choose_tasks(
    recipe: Recipe, envs: LocalEnvs, training: bool
) -> tuple[list[MixtureComponent], list[MixtureComponent]]:
    """Returns the tasks to train on and those to evaluate on.

    With `eval.data`, the evaluation takes all of its tasks unless it has splits of its own. Training then needs no
    holdout by hash, and leaves out every task that is also in `eval.data`.
    """
    if recipe.eval.data is None:
        return envs.shares(recipe.split, weighted=training), envs.shares(recipe.eval.split, weighted=False)
    data = recipe.env.options["data"]
    require(
        not (training and data and os.path.realpath(data) == os.path.realpath(recipe.eval.data)),
        f"eval.data and env.data are both {data}, so the evaluation would not be held out.",
    )
    has_own_splits = not recipe.eval.data.is_file() and not _is_hashed(envs, EVAL_PART)
    held_out = (envs.tasks(EVAL_PART, recipe.eval.split) if has_own_splits else ()) or _all_tasks(envs, EVAL_PART)
    everything = recipe.split == "train" and _is_hashed(envs, "")
    trained = _all_tasks(envs, "") if everything else envs.tasks("", recipe.split)
    if training and (train_ids := _identities(recipe, envs, "")) and (eval_ids := _identities(recipe, envs, EVAL_PART)):
        tested = {eval_ids[task] for task in held_out}
        trained = [task for task in trained if train_ids[task] not in tested]
    if not isinstance(held_out, TaskList):
        held_out = TaskList(held_out)
        held_out.identities = _identities(recipe, envs, EVAL_PART)
    components = MixtureComponent(trained), MixtureComponent(held_out, EVAL_PART, envs.firsts[EVAL_PART])
    return [components[0]] * bool(len(trained)), [components[1]] * bool(len(held_out))


def require_own_splits(recipe: Recipe, envs: LocalEnvs, paths: Collection[str]) -> None:
    """Refuses an environment that reads a folder's training and held-out files, and leaves the split to the default."""
    for part, environment in recipe.environments.items():
        keys = [value for key, value in environment.plugin.options.items() if isinstance(value, Path) or key == "data"]
        for folder in (Path(absolute(key)) for key in keys if environment.weight and isinstance(key, str | Path)):
            names = (path.relative_to(folder) for path in map(Path, paths) if folder in path.parents)
            splits = {split_of(name) for name in names if format_of(name) in TABLES}
            if "train" in splits and (held_out := held_out_split(splits)) and _has_default_split(envs, part):
                raise InputError(
                    f"{folder} has a {held_out} split, which {environment.plugin.name} would train on. "
                    "Give the environment a method tasks(self, split), which with read_tasks is "
                    "`return self.rows.split(split)`. "
                    f"Or name the training file in env.data, and the {held_out} file in eval.data."
                )


def has_trained_other_tasks(recipe: Recipe, components: Sequence[MixtureComponent], run: RunFolder) -> bool:
    """Returns whether a run's last saved steps trained on other tasks than `components` gives for those steps.

    This detects changed data in a run that has no `data.json`, because an earlier release began it.
    """
    done = run.checkpoints.last()
    steps = range(max(1, done - CHECKED_STEPS + 1), done + 1)
    planned = {request.id: request.task for step in steps for request in training_requests(recipe, components, step)}
    files = (path for path in run.episode_files() if run.step_of(path) in steps)
    rows = (row for path in files for row in read_columns(path, ["group", "task"]))
    return any(planned.get(row["group"], row["task"]) != row["task"] for row in rows)


def _all_tasks(envs: LocalEnvs, part: str) -> list[int]:
    return sorted({*envs.tasks(part, "train"), *envs.tasks(part, "test")})


def _is_hashed(envs: LocalEnvs, part: str) -> bool:
    """Returns whether an environment is known to hold tasks out by a hash, which `eval.data` makes unnecessary."""
    tasks = envs.tasks(part, "test")
    if isinstance(tasks, TaskList):
        return tasks.hashed
    return _has_default_split(envs, part)


def _has_default_split(envs: LocalEnvs, part: str) -> bool:
    tasks = envs.tasks(part, "test")
    default = split_by_content(range(envs.call(part, "task_count")), "test", 0.1)
    return not isinstance(tasks, TaskList) and list(tasks) == default


def _identities(recipe: Recipe, envs: LocalEnvs, part: str) -> Sequence[object]:
    """Returns what identifies each task: as the environment says, or else its row, if the data has one for each."""
    if isinstance(tasks := envs.tasks(part, "test"), TaskList):
        return tasks.identities
    if data := recipe.environments[part].plugin.options["data"]:
        with suppress(InputError):  # A user's environment may read a file that is no table.
            rows = read_tasks(data)
            return rows.split("test").identities if len(rows) == envs.call(part, "task_count") else ()
    return ()
