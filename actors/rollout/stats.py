"""The statistics of played groups, which the driver gets in place of the episodes themselves."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from counterturn.actors.rollout.forfeits import lowest_reward
from counterturn.credit.core.examiner import Summary
from counterturn.credit.core.standardize import is_tied
from counterturn.credit.core.trained import has_reward, is_scored
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.data.splits import EVAL_PART

Reports = dict[tuple[str, Summary], list[float]]


class EpisodeOutcome(NamedTuple):
    """Says where an episode belongs and how it ended."""

    part: str
    task: int
    success: bool
    reward: float | None
    """It is None for a failed episode."""
    has_lowest_reward: bool
    forfeit_cause: str
    """It is empty unless an exception forfeited it."""


@dataclass
class RolloutStats:
    """Sums up groups of episodes. A failed episode counts as no success, and has no reward and no turns."""

    values: dict[str, list[float]] = field(default_factory=dict)
    """`success` of every episode, `reward` and `turns` of each scored one, and the environment's metrics as `env_*`."""
    tasks: list[int] = field(default_factory=list)
    """The task of each scored episode."""
    groups: list[int] = field(default_factory=list)
    outcomes: list[EpisodeOutcome] = field(default_factory=list)
    """The group's id and the outcome of every episode."""
    counts: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)
    """The causes of failed episodes."""
    branch_causes: Counter[str] = field(default_factory=Counter)
    """The causes of failed branches."""
    branch_forfeits: Counter[str] = field(default_factory=Counter)
    """The causes of forfeited branches."""
    oldest_version: int | None = None
    """The oldest version of the policy that sampled a trained turn of this group. A sum of groups has none."""
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """How long each turn spent in each pool."""
    llm_seconds: float = 0.0
    """The part of the sandboxes' time in which they waited for helper LLMs."""
    reports: Reports = field(default_factory=dict)
    """What credit methods reported while they examined the groups."""

    @classmethod
    def of(cls, group: Group) -> Self:
        """Returns the statistics of one group."""
        stats = cls(counts=Counter(episode.end for episode in group.episodes))
        stats.causes.update(episode.cause for episode in group.episodes if episode.end == "failed")
        scored = [episode for episode in group.episodes if has_reward(episode)]
        stats.tasks, stats.groups = [group.task] * len(scored), [group.id] * len(group.episodes)
        stats.outcomes = [_outcome(group, episode) for episode in group.episodes]
        stats.values = {
            "reward": [episode.reward for episode in scored],
            "success": [float(outcome.success) for outcome in stats.outcomes],
            "turns": [float(len(episode.turns)) for episode in scored],
        }
        for episode in scored:
            for name, values in episode.metrics.items():
                stats.values.setdefault(f"env_{name}", []).extend(filter(math.isfinite, values))
        turns = [turn for episode in scored for turn in episode.turns if turn.action]
        compared = [episode.reward for episode in scored if is_scored(episode)]
        stats.counts.update(
            groups=1,
            episodes=len(group.episodes),
            tied_groups=int(bool(compared) and is_tied(compared)),
            turns=len(turns),
            untrained_turns=sum(not turn.trained for turn in turns),
            sampled_tokens=sum(len(turn.action) for turn in turns),
            context_tokens=sum(len(turn.suffix) for turn in turns),
            cut_actions=sum(turn.cut for turn in turns),
        )
        if branches := [branch for episode in group.episodes for branch in episode.branches]:
            stats.branch_causes.update(branch.cause for branch in branches if branch.end == "failed")
            stats.branch_forfeits.update(branch.cause for branch in branches if branch.end == "forfeited")
            sampled = sum(len(turn.logprobs) for branch in branches for turn in branch.turns)
            stats.counts.update(branches=len(branches), branch_tokens=sampled)
        stats.llm_seconds = sum(reply.get("seconds", 0) for turn in turns for reply in turn.replies)
        stats.oldest_version = min((turn.first_version for turn in turns if turn.trained), default=None)
        return stats

    def __iadd__(self, other: "RolloutStats") -> Self:
        for totals, added in ((self.values, other.values), (self.seconds, other.seconds)):
            for name, values in added.items():
                totals.setdefault(name, []).extend(values)
        for key, values in other.reports.items():
            self.reports.setdefault(key, []).extend(values)
        self.tasks += other.tasks
        self.groups += other.groups
        self.outcomes += other.outcomes
        self.llm_seconds += other.llm_seconds
        self.counts.update(other.counts)
        self.causes.update(other.causes)
        self.branch_causes.update(other.branch_causes)
        self.branch_forfeits.update(other.branch_forfeits)
        return self

    def of_part(self, part: str) -> "RolloutStats":
        """Returns statistics that also hold each value under the name of its part of a mixture."""
        failed = [1.0] * self.counts["failed"] + [0.0] * len(self.tasks)
        prefixed = {f"{part}/{name}": values for name, values in (self.values | {"failed_share": failed}).items()}
        outcomes = [outcome._replace(part=part) for outcome in self.outcomes]
        return replace(self, values=self.values | prefixed, outcomes=outcomes) if part not in ("", EVAL_PART) else self

    def with_forfeits_lowered(self) -> "RolloutStats":
        """Returns a copy in which each forfeit has the worst reward of its environment's episodes.

        An evaluation needs this, since its groups may have one episode each and so no loss to compare a forfeit with.
        """
        scored = [(outcome, outcome.reward) for outcome in self.outcomes if outcome.reward is not None]
        values = dict(self.values)
        lowest = {}
        for part in {outcome.part for outcome, _ in scored if outcome.has_lowest_reward}:
            of_part = [(outcome, reward) for outcome, reward in scored if outcome.part == part]
            played = [(reward, outcome.success) for outcome, reward in of_part if not outcome.has_lowest_reward]
            lowest[part] = lowest_reward((reward for outcome, reward in of_part if outcome.has_lowest_reward), played)
            if part:
                values[f"{part}/reward"] = [
                    lowest[part] if outcome.has_lowest_reward else reward for outcome, reward in of_part
                ]
        values["reward"] = [lowest[outcome.part] if outcome.has_lowest_reward else reward for outcome, reward in scored]
        return replace(self, values=values)

    def means(self) -> dict[str, float]:
        """Returns the mean of each of `values`, without those that have no value or whose sum overflows."""
        means = {name: sum(values) / len(values) for name, values in self.values.items() if values}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _outcome(group: Group, episode: Episode) -> EpisodeOutcome:
    scored = has_reward(episode)
    return EpisodeOutcome(
        part="" if group.part == EVAL_PART else group.part,
        task=group.task,
        success=scored and episode.success,
        reward=episode.reward if scored else None,
        has_lowest_reward=episode.has_lowest_reward,
        forfeit_cause=episode.cause if episode.end == "forfeited" else "",
    )
