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
    recipe: Recipe, stage: LocalEnvs, training: bool
) -> tuple[list[MixtureComponent], list[MixtureComponent]]:
    """Returns the tasks to train on and those to evaluate on.

    With `eval.data`, the evaluation takes all of its tasks unless it has splits of its own. Training then needs no
    holdout by hash, and leaves out every task that is also in `eval.data`.
    """
    if recipe.eval.data is None:
        return stage.shares(recipe.split, weighted=training), stage.shares(recipe.eval.split, weighted=False)
    data = recipe.env.options["data"]
    require(
        not (training and data and os.path.realpath(data) == os.path.realpath(recipe.eval.data)),
        f"eval.data and env.data are both {data}, so the evaluation would not be held out.",
    )
    has_own_splits = not recipe.eval.data.is_file() and not _is_hashed(stage, EVAL_PART)
    held_out = (stage.tasks(EVAL_PART, recipe.eval.split) if has_own_splits else ()) or _all_tasks(stage, EVAL_PART)
    everything = recipe.split == "train" and _is_hashed(stage, "")
    trained = _all_tasks(stage, "") if everything else stage.tasks("", recipe.split)
    if training and (ours := _identities(recipe, stage, "")) and (theirs := _identities(recipe, stage, EVAL_PART)):
        tested = {theirs[task] for task in held_out}
        trained = [task for task in trained if ours[task] not in tested]
    if not isinstance(held_out, TaskList):
        held_out = TaskList(held_out)
        held_out.identities = _identities(recipe, stage, EVAL_PART)
    shares = MixtureComponent(trained), MixtureComponent(held_out, EVAL_PART, stage.firsts[EVAL_PART])
    return [shares[0]] * bool(len(trained)), [shares[1]] * bool(len(held_out))


def require_own_splits(recipe: Recipe, stage: LocalEnvs, paths: Collection[str]) -> None:
    """Refuses an environment that reads a folder's training and held-out files, and leaves the split to the default."""
    for part, own in recipe.environments.items():
        keys = [value for key, value in own.plugin.options.items() if isinstance(value, Path) or key == "data"]
        for folder in (Path(absolute(key)) for key in keys if own.weight and isinstance(key, str | Path)):
            names = (path.relative_to(folder) for path in map(Path, paths) if folder in path.parents)
            splits = {split_of(name) for name in names if format_of(name) in TABLES}
            if "train" in splits and (held_out := held_out_split(splits)) and _has_default_split(stage, part):
                raise InputError(
                    f"{folder} has a {held_out} split, which {own.plugin.name} would train on. Give the environment a "
                    "method tasks(self, split), which with read_tasks is `return self.rows.split(split)`. Or name "
                    f"the training file in env.data, and the {held_out} file in eval.data."
                )


def has_trained_other_tasks(recipe: Recipe, shares: Sequence[MixtureComponent], run: RunFolder) -> bool:
    """Returns whether the episodes of a run's last saved steps are of other tasks than `shares` gives for those steps.

    This ties a run that has no record of its data, since an earlier release began it.
    """
    done = run.checkpoints.last()
    steps = range(max(1, done - CHECKED_STEPS + 1), done + 1)
    planned = {order.id: order.task for step in steps for order in training_requests(recipe, shares, step)}
    files = (path for path in run.episode_files() if run.step_of(path) in steps)
    rows = (row for path in files for row in read_columns(path, ["group", "task"]))
    return any(planned.get(row["group"], row["task"]) != row["task"] for row in rows)


def _all_tasks(stage: LocalEnvs, part: str) -> list[int]:
    return sorted({*stage.tasks(part, "train"), *stage.tasks(part, "test")})


def _is_hashed(stage: LocalEnvs, part: str) -> bool:
    """Whether an environment's holdout is known to be a hash's, which `eval.data` makes needless."""
    tasks = stage.tasks(part, "test")
    if isinstance(tasks, TaskList):
        return tasks.hashed
    return _has_default_split(stage, part)


def _has_default_split(stage: LocalEnvs, part: str) -> bool:
    tasks = stage.tasks(part, "test")
    default = split_by_content(range(stage.call(part, "task_count")), "test", 0.1)
    return not isinstance(tasks, TaskList) and list(tasks) == default


def _identities(recipe: Recipe, stage: LocalEnvs, part: str) -> Sequence[object]:
    """Returns what identifies each task: as the environment says, or else its row, if the data has one for each."""
    if isinstance(tasks := stage.tasks(part, "test"), TaskList):
        return tasks.identities
    if data := recipe.environments[part].plugin.options["data"]:
        with suppress(InputError):  # A user's environment may read a file that is no table.
            rows = read_tasks(data)
            return rows.split("test").identities if len(rows) == stage.call(part, "task_count") else ()
    return ()
