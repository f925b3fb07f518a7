"""Describes the most work that a recipe can give a learner rank."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.credit.core.protocol import Method
from counterturn.learner.model.blocks.checkpointing import Recomputed
from counterturn.learner.model.loading import forward_path
from counterturn.learner.options.learner import LearnerOptions

SMALLEST_BUDGET = 1024
"""No token budget below this is chosen or proposed."""


@dataclass(frozen=True, kw_only=True)
class RankWork:
    """Everything but the model that decides the memory of a learner rank."""

    options: LearnerOptions
    device: str
    dtype: torch.dtype
    longest: int
    """The tokens of the longest episode."""
    probes: bool = False
    reference: bool = False
    may_shard: bool = True
    """Whether FSDP is to be had, as it is not in `sft`."""
    attention: str = "tree"
    """`tree`, or on the flat path the model's own implementation, such as `sdpa` or `eager`."""
    teacher: ModelSizes | None = None
    """A second model that scores the episodes, without gradient."""
    fused: bool = False
    recomputed: Recomputed | None = None
    """By default it is everything, unless the options turn checkpointing off."""
    alive: int | None = None
    """A number of `tokens` below the most that the budget and the longest episode allow."""

    @property
    def budget(self) -> int:
        """The token budget. One that is still to be chosen counts as the smallest."""
        return self.options.token_budget or SMALLEST_BUDGET

    @property
    def tokens(self) -> int:
        """The most tokens whose activations are alive at once: those of a pass, or of a walk's open passes."""
        beside_path = self.budget // 4 if self.attention == "tree" else 0
        return self.alive or max(self.budget, self.longest + beside_path)

    def with_options(self, **options: Any) -> Self:
        """Returns the same work under other settings."""
        return replace(self, options=replace(self.options, **options))

    @classmethod
    def of(cls, recipe: Recipe, device: str, max_context: int) -> Self:
        """Returns the most work that an RL run of the recipe can give a rank."""
        methods = recipe.credit_pipeline.methods.values()
        path = forward_path(recipe.model.path)
        return cls(
            options=recipe.learner,
            device=device,
            dtype=recipe.model.compute_dtype(device),
            longest=max_context,
            probes=any(type(method).probes is not Method.probes for method in methods),
            reference=bool(recipe.loss.kl),
            attention="tree" if path.tree else path.attention,
            teacher=ModelSizes.of(teacher) if (teacher := recipe.credit_pipeline.teacher) else None,
            fused=recipe.learner.compiles(device, path.tree),
        )
