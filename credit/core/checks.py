"""Checks a method's declarations and the branches that it asks for."""

import inspect
from dataclasses import replace
from typing import get_args

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import RunError, require


def check_hooks(name: str, method: Method) -> None:
    """Raises `InputError` if a method has a key, or another value, under the name of a hook."""
    for hook, _ in inspect.getmembers(Method, inspect.isfunction):
        require(callable(getattr(method, hook)), f"{hook} is a hook, so the method {name} must rename its own {hook}.")


def check_method(name: str, method: Method) -> None:
    """Raises `InputError` if a method's requirements or scorers are invalid."""
    required = set(method.requires())
    known = get_args(Requirement)
    require(required <= set(known), f"The method {name} requires {sorted(required)}. Choose from: {', '.join(known)}.")
    require(
        "fork" in required or not ("frozen" in required or type(method).branches is not Method.branches),
        f'The method {name} is written for branches, so its requires() must name "fork".',
    )
    for key, scorer in method.scorer_models().items():
        require(key.isidentifier(), f"The method {name} names a scorer {key!r}. Use letters, digits and _.")
        require(
            scorer.model and scorer.lr >= 0 and scorer.max_tokens >= 8 and scorer.max_lessons >= 1,
            f"The scorer {name}.{key} needs a model, an lr of 0 or more, max_tokens from 8 and max_lessons from 1.",
        )


def checked_branch(name: str, method: Method, branch: Branch, group: Group) -> Branch:
    """Returns the branch with plain integers, or raises `RunError` if it cannot be rolled out.

    The episode record cannot hold numpy's integers.
    """
    if problem := _problem_with(branch, group, "frozen" in method.requires()):
        raise RunError(f"The method {name} asked for {branch}, {problem}.")
    seed = None if branch.seed is None else int(branch.seed)
    return replace(branch, episode=int(branch.episode), turn=int(branch.turn), seed=seed)


def _problem_with(branch: Branch, group: Group, has_frozen: bool) -> str | None:
    """Returns the end of an error message that says what is wrong with the branch, or None."""
    if branch.episode not in range(len(group.episodes)):
        return f"but the group has {len(group.episodes)} episodes"
    if group.episodes[int(branch.episode)].origin:
        return "but that episode is itself a branch"
    if branch.trained and (branch.frozen or branch.action is not None or branch.contents is not None):
        return "but a trained branch must be sampled by the current policy, with nothing changed"
    turns = group.episodes[int(branch.episode)].turns
    action = branch.action
    if branch.turn not in range(len(turns) - (branch.contents is not None)):
        return f"but an episode of {len(turns)} turns does not go on from there"
    if action is not None and not (isinstance(action, dict) and isinstance(action.get("content"), str)):
        return 'but an action is a message with a text "content"'
    if branch.contents is not None and (action or len(branch.contents) != len(turns[int(branch.turn)].observation)):
        return "but contents need one text for each message of the observation, and no action beside them"
    return 'but its requires() does not name "frozen"' if branch.frozen and not has_frozen else None
