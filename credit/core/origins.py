"""How a branch's request is kept in the episode that was played for it, and read back."""

from typing import Any

from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode, Group


def origin_of(method: str, branch: Branch) -> dict[str, Any]:
    """What a played branch keeps of its request. Its episode is the one that holds it."""
    return {"method": method} | {key: value for key, value in vars(branch).items() if key != "episode"}


def played_branches(group: Group, method: str) -> list[tuple[Branch, Episode]]:
    return [
        (Branch(episode=index, **{key: value for key, value in origin.items() if key != "method"}), branch)
        for index, episode in enumerate(group.episodes)
        for branch in episode.branches
        if (origin := branch.origin) and origin["method"] == method and branch.end != "failed"
    ]
