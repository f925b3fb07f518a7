"""Lays out a group's action tokens as its token sequences have them, with what the rollout recorded about each."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Turn

PerToken = Sequence[Tensor]
"""One tensor for each of a group's token sequences, with one row for each of that sequence's action tokens."""


class ActionTokens:
    """The action tokens of a group's turns, which its sequences score in order and `by_sequence` at a time.

    Each recorded value is read on first use, so turns that no sampler wrote need none. All tensors are on the CPU.
    """

    def __init__(self, turns: Sequence[Turn], by_sequence: list[int]) -> None:
        self._turns = turns
        self.by_sequence = by_sequence
        self.by_turn = [len(turn.action) for turn in turns]

    def to_sequences(self, values: Tensor) -> PerToken:
        """Splits `values` [tokens, ...] among the sequences."""
        return values.split_with_sizes(self.by_sequence)

    def to_turns(self, values: PerToken) -> list[Floats]:
        """Returns an array [tokens] for each turn, or no arrays if `values` is empty."""
        return [action.double().numpy() for action in torch.cat(list(values)).split(self.by_turn)] if values else []

    @property
    def starts(self) -> Tensor:
        """[turns]: the index of each turn's first token, which is scored from the state before the action."""
        return torch.tensor(np.cumsum([0, *self.by_turn[:-1]]))

    @cached_property
    def ids(self) -> PerToken:
        """The sampled tokens."""
        return self.to_sequences(torch.tensor([token for turn in self._turns for token in turn.action]))

    @cached_property
    def logprobs(self) -> PerToken:
        """The log-probabilities that the inference engine reported when it sampled."""
        return self.to_sequences(torch.tensor([value for turn in self._turns for value in turn.logprobs]))

    @cached_property
    def top_ids(self) -> PerToken:
        """[tokens, M]: the sampler's M likeliest tokens, which are recorded only for the `top_m` loss."""
        return self.to_sequences(torch.tensor([ids for turn in self._turns for ids in turn.top_ids]))

    @cached_property
    def top_logprobs(self) -> PerToken:
        """[tokens, M]: the sampler's log-probabilities of `top_ids`."""
        return self.to_sequences(torch.tensor([values for turn in self._turns for values in turn.top_logprobs]))

    @cached_property
    def versions(self) -> PerToken:
        """The version of the policy that began to sample each token's turn."""
        return self._repeated([turn.first_version for turn in self._turns])

    @cached_property
    def uses_tool(self) -> PerToken:
        """1 on the tokens of tool turns, and 0 on those of answer turns."""
        return self._repeated([turn.uses_tool for turn in self._turns])

    def _repeated(self, per_turn: Sequence[float]) -> PerToken:
        values = torch.tensor(per_turn, dtype=torch.float32)
        return self.to_sequences(values.repeat_interleave(torch.tensor(self.by_turn)))
