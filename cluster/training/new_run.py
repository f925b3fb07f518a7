"""Fits a new run's learning rate to its model, and checks its group size against its credit method."""

import logging
from dataclasses import replace

from counterturn.cluster.config.schema import Recipe
from counterturn.envs.core.errors import require
from counterturn.learner.model.loading import load_config

logger = logging.getLogger(__name__)

TINY_WIDTH = 256
RATE_BY_WIDTH = 0.005
"""The learning rate times the model's hidden size, which is about how far Adam moves a layer's output. This value gives
a rate of 9e-6 at 135M parameters and 1e-6 at 8B.
"""
FASTER = 10
"""The factor by which the usual rate is higher with LoRA, and again in supervised training."""
GROUP_METHODS = {"grpo", "dr_grpo", "rloo", "length_penalty", "ragen", "belief"}
"""These give credit only by comparing the episodes of a group."""


def with_fitted_rate(recipe: Recipe, supervised: bool = False) -> Recipe:
    """Returns the recipe with a learning rate for its model's size.

    It changes only a recipe that sets `learner.tiny_lr` and not `learner.lr`, and only if the model is not tiny.
    """
    learner = recipe.learner
    if learner.tiny_lr is None or (width := load_config(recipe.model.path).hidden_size) <= TINY_WIDTH:
        return recipe
    rate = RATE_BY_WIDTH / width * (FASTER if learner.lora else 1) * (FASTER if supervised else 1)
    rate = min(learner.tiny_lr, float(f"{rate:.0e}"))
    logger.info(f"The recipe has a rate only for a tiny model, so this one trains with learner.lr={rate}.")
    return replace(recipe, learner=replace(learner, lr=rate, tiny_lr=None))


def require_comparison(recipe: Recipe) -> None:
    """Refuses groups of one episode where the method would then give every turn an advantage of 0."""
    names = [plugin.name for plugin in recipe.methods.values()]
    require(
        recipe.rollout.group_size > 1 or not GROUP_METHODS.issuperset(names),
        f"{','.join(names)} compares the episodes of a task with each other, so with rollout.group_size=1 every "
        "advantage is 0 and nothing is learned. Set it to 2 or more.",
    )
