"""Lets the same command resume a run: it restores what the run began with, and reports where a stopped run resumes."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from counterturn.cluster.config.parse import parse_recipe, recipe_table
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.config.validation import flatten
from counterturn.cluster.planning.hub_data import with_pinned_data
from counterturn.cluster.signals import Stopped, stoppable
from counterturn.cluster.store.earlier_defaults import with_values
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.new_run import require_comparison, with_fitted_rate
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.files import pinned, split_revision

logger = logging.getLogger(__name__)


def with_run_settings(recipe: Recipe, run: RunFolder, supervised: bool = False) -> Recipe:
    """Returns the recipe with the defaults, learning rate and Hub commit that the run began with.

    A new run gets today's defaults, a learning rate that fits its model, and the model's current commit.
    """
    recipe = with_pinned_data(recipe, run, supervised)
    if supervised and recipe.sft.scratch:
        return recipe
    if not run.has_begun():
        if not supervised:
            require_comparison(recipe)
        return with_fitted_rate(with_pinned_model(recipe), supervised)
    stored = run.recipe()
    if split_revision(path := str(stored["model"]["path"]))[0] == recipe.model.path:
        recipe = replace(recipe, model=replace(recipe.model, path=path))
    if (template := stored["model"].get("chat_template")) and split_revision(template)[0] == recipe.model.chat_template:
        recipe = replace(recipe, model=replace(recipe.model, chat_template=str(template)))
    if stored["learner"]["lr"] != recipe.learner.lr:  # An earlier release gave a wide model the tiny model's rate.
        recipe = with_fitted_rate(recipe, supervised)
    if (usable := run.usable(table := recipe_table(recipe))) != table:
        ignored = ", ".join(sorted(flatten(table).keys() - flatten(usable).keys()))
        logger.info(f"The chat template never reads {ignored}, so {run.path.name} goes on without.")
        recipe = parse_recipe(usable)
    now = flatten(recipe_table(recipe))
    if kept := {key: value for key, value in run.earlier_values(now).items() if now.get(key) != value}:
        listed = ", ".join(f"{key}={value}" for key, value in kept.items())
        logger.info(f"{run.path.name} began under earlier defaults, and keeps them: {listed}.")
        recipe = parse_recipe(with_values(recipe_table(recipe), kept))
    return with_pinned_model(recipe)


def with_pinned_model(recipe: Recipe) -> Recipe:
    """Returns the recipe with its Hub model named by a commit, so that every actor loads the same files."""
    path, template = recipe.model.path, recipe.model.chat_template
    return replace(recipe, model=replace(recipe.model, path=pinned(path), chat_template=template and pinned(template)))


@contextmanager
def handling_stops(run: RunFolder) -> Iterator[None]:
    """Handles a stop signal or a full disk during the block.

    A stop logs where the run will resume, and exits with the signal's code. A full disk becomes a `RunError`.
    """
    with stoppable() as request:
        try:
            yield
        except Stopped:
            logger.info(f"Stopped after step {run.saved_step()}. The same command goes on from there.")
            raise request.exit() from None
        except OSError as error:
            code = getattr(error, "cause", error).errno  # Ray's wrapper of an actor's error has no errno.
            if code not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RunError(f"Cannot write to {run.path}: {os.strerror(code)}. The last checkpoint is whole.") from error
