"""Converts a run's checkpoint into a model that any inference engine can load."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from counterturn.cluster.config.loader import BUILT_IN, Table, read_recipe, with_overrides
from counterturn.cluster.config.parse import parse_recipe
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.store.run_folder import RunFolder, is_run
from counterturn.envs.core.errors import require
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.training.export import export_checkpoint


def evaluated_table(name: str, overrides: Sequence[str], choice: str | None) -> Table:
    """Returns the table of the recipe to evaluate, with its overrides.

    `name` may be a run's folder. Its `model.path` is then the checkpoint that `choice` names, by default the last, or
    the final model of an `sft` run. The folder of an evaluation gives the recipe that it was played with.
    """
    built_in = choice is None and name in (path.stem for path in BUILT_IN.glob("*.toml"))
    if built_in or not is_run(Path(name)):
        require(choice is None, f"--checkpoint needs a run's folder in place of the recipe, and {name} is none.")
        return with_overrides(read_recipe(name), overrides)
    run = RunFolder(Path(name))
    table = run.usable(run.recipe())
    if run.command() == "eval":
        require(choice is None, f"--checkpoint needs a run's folder, and {name} holds an evaluation.")
        return with_overrides(table, overrides)
    table["model"]["path"] = str(_chosen(run, choice or "last") if run.command() == "train" else run.model)
    table["model"].pop("chat_template", None)  # An exported model holds it.
    return with_overrides(table, overrides)


def _chosen(run: RunFolder, choice: str) -> Path:
    """Returns the folder of the checkpoint that `choice` names: `last`, `best` or a step."""
    steps = run.checkpoints.steps()
    require(steps, f"{run.path} holds no checkpoint.")
    step = ({str(saved): saved for saved in steps} | {"last": steps[-1], "best": run.best()}).get(choice)
    require(step or choice != "best", f"No checkpoint in {run.path} was evaluated, so none is the best.")
    require(step, f"{run.path} holds no checkpoint {choice!r}. Choose from: last, best, {', '.join(map(str, steps))}.")
    return run.checkpoints.folder(step or 0)


@contextmanager
def as_model(recipe: Recipe, shared: bool) -> Iterator[Recipe]:
    """Yields the recipe with a temporary exported model if `model.path` is a run's checkpoint, and otherwise as it is.

    With `shared`, the model is written in the run's folder, which all nodes of a cluster can read.
    """
    folder = Path(recipe.model.path)
    run = RunFolder(folder.parent.parent)
    steps = [step for step in run.checkpoints.steps() if run.checkpoints.folder(step) == folder]
    if not (steps and is_run(run.path)):
        yield recipe
        return
    run.checkpoints.verify(steps[0])
    table = run.usable({key: value for key, value in run.recipe().items() if key in ("model", "learner", "rollout")})
    stored = parse_recipe(table)
    change = run.recorded_model().change(stored.model.path, stored.model.chat_template)
    require(not change, f"{change} Its checkpoints need it as it was.")
    options = PolicyOptions(lora_rank=stored.learner.lora_rank, lora_alpha=stored.learner.lora_alpha)
    with tempfile.TemporaryDirectory(prefix=".counterturn-", dir=run.path if shared else None) as path:
        export_checkpoint(folder, stored.model.path, options, Chat.load(stored.model), Path(path))
        yield replace(recipe, model=replace(recipe.model, path=path))
