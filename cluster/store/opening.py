"""Opens a run's folder for training, and refuses to resume a run with other settings or another model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import tomli_w

from counterturn.cluster.config.loader import Table
from counterturn.cluster.config.parse import parse_recipe, recipe_table
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.config.validation import differences, flatten
from counterturn.cluster.store.atomic import write_file
from counterturn.cluster.store.earlier_defaults import DEFAULTS, with_values
from counterturn.cluster.store.job_code import rebase_paths
from counterturn.cluster.store.run_folder import DOWNLOAD, FORMAT, LOG_FILE, RunFolder, is_run
from counterturn.envs.core.errors import InputError, require

PACKAGES = ("counterturn", "torch", "transformers", "ray", "vllm")
MAY_CHANGE = (
    *("steps", "schedule_steps", "deadline", "learner.ranks", "learner.context_parallel", "learner.token_budget"),
    *("rollout.replicas", "rollout.workers", "rollout.sandboxes", "rollout.max_queue_bytes"),
    *("rollout.step_deadline", "rollout.max_failed_share", "rollout.max_forfeited_share"),
    *("rollout.tensor_parallel", "rollout.share_gpu", "rollout.gpu_memory", "rollout.frozen_replicas"),
    *("rollout.scorers", "rollout.scorer_gpus"),
    *("learner.activation_checkpointing", "learner.cpu_offload", "learner.compile"),
    *("checkpoint.*", "cluster.*", "metrics.*", "rollout.recycle", "env.python", "env.parts.*.python"),
    *(f"env.{part}{key}" for part in ("", "parts.*.") for key in ("reward_timeout", "reward_processes")),
    *(
        f"{section}.*.{key}"
        for section in ("llm", "eval.llm")
        for key in ("url", "key", "replicas", "tensor_parallel", "concurrency", "deadline", "retries", "budget")
    ),
)
"""The recipe keys that may change when a run is resumed."""
FIRST_FILES = {".lock", ".recipe.toml", "recipe.toml", ".run.json", DOWNLOAD}
"""The files that a trainer may leave if it is killed before it has written `run.json`."""

Command = Literal["train", "sft"]


def require_fit(run: RunFolder, recipe: Recipe, command: Command, shipped: Path | None = None) -> None:
    """Raises `InputError` unless the folder is new, empty, or holds an earlier part of this same run.

    `shipped` is the folder of the files that were uploaded with a cluster job.
    """
    if not is_run(run.path):
        names = {path.name for path in run.path.iterdir()} - {LOG_FILE} if run.path.is_dir() else {run.path.name}
        others = names and not (".lock" in names and names <= FIRST_FILES)
        require(
            not (run.path.exists() and others),
            f"{run.path} exists and is not a run's folder. Choose another --out.",
        )
        return
    require(
        run.command() != command or run.checkpoints.last() or not run.model.exists(),
        f"{run.path} already holds a model, and no checkpoint to go on from. Choose another --out.",
    )
    require_same_run(run, recipe, command, shipped)


def require_same_run(run: RunFolder, recipe: Recipe, command: Command, shipped: Path | None = None) -> None:
    """Raises `InputError` unless the folder's run was made by this command and, if it has begun, this recipe."""
    made_by = run.command()
    done = run.saved_step()
    require(made_by == command, f"{run.path} holds a run of `counterturn {made_by}`. Choose another --out.")
    if not run.has_begun():
        return
    stored = with_values(run.usable(run.recipe()), run.earlier_values(flatten(recipe_table(recipe))))
    if recipe.model.path.startswith(f"{stored['model']['path']}@"):  # An earlier release stored no commit.
        stored["model"]["path"] = recipe.model.path
    for name, part in recipe.environments.items():  # Reading a recipe may run its interpreter, which may have gone.
        if part.plugin.python:
            (stored["env"].get("parts", {}).get(name, {}) if name else stored["env"])["python"] = part.plugin.python
    earlier = parse_recipe(stored)
    before = flatten(recipe_table(earlier)) | {"the order of env.parts": list(earlier.parts)}
    now = flatten(_table(run, recipe, shipped)) | {"the order of env.parts": list(recipe.parts)}
    changed = differences(before, now, MAY_CHANGE)
    require(
        not changed,
        f"{run.path} holds a run with other settings: {changed}. Resume it with its own, or choose another --out.",
    )
    require(recipe.steps >= done, f"{run.path} has already trained {done} steps, more than steps={recipe.steps}.")


@contextmanager
def opened(run: RunFolder, recipe: Recipe, command: Command, shipped: Path | None = None) -> Iterator[None]:
    """Locks the folder, stores the recipe, and drops what was written after the last checkpoint."""
    require_fit(run, recipe, command, shipped)
    with run.locked():
        if done := run.checkpoints.last():
            run.checkpoints.verify(done)
        defaults = run.header().get("defaults", 1) if run.has_begun() else DEFAULTS
        run.starting_model = run.recorded_model()
        if not (command == "sft" and recipe.sft.scratch) and (
            change := run.starting_model.change(recipe.model.path, recipe.model.chat_template)
        ):
            raise InputError(f"{change} Put it back, or choose another --out.")
        run.teacher = run.recorded_model("teacher_files")
        if command == "train" and (teacher := recipe.credit_pipeline.teacher):
            require(not (change := run.teacher.change(teacher)), f"{change} Put it back, or choose another --out.")
        table = _table(run, recipe, shipped)
        write_file(run.path / "recipe.toml", tomli_w.dumps(table))
        header: dict[str, Any] = {"format": FORMAT, "command": command, "packages": package_versions()}
        header |= {"defaults": defaults, "model_files": run.starting_model.checksums}
        header |= {"teacher_files": run.teacher.checksums} if run.teacher.checksums else {}
        if run.has_begun() and (learner := run.header().get("learner")):
            header["learner"] = learner
        run.write_header(header)
        if shipped and table != recipe_table(recipe):
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(shipped, run.path / "code", ignore=skipped, dirs_exist_ok=True)
        run.rewind()
        yield


def _table(run: RunFolder, recipe: Recipe, shipped: Path | None) -> Table:
    """Returns the recipe's table to store, with the paths of a job's uploaded files moved into `code/`."""
    table: Table = rebase_paths(recipe_table(recipe), shipped, run.path / "code") if shipped else recipe_table(recipe)
    return table


def package_versions() -> dict[str, str]:
    """Returns the versions of the main packages that are installed."""
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
