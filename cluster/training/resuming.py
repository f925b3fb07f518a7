"""Lets the same command resume a run: it restores what the run began with, and reports where a stopped run resumes."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from counterturn.cluster.config.loader import Table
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
            recipe = _with_pinned_teacher(recipe, {})
        return with_fitted_rate(with_pinned_model(recipe), supervised)
    stored = run.recipe()
    if not supervised:
        recipe = _with_pinned_teacher(recipe, stored.get("credit", {}))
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


def _with_pinned_teacher(recipe: Recipe, stored: Table) -> Recipe:
    """Returns the recipe with a commit in the key that names a teacher on the Hub.

    It is the commit in `stored`, which is the `credit` section that the run began with, or else the current one.
    """
    if not (teacher := recipe.credit_pipeline.teacher):
        return recipe

    def value_of(section: str, key: str, value: object) -> object:
        if value != teacher:
            return value
        earlier = str(stored.get(section, {}).get(key))
        return earlier if split_revision(earlier)[0] == teacher else pinned(teacher)

    methods = {
        section: replace(plugin, options={key: value_of(section, key, value) for key, value in plugin.options.items()})
        for section, plugin in recipe.methods.items()
    }
    return replace(recipe, methods=methods)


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
