"""The few numbers about played episodes that the driver sees in place of the episodes."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from counterturn.credit.combine import is_scored
from counterturn.credit.examiner import Summary
from counterturn.credit.standardize import is_tied
from counterturn.envs.episode import Group

Reports = dict[tuple[str, Summary], list[float]]


@dataclass
class Tally:
    values: dict[str, list[float]] = field(default_factory=dict)
    """`reward`, `success` and `turns` of each scored episode, and what the environment reported as `env_*`."""
    tasks: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    """The task and the group's id of each scored episode."""
    counts: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)
    """Of failed episodes."""
    branch_causes: Counter[str] = field(default_factory=Counter)
    """Of failed branches."""
    oldest_version: int | None = None
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """How long each turn spent in each pool."""
    llm_seconds: float = 0.0
    """The part of the sandboxes' time in which they waited for helper LLMs."""
    reports: Reports = field(default_factory=dict)
    """What methods said while they examined the groups."""

    @classmethod
    def of(cls, group: Group) -> Self:
        tally = cls(counts=Counter(episode.end for episode in group.episodes))
        tally.causes.update(episode.cause for episode in group.episodes if episode.end == "failed")
        scored = [episode for episode in group.episodes if is_scored(episode)]
        tally.tasks, tally.groups = [group.task] * len(scored), [group.id] * len(scored)
        for episode in scored:
            own = {
                "reward": [episode.reward],
                "success": [float(episode.success)],
                "turns": [float(len(episode.turns))],
            }
            for name, values in (own | {f"env_{key}": value for key, value in episode.metrics.items()}).items():
                tally.values.setdefault(name, []).extend(values)
        turns = [turn for episode in scored for turn in episode.turns if turn.action]
        tally.counts.update(
            groups=1,
            episodes=len(group.episodes),
            tied_groups=int(bool(scored) and is_tied([episode.reward for episode in scored])),
            turns=len(turns),
            sampled_tokens=sum(len(turn.action) for turn in turns),
            context_tokens=sum(len(turn.suffix) for turn in turns),
            cut_actions=sum(turn.cut for turn in turns),
        )
        if branches := [branch for episode in group.episodes for branch in episode.branches]:
            tally.branch_causes.update(branch.cause for branch in branches if branch.end == "failed")
            sampled = sum(len(turn.logprobs) for branch in branches for turn in branch.turns)
            tally.counts.update(branches=len(branches), branch_tokens=sampled)
        tally.llm_seconds = sum(reply.get("seconds", 0) for turn in turns for reply in turn.replies)
        tally.oldest_version = min((turn.first_version for turn in turns), default=None)
        return tally

    def __iadd__(self, other: "Tally") -> Self:
        for own, added in ((self.values, other.values), (self.seconds, other.seconds)):
            for name, values in added.items():
                own.setdefault(name, []).extend(values)
        for key, values in other.reports.items():
            self.reports.setdefault(key, []).extend(values)
        self.tasks += other.tasks
        self.groups += other.groups
        self.llm_seconds += other.llm_seconds
        self.counts.update(other.counts)
        self.causes.update(other.causes)
        self.branch_causes.update(other.branch_causes)
        versions = [version for version in (self.oldest_version, other.oldest_version) if version is not None]
        self.oldest_version = min(versions, default=None)
        return self

    def of_part(self, part: str) -> "Tally":
        """With each value also under the name of its part of a mixture."""
        failed = [1.0] * self.counts["failed"] + [0.0] * len(self.tasks)
        own = {f"{part}/{name}": values for name, values in (self.values | {"failed_share": failed}).items()}
        return replace(self, values=self.values | own) if part else self

    def means(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in self.values.items() if values}
