"""Keeps the schedules of a run where they were when it is resumed with another number of steps."""

import logging
from dataclasses import replace

from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


def with_stored_schedule(recipe: Recipe, run: RunFolder) -> Recipe:
    """Returns the recipe with the `schedule_steps` that the run in the folder began with, unless it sets its own."""
    if recipe.schedule_steps or not run.checkpoints.last():
        return recipe
    stored = run.recipe()
    length = stored.get("schedule_steps", stored["steps"])
    if recipe.steps > length and recipe.learner.schedule != "constant":
        logger.info(
            f"The learning rate's schedule ends at step {length}, and later steps train at a rate near 0. "
            f"Set schedule_steps={recipe.steps} to stretch the schedule, which raises the rate again."
        )
    return recipe if length == recipe.steps else replace(recipe, schedule_steps=length)
