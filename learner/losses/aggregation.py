"""Turns the losses of tokens into the loss of a mini-batch.

A mini-batch spans micro-batches and ranks, so no mean is taken over any one tensor. Each micro-batch contributes a
`summed_loss`, which is divided by the `loss_counts` of the whole mini-batch.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from counterturn.envs.core.episode import Episode
from counterturn.learner.losses.policy import Tokens
from counterturn.learner.options.loss import LossOptions


def summed_loss(options: LossOptions, losses: Tensor, tokens: Tokens) -> Tensor:
    """Sums `losses` [tokens] to a scalar. Under GSPO without a normalizer, each sequence contributes its mean."""
    return (losses if options.normalizer or tokens.sequence_length is None else losses / tokens.sequence_length).sum()


def loss_counts(options: LossOptions, episodes: Sequence[Episode]) -> Counter[str]:
    """Returns what these episodes add to the denominators of their mini-batch's loss.

    `all` counts tokens, or sequences under GSPO, or `options.normalizer` for each episode. If tool turns and answer
    turns are weighted, `tool` and `answer` are its two parts.
    """
    counts: Counter[str] = Counter()
    if options.normalizer:
        counts["all"] = options.normalizer * len(episodes)  # type: ignore[assignment]
    else:
        lengths = sequence_lengths(options, episodes)
        counts["all"] = len(lengths) if options.ratio else sum(lengths)
    if options.tool_weight is not None:
        for turn in (turn for episode in episodes for turn in episode.turns):
            counts["tool" if turn.uses_tool else "answer"] += 1 if options.ratio else len(turn.action)
    return counts


def weigh_turn_kinds(options: LossOptions, losses: Tensor, uses_tool: Tensor, counts: Counter[str]) -> Tensor:
    """Scales `losses` [tokens] by the kind of their turn, if `options.tool_weight` is set.

    A division by `counts["all"]` then gives the weighted sum of the tool turns' mean and the answer turns' mean.
    """
    if options.tool_weight is None or options.answer_weight is None:
        return losses
    tool = options.tool_weight / max(1, counts["tool"])
    answer = options.answer_weight / max(1, counts["answer"])
    return losses * counts["all"] * torch.where(uses_tool > 0, tool, answer)


def sequence_lengths(options: LossOptions, episodes: Sequence[Episode]) -> list[int]:
    """Returns the number of action tokens in each turn if `options.ratio` is `turn`, or else in each episode."""
    by_episode = [[len(turn.action) for turn in episode.turns] for episode in episodes]
    return [length for turns in by_episode for length in (turns if options.ratio == "turn" else [sum(turns)]) if length]


class SequenceRatios:
    """Sums the log-ratios of one group's tokens over GSPO's sequences, which are its episodes or its turns.

    The log-ratios arrive in parts, one for each `TokenSequence` of the group, and an episode whose history was
    rewritten has several parts. `lengths` and `part_lengths` divide the same action tokens, in the same order.
    """

    def __init__(self, lengths: list[int], part_lengths: list[int]) -> None:
        self._lengths = torch.tensor(lengths)
        self._owners = torch.repeat_interleave(self._lengths).split_with_sizes(part_lengths)
        """For each part, the index of each token's sequence."""
        self._sums = torch.zeros(len(lengths), dtype=torch.float64)
        self._added: set[int] = set()

    def incomplete(self) -> list[int]:
        """Returns the indices of the parts that share a sequence with another part."""
        neighbours = enumerate(pairwise(self._owners))
        return sorted({part for i, (first, second) in neighbours if first[-1] == second[0] for part in (i, i + 1)})

    def add(self, part: int, log_ratios: Tensor) -> None:
        """Adds a part's `log_ratios` [tokens]. Only the first call for each part counts."""
        if part not in self._added:
            self._added.add(part)
            self._sums.index_add_(0, self._owners[part], log_ratios.double())

    def of(self, part: int) -> tuple[Tensor, Tensor]:
        """Returns, as [tokens] of the part, the mean log-ratio and the length of each token's sequence."""
        owners = self._owners[part]
        return (self._sums[owners] / self._lengths[owners]).float(), self._lengths[owners]
