"""Holds one group on its way through a training step: its token sequences, its credit and the inputs of its loss."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from counterturn.credit.combine import CreditPipeline, ScoredByMethod, Sums
from counterturn.credit.core.records import Credit
from counterturn.credit.core.standardize import Floats
from counterturn.credit.core.summing import on_tokens
from counterturn.credit.core.trained import is_scored, trained_group, with_trained_branches
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import RunError, require
from counterturn.learner.chat.observations import observation_sequences
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.losses.action_tokens import ActionTokens, PerToken
from counterturn.learner.losses.aggregation import SequenceRatios, loss_counts, sequence_lengths
from counterturn.learner.model.aux_heads import head_readings
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.routes import share_routes
from counterturn.learner.training.sequences import action_sequences, with_images, with_masks
from counterturn.learner.training.teacher import NO_IMAGES
from counterturn.learner.tree.prefix_tree import TokenSequence, count_nodes

TOKENS_PER_STATE = 128
"""A recurrent model keeps a state for each probe, which takes about as much memory as this many tokens."""


class GroupBatch:
    """One group as the learner sees it: token sequences to train on, probes to score, and then its credit.

    Failed episodes are left out, and so are untrained turns, except as the context of trained ones. Each action token
    of the others is scored in exactly one sequence, and in the order of the turns. A trained branch is an episode too.

    What only the loss needs is computed on first use, so a caller that wants only credit needs no `loss` options and
    no log-probabilities from a sampler. All tensors are on the CPU.
    """

    def __init__(
        self,
        group: Group,
        chat: Chat,
        methods: CreditPipeline,
        loss: LossOptions | None = None,
        recurrent: bool = False,
        flat: bool = False,
    ) -> None:
        self._recorded = with_trained_branches(group)
        self._chat = chat
        self._methods = methods
        self._loss = loss or LossOptions()
        self._recurrent = recurrent
        self.flat = flat
        """Whether the model computes each sequence by itself, with no prefix shared."""
        self.group = trained_group(self._recorded)
        self.turns = [turn for episode in self.group.episodes for turn in episode.turns]
        require(not (methods.teacher and any(turn.images for turn in self.turns)), NO_IMAGES)
        self._episodes = episodes = list(map(chat.with_image_ids, self.group.episodes))
        self.sequences = with_images(action_sequences(episodes), episodes, chat)
        """The token sequences to train on. An episode has one, unless its history was rewritten."""
        self._probes_by_method = methods.probes(self.group)
        probes = [probe for asked in self._probes_by_method.values() for probe in asked]
        self.probes = with_images(chat.probes(replace(group, episodes=episodes), probes), episodes, chat)
        """The token sequences whose log-probabilities the credit methods ask for. They are never trained on."""
        self.sequences, self.probes = with_masks(self.sequences, self.probes, probes, episodes, chat)
        self.tokens = ActionTokens(self.turns, [len(sequence.scored) for sequence in self.sequences])
        self._head_labels: dict[str, Tensor] = {}

        self.teacher_logprobs: PerToken = ()
        """The teacher's log-probabilities at temperature 1, which the owner sets before the group is scored."""
        self.scored: ScoredByMethod = {}
        self.credit: Credit | None = None
        self.old_logprobs: PerToken = ()
        """Log-probabilities at the sampling temperature, under the weights that the step began with."""
        self.reference_logprobs: PerToken = ()
        self.advantages: PerToken = ()

    def routed_episodes(self) -> list[Episode]:
        """Returns the episodes that record their experts, with every turn, since a trained one may follow any."""
        scored = filter(is_scored, self._recorded.episodes)
        return [self._chat.with_image_ids(episode) for episode in scored if any(turn.routes for turn in episode.turns)]

    def read_head_labels(self) -> None:
        """Asks each method that has an auxiliary head for its labels, [turns, slots]. Only training needs them."""
        for name, head in self._methods.heads.items():
            if name == self._methods.valuing:  # Its targets come with the credit.
                self._head_labels[name] = torch.full((len(self.turns), 1), torch.nan)
                continue
            labels = np.asarray(self._methods.methods[name].head_labels(self.group))
            classes = head.classes
            if labels.shape != (len(self.turns), len(classes)) or ((labels < -1) | (labels >= classes)).any():
                raise RunError(
                    f"The method {name} must give each of the {len(self.turns)} turns one label for each slot, "
                    f"from -1 to below {list(classes)}."
                )
            self._head_labels[name] = torch.from_numpy(np.where(labels < 0, np.nan, labels)).float()

    @property
    def needs_logprobs(self) -> bool:
        """Whether its credit depends on the policy's log-probabilities."""
        return bool(self.probes or self._methods.teacher)

    def take_logprobs(
        self, actions: Sequence[Tensor], probes: Sequence[Tensor], heads: Mapping[str, Floats] | None = None
    ) -> None:
        """Sets `scored`, which is the input of the credit methods.

        `actions` and `probes` hold log-probabilities at temperature 1: one tensor [scored tokens] for each of
        `self.sequences` and of `self.probes`. `heads` holds each auxiliary head's reading for each turn.
        """
        answers = [probe.double().numpy() for probe in probes]
        self.scored = self._methods.scored(
            self.group,
            self._probes_by_method,
            self.tokens.to_turns(actions),
            answers,
            heads,
            self.tokens.to_turns(self.teacher_logprobs),
        )

    def take_scores(self, actions: Sequence[Scores], probes: Sequence[Scores]) -> None:
        """Sets `scored` and `old_logprobs` from a forward pass under the step's starting weights.

        A group needs no scores for its credit unless it `needs_logprobs`, or a method has a head.
        """
        readings = {}
        if self._methods.heads:
            logits = torch.cat([scores.heads for scores in actions])[self.tokens.starts]
            readings = head_readings(self._methods.heads, logits, self._turn_labels)
        self.take_logprobs(
            [scores.untempered for scores in actions],
            [scores.untempered for scores in probes],
            {name: reading.double().numpy() for name, reading in readings.items()},
        )
        self.old_logprobs = [scores.logprobs for scores in actions]

    def assign_credit(self, ranks: Sequence[Sums] = ()) -> Credit:
        """Runs the credit methods on `scored`, sets `credit` and `advantages`, and returns the former.

        `ranks` holds every rank's `measure_scored`, if a method requires `scored_batch`.
        """
        self.credit = credit = self._methods.credit_of(self.scored, ranks)
        self.advantages = self.tokens.to_sequences(torch.from_numpy(on_tokens(credit, self.tokens.by_turn)).float())
        if self._methods.valuing:
            self._head_labels[self._methods.valuing] = torch.tensor(credit.value_targets, dtype=torch.float32)[:, None]
        return credit

    @cached_property
    def observed(self) -> list[TokenSequence]:
        """The token sequences that score the observations, if the loss has a term for them."""
        return observation_sequences(self._episodes, self.sequences, self._chat) if self._loss.observation else []

    @cached_property
    def trained(self) -> list[TokenSequence]:
        """All token sequences that have a loss: `sequences`, and then `observed`."""
        return self.sequences + self.observed

    @cached_property
    def size(self) -> int:
        """The group's share of a token budget: the tokens of the larger of its training pass and its probe pass."""
        if self.flat:  # Nothing is shared, and probes run one at a time without gradient.
            return sum(len(sequence.ids) - 1 for sequence in self.trained)
        trained = count_nodes(self.sequences)
        probed = count_nodes(self.sequences + self.probes) - trained
        return max(trained, probed) + self._recurrent * TOKENS_PER_STATE * len(self.probes)

    @cached_property
    def counts(self) -> Counter[str]:
        """What the group adds to its mini-batch's denominators: `loss_counts`, labelled turns and observed tokens."""
        counts = loss_counts(self._loss, self.group.episodes)
        for name, labels in self._head_labels.items():
            labelled = int((~labels.isnan()).any(1).sum())
            counts[f"head/{name}"] = len(labels) if name == self._methods.valuing else labelled
        counts["observed"] = sum(len(sequence.scored) for sequence in self.observed)
        return counts

    @cached_property
    def ratios(self) -> SequenceRatios:
        """The running sums behind GSPO's ratio for each episode or turn."""
        return SequenceRatios(sequence_lengths(self._loss, self.group.episodes), self.tokens.by_sequence)

    @cached_property
    def top_ids(self) -> PerToken:
        """[tokens, M]: the sampler's M likeliest tokens for each of `trained`, with zeros for the observations."""
        top = self.tokens.top_ids
        return [*top, *(top[0].new_zeros(len(each.scored), top[0].shape[1]) for each in self.observed)]

    @cached_property
    def head_labels(self) -> PerToken:
        """[tokens, slots]: a turn's labels at its first token, and NaN at all others."""
        labels = torch.full((sum(self.tokens.by_turn), self._turn_labels.shape[1]), torch.nan)
        return self.tokens.to_sequences(labels.index_copy_(0, self.tokens.starts, self._turn_labels))

    @property
    def _turn_labels(self) -> Tensor:
        return torch.cat(list(self._head_labels.values()), 1)


def attach_routes(batches: Sequence[GroupBatch]) -> None:
    """Gives the groups' sequences and probes the experts that the sampler chose, if the episodes record any."""
    batches = sorted(batches, key=lambda batch: batch.group.id)
    episodes = [episode for batch in batches for episode in batch.routed_episodes()]
    recorded = list(action_sequences(episodes))
    wanted = [sequence for batch in batches for sequence in batch.sequences + batch.probes]
    routed = iter(share_routes(episodes, recorded, wanted)[len(recorded) :])
    for batch in batches:
        batch.sequences = list(islice(routed, len(batch.sequences)))
        batch.probes = list(islice(routed, len(batch.probes)))
