"""One group on its way through a step: its texts and probes, then its credit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from counterturn.credit.combine import CreditPipeline, without_failures
from counterturn.credit.core.protocol import Credit
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.training.sequences import action_texts, with_pictures


class GroupBatch:
    def __init__(self, group: Group, chat: Chat, methods: CreditPipeline) -> None:
        self.group = without_failures(group)
        self.turns = [turn for episode in self.group.episodes for turn in episode.turns]
        episodes = list(map(chat.marked, self.group.episodes))
        self.texts = with_pictures(action_texts(episodes), episodes, chat)
        self._methods = methods
        self._questions = methods.probes(self.group)
        probes = [probe for own in self._questions.values() for probe in own]
        self.probes = with_pictures(chat.probes(replace(group, episodes=episodes), probes), episodes, chat)
        self.credit: Credit | None = None

    def assign_credit(
        self, texts: Sequence[Tensor], probes: Sequence[Tensor], head_kls: Mapping[str, Floats] | None = None
    ) -> Credit:
        """From the log-probabilities, at temperature 1, of `texts` and of `probes`."""
        actions = torch.cat(list(texts)).split([len(turn.action) for turn in self.turns]) if texts else ()
        self.credit = self._methods.credit(
            self.group,
            self._questions,
            [action.double().numpy() for action in actions],
            [probe.double().numpy() for probe in probes],
            head_kls,
        )
        return self.credit

    def by_text(self, per_turn: Sequence[float]) -> tuple[Tensor, ...]:
        """Repeats each turn's value on its action's tokens, for each text."""
        lengths = torch.tensor([len(turn.action) for turn in self.turns])
        return self.cut(torch.tensor(per_turn, dtype=torch.float32).repeat_interleave(lengths))

    def cut(self, per_token: Tensor) -> tuple[Tensor, ...]:
        return per_token.split_with_sizes([len(text.scored) for text in self.texts])
