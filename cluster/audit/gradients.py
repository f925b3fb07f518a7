"""Computes the policy gradients that advantages give on an audit's episodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from counterturn.cluster.evaluation.gradient_sample import GradientSample
from counterturn.cluster.evaluation.offline_credit import LogprobModel
from counterturn.credit.audit.gradient import Gradients, Yardsticks
from counterturn.credit.audit.worth import Turns
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.records import Credit
from counterturn.credit.core.standardize import Floats
from counterturn.credit.core.summing import on_tokens
from counterturn.envs.core.episode import Group
from counterturn.learner.training.group_batch import GroupBatch

BATCHES = 16
"""The groups are dealt into at most this many batches, each of which keeps one gradient for each method."""


class EpisodeGradients:
    """Gives the audit's gradient measures for credit on one set of groups. A training step has `groups_per_step`."""

    def __init__(
        self, groups: Sequence[Group], turns: Turns, reader: LogprobModel, sample: GradientSample, groups_per_step: int
    ) -> None:
        self._groups = [GroupBatch(group, reader.chat, CreditPipeline({})) for group in groups]
        self._turns = turns
        self._sample = sample
        self._count = min(BATCHES, len(groups))
        self._batches_per_step = groups_per_step * self._count / len(groups)

    def of_credit(self, credits: Sequence[Credit]) -> dict[str, Any]:
        """Returns the measures of a method, given its credit for each group."""
        pairs = zip(credits, self._groups, strict=True)
        return self._measure([on_tokens(credit, group.tokens.by_turn) for credit, group in pairs])

    def of_turns(self, advantage: Floats) -> dict[str, Any]:
        """Returns the measures of advantages [turns] that are given for all the groups together."""
        return self._measure(self._on_tokens(advantage))

    def ceiling(self) -> dict[str, Any]:
        """Returns the measures of true worth."""
        return self._yardsticks.ceiling()

    @cached_property
    def _known(self) -> list[tuple[list[Floats], Gradients]]:
        """The advantages and the gradients of GRPO, and then of each set of forks."""
        turns = self._turns
        advantages = map(self._on_tokens, (turns.standard_reward, turns.worth, turns.second_worth, turns.control))
        return [(each, self._gradients(each)) for each in advantages]

    @cached_property
    def _yardsticks(self) -> Yardsticks:
        grpo, *worths = (gradients for _, gradients in self._known)
        return Yardsticks(grpo, worths, self._batches_per_step)

    def _measure(self, advantages: list[Floats]) -> dict[str, Any]:
        for known, gradients in self._known:
            if all(map(np.array_equal, advantages, known)):
                return self._yardsticks.measure(gradients)
        return self._yardsticks.measure(self._gradients(advantages))

    def _on_tokens(self, advantage: Floats) -> list[Floats]:
        """Returns each group's advantages [tokens]. Its trained branches, which come last, get 0."""
        by_group = np.split(advantage, np.cumsum(np.bincount(self._turns.group))[:-1])
        return [
            np.repeat(np.pad(values, (0, len(group.turns) - len(values))), group.tokens.by_turn)
            for values, group in zip(by_group, self._groups, strict=True)
        ]

    def _gradients(self, advantages: list[Floats]) -> Gradients:
        """Returns each batch's gradient, as the mean over its groups, since the batches may differ by one group."""
        rows = []
        for first in range(self._count):
            members = list(zip(self._groups[first :: self._count], advantages[first :: self._count], strict=True))
            each = (
                self._sample.of(group.sequences, group.tokens.to_sequences(torch.from_numpy(values).float()))
                for group, values in members
            )
            rows.append(sum(each) / np.float32(len(members)))
        return np.array(rows)
