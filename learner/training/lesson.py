"""A group with all that the loss needs of each of its texts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from counterturn.credit.combine import CreditPipeline
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import RunError
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.losses.policy import LossOptions, Sequences
from counterturn.learner.model.aux_heads import head_kls
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.tree.prefix_tree import count_nodes

TOKENS_PER_STATE = 128
"""A recurrent model keeps a state for each probe, which takes about as much memory as so many tokens."""


class Lesson(GroupBatch):
    def __init__(
        self, group: Group, chat: Chat, methods: CreditPipeline, loss: LossOptions, version: int, recurrent: bool
    ) -> None:
        super().__init__(group, chat, methods)
        trunk = count_nodes(self.texts)
        self.size = max(trunk, count_nodes(self.texts + self.probes) - trunk)
        self.size += recurrent * TOKENS_PER_STATE * len(self.probes)
        """Tokens in the larger of its two passes."""
        self.sampler = self.cut(torch.tensor([value for turn in self.turns for value in turn.logprobs]))
        self.lag = self.by_text([version - turn.first_version for turn in self.turns])
        self.of_tool = self.by_text([turn.uses_tool for turn in self.turns])
        self.start: list[Scores] = []
        """Each text's scores under the weights that the step began with."""
        self.advantage: Sequence[Tensor] = ()
        self.sequences = Sequences(loss.lengths(self.group.episodes), [len(text.scored) for text in self.texts])
        self.counts = loss.counts(self.group.episodes)
        """What it adds to the numbers that its mini-batch's losses are divided by."""

        if loss.top_tokens:
            self.top_ids = self.cut(torch.tensor([own for turn in self.turns for own in turn.top_ids]))
            self.top_logprobs = self.cut(torch.tensor([own for turn in self.turns for own in turn.top_logprobs]))
        if methods.heads:
            self._firsts = torch.tensor(np.cumsum([0, *(len(turn.action) for turn in self.turns[:-1])]))
            self._labels = torch.cat([self._labels_of(name) for name in methods.heads], 1)
            per_token = torch.full((sum(len(turn.action) for turn in self.turns), self._labels.shape[1]), -1)
            self.labels = self.cut(per_token.index_copy_(0, self._firsts, self._labels))
            """A turn's stand at its first token, which is scored from the state before the action."""

    def take_scores(self, texts: list[Scores], probes: list[Scores]) -> None:
        self.start, kls = texts, {}
        if self._methods.heads:
            logits = torch.cat([text.heads for text in texts])[self._firsts]
            kls = {name: kl.double().numpy() for name, kl in head_kls(self._methods.heads, logits, self._labels)}
        credit = self.assign_credit([text.untempered for text in texts], [probe.untempered for probe in probes], kls)
        self.advantage = self.by_text(credit.advantage.tolist())

    def _labels_of(self, method: str) -> Tensor:
        labels = np.asarray(self._methods.methods[method].head_labels(self.group))
        classes = self._methods.heads[method].classes
        if labels.shape != (len(self.turns), len(classes)) or ((labels < -1) | (labels >= classes)).any():
            raise RunError(
                f"The method {method} must give each of the {len(self.turns)} turns one label for each slot, "
                f"from -1 to below {list(classes)}."
            )
        self.counts[f"head/{method}"] = int((labels >= 0).any(1).sum())
        return torch.from_numpy(labels).long()
