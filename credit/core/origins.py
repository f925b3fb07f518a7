"""Stores a branch's request in the episode that was rolled out for it, and reads it back."""

from typing import Any

from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode, Group


def origin_of(method: str, branch: Branch) -> dict[str, Any]:
    """Returns the `Episode.origin` of a branch. It omits the episode's index, since that episode holds the branch."""
    return {"method": method} | {key: value for key, value in vars(branch).items() if key != "episode"}


def played_branches(group: Group, method: str) -> list[tuple[Branch, Episode]]:
    """Returns a method's branches that did not fail, each as its request and its rollout."""
    return [
        (Branch(episode=index, **{key: value for key, value in origin.items() if key != "method"}), branch)
        for index, episode in enumerate(group.episodes)
        for branch in episode.branches
        if (origin := branch.origin) and origin["method"] == method and branch.end != "failed"
    ]
