"""Scores methods against the forks in an audit's folder. It needs no Ray."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from counterturn.cluster.audit.entries import CONTROLS, Entry
from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.evaluation.offline_credit import Reader, Scorer
from counterturn.credit.audit.agreement import agreement, ceilings
from counterturn.credit.audit.flags import incentives
from counterturn.credit.audit.worth import CONTROL, YARDSTICK, Turns
from counterturn.credit.combine import without_failures
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.envs.core.seeds import derive_seed


@dataclass(frozen=True)
class Play:
    """Groups as methods see them, without the yardstick's forks, and what those found."""

    groups: list[Group]
    turns: Turns
    tokens: Counter[str]
    """Sampled, by the label of the yardstick's forks."""

    @classmethod
    def read(cls, folder: AuditFolder, name: str) -> "Play":
        groups: list[Group] = []
        turns, tokens = [], Counter[str]()
        for group in filter(lambda own: own.episodes, map(without_failures, folder.read(name))):
            turns.append(Turns.of(group, len(groups)))
            groups.append(group)
            for episode in group.episodes:
                forks, episode.branches = episode.branches, []
                for branch in forks:
                    if branch.origin and branch.origin["method"] == YARDSTICK:
                        tokens[branch.origin["label"]] += _sampled(branch)
                    else:
                        episode.branches.append(branch)
        if not groups:
            raise RunError("Every episode failed, so there is nothing to audit.")
        return cls(groups, Turns.joined(turns), tokens)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]

    def row(self, advantage: Floats, *, noiseless: bool = True, **tokens: int) -> dict[str, Any]:
        return (
            agreement(advantage, self.turns)
            | {"ceilings": ceilings(self.turns, noiseless=noiseless)}
            | {"tokens": {"probes": 0, "branches": 0, "guidance": 0} | tokens}
            | incentives(advantage, self.turns)
        )

    def describe(self) -> dict[str, Any]:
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


def _method_row(scorer: Scorer, play: Play, step: int) -> dict[str, Any]:
    scorer.begin(play.groups, step)
    advantage = [turn["advantage"] for group in play.groups for episode in scorer.credit(group) for turn in episode]
    return play.row(
        np.array(advantage),
        probes=scorer.probe_tokens,
        branches=sum(_sampled(branch) for episode in play.episodes for branch in episode.branches),
        guidance=sum(turn.guidance_tokens for episode in play.episodes for turn in episode.turns),
    )


def score(entries: Mapping[str, Entry], folder: AuditFolder, step: int) -> dict[str, Any]:
    """The counts and the controls are those of the first entry's play."""
    plays = {name: Play.read(folder, name) for name in dict.fromkeys(entry.play for entry in entries.values())}
    first, recipe = next(iter(plays.values())), next(iter(entries.values())).recipe
    reader, rows, skipped = Reader(recipe), {}, {}
    for name, entry in entries.items():
        scorer, play = Scorer(entry.recipe, reader), plays[entry.play]
        try:
            scorer.require_record(play.episodes, f"what was played of {recipe.env.name}")
        except InputError as error:
            require(not entry.asked, str(error))
            skipped[name] = str(error)
        else:
            rows[name] = _method_row(scorer, play, step)
    noise = np.random.default_rng(derive_seed("audit", recipe.seed)).standard_normal(len(first.turns.index))
    controls = first.row(noise), first.row(first.turns.control, noiseless=False, branches=first.tokens[CONTROL])
    rows |= dict(zip(CONTROLS, controls, strict=True))
    return {"methods": rows, "skipped": skipped} | first.describe() | {"forks": folder.forks}
