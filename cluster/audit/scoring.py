"""Scores methods against the forks in an audit's folder. It needs no Ray."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from counterturn.cluster.audit.entries import CONTROLS, Entry
from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.audit.gradients import EpisodeGradients
from counterturn.cluster.evaluation.offline_credit import LogprobModel, OfflineCredit
from counterturn.credit.audit.agreement import agreement, ceilings
from counterturn.credit.audit.flags import incentives
from counterturn.credit.audit.worth import CONTROL, REFERENCE_FORKS, Turns
from counterturn.credit.core.records import Credit
from counterturn.credit.core.standardize import Floats
from counterturn.credit.core.stored import by_episode
from counterturn.credit.core.trained import trained_group
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.envs.core.seeds import derive_seed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeSet:
    """Stored groups as the methods see them, without the audit's reference forks, and what those forks measured."""

    groups: list[Group]
    turns: Turns
    tokens: Counter[str]
    """The tokens that the reference forks sampled, by the label of their set."""

    @classmethod
    def read(cls, folder: AuditFolder, name: str) -> "EpisodeSet":
        """Reads an episode set, drops its failed episodes, and takes the reference forks out of the rest."""
        groups: list[Group] = []
        turns = []
        tokens = Counter[str]()
        for group in filter(lambda group: group.episodes, map(trained_group, folder.read(name))):
            turns.append(Turns.of(group, len(groups)))
            groups.append(group)
            for episode in group.episodes:
                forks, episode.branches = episode.branches, []
                for branch in forks:
                    if branch.origin and branch.origin["method"] == REFERENCE_FORKS:
                        tokens[branch.origin["label"]] += _sampled(branch)
                    else:
                        episode.branches.append(branch)
        if not groups:
            raise RunError("Every episode failed, so there is nothing to audit.")
        return cls(groups, Turns.joined(turns), tokens)

    @property
    def episodes(self) -> list[Episode]:
        """Returns the episodes of all the groups, in order."""
        return [episode for group in self.groups for episode in group.episodes]

    def row(self, advantage: Floats, *, noiseless: bool = True, **tokens: int) -> dict[str, Any]:
        """Returns the audit's row for one method, given its advantages [turns] and its costs in tokens."""
        return (
            agreement(advantage, self.turns)
            | {"ceilings": ceilings(self.turns, noiseless=noiseless)}
            | {"tokens": {"probes": 0, "branches": 0, "guidance": 0} | tokens}
            | incentives(advantage, self.turns)
        )

    def describe(self) -> dict[str, Any]:
        """Returns the counts of groups, episodes, turns and tokens, and the ceiling of the correlation."""
        turns = self.turns
        return {
            "groups": len(self.groups),
            "tied_groups": len(set(turns.group[turns.tied])),
            "episodes": len(self.episodes),
            "turns": len(turns.index),
            "tokens": {"episodes": int(turns.tokens.sum()), "forks": self.tokens.total()},
            "ceiling": ceilings(turns, noiseless=True)["correlation"],
        }


def _sampled(branch: Episode) -> int:
    return sum(len(turn.logprobs) for turn in branch.turns)


def _method_row(episode_set: EpisodeSet, credits: Sequence[Credit], probe_tokens: int) -> dict[str, Any]:
    stored = map(by_episode, episode_set.groups, credits)
    return episode_set.row(
        np.array([turn["advantage"] for group in stored for episode in group for turn in episode]),
        probes=probe_tokens,
        branches=sum(_sampled(branch) for episode in episode_set.episodes for branch in episode.branches),
        guidance=sum(turn.guidance_tokens for episode in episode_set.episodes for turn in episode.turns),
    )


def score(entries: Mapping[str, Entry], folder: AuditFolder, step: int, gradient: bool) -> dict[str, Any]:
    """Scores each entry and the two controls, with any schedule set to training step `step`.

    The counts, the controls and the ceilings come from the first entry's episode set.
    """
    episode_sets = {
        name: EpisodeSet.read(folder, name) for name in dict.fromkeys(entry.play for entry in entries.values())
    }
    shared, first = next(iter(episode_sets.items()))
    recipe = next(iter(entries.values())).recipe
    reader = LogprobModel(recipe)
    rows, credits, skipped = {}, {}, {}
    for name, entry in entries.items():
        scorer = OfflineCredit(entry.recipe, reader)
        episode_set = episode_sets[entry.play]
        try:
            scorer.require_record(episode_set.episodes, f"what was played of {recipe.env.name}")
        except InputError as error:
            require(not entry.asked, str(error))
            skipped[name] = str(error)
        else:
            scorer.begin(episode_set.groups, step)
            credits[name] = list(map(scorer.summed_credit, episode_set.groups))
            rows[name] = _method_row(episode_set, credits[name], scorer.probe_tokens)
    noise = np.random.default_rng(derive_seed("audit", recipe.seed)).standard_normal(len(first.turns.index))
    controls = first.row(noise), first.row(first.turns.control, noiseless=False, branches=first.tokens[CONTROL])
    rows |= dict(zip(CONTROLS, controls, strict=True))

    measured: dict[str, dict[str, Any]] = {}
    ceiling = None
    try:
        if sample := reader.gradient_sample() if gradient else None:
            gradients = {
                name: EpisodeGradients(each.groups, each.turns, reader, sample, recipe.rollout.groups)
                for name, each in episode_sets.items()
            }
            ceiling = gradients[shared].ceiling()
            measured |= zip(CONTROLS, map(gradients[shared].of_turns, (noise, first.turns.control)), strict=True)
            measured |= {name: gradients[entries[name].play].of_credit(credit) for name, credit in credits.items()}
    except (InputError, torch.OutOfMemoryError) as error:  # The other measures need no model here, and are kept.
        logger.warning(f"The gradients are left out, as with --no-gradient. {error}")
    rows = {name: row | {"gradient": measured.get(name)} for name, row in rows.items()}
    return {"methods": rows, "skipped": skipped, **first.describe(), "gradient_ceiling": ceiling, "forks": folder.forks}
