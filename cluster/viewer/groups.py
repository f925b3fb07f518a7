"""Converts a stored group to what the page shows: each turn with its credit and its counterfactual branches."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.listing import files_of, reading
from counterturn.cluster.viewer.meanings import meanings_of
from counterturn.cluster.viewer.messages import as_text, headline, shown, words
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.credit.core.trained import trained_numbers
from counterturn.credit.methods.cvt.interventions import KEPT
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError
from counterturn.envs.data.store import TurnCredit, read_columns, read_episodes, read_explanation

Shown = dict[str, Any]
"""JSON data for the page. Names from a run are never its keys, since JavaScript treats some keys specially."""

TRAINED_BRANCHES = "trained_branches"
"""The detail of a turn that holds the credit of the branches that were forked there and trained."""


def find_group(run: RunFolder, tokens: Tokens, step: int, identity: int) -> Shown:
    """Returns one group of a step, with the ids of all that step's groups under `siblings`."""
    files: dict[int, Path] = {}
    faults = []
    for path in files_of(run, [step]):
        try:
            files |= {row["group"]: path for row in read_columns(path, ["group"])}
        except InputError as error:  # Another rank's file may hold the group.
            faults += [str(error)] * path.exists()
    for group in groups_in(files[identity], [identity], tokens) if identity in files else ():
        return group | {"siblings": list(map(str, files))}
    if faults:
        raise InputError(faults[0])
    raise InputError(f"Step {step} has no group {identity}. A resume drops the steps after its checkpoint.")


def groups_in(path: Path, identities: Collection[int], tokens: Tokens) -> Iterator[Shown]:
    """Yields the groups with the given ids from one episode file, as the page shows them."""
    with reading(path):
        explanation = read_explanation(path)
        for group, credits in read_episodes(path, with_images=False, only=identities):
            yield {
                "step": RunFolder.step_of(path),
                "group": str(group.id),
                "task": group.task,
                "part": group.part,
                "meanings": meanings_of(explanation, [credit for turns in credits for credit in turns]),
                "episodes": [_episode(*pair, tokens) for pair in zip(group.episodes, credits, strict=True)],
            }


def _episode(episode: Episode, credits: list[TurnCredit], tokens: Tokens) -> Shown:
    """Returns an episode as the page shows it, with credit, notes and branches attached to their turns."""
    turns: list[Shown] = [view | {"branches": []} for view in _credited(episode.turns, credits, tokens)]
    trained = {
        fork["branch"]: fork for credit in credits for fork in _forks(credit.get("details", {}).get(TRAINED_BRANCHES))
    }
    for index, branch in enumerate(episode.branches):
        origin = branch.origin or {}
        # CVT-RL's branch that keeps a turn unchanged starts at the next trained one, but belongs to the one it keeps.
        about = origin["turn"]
        if origin["method"] == "cvt" and origin.get("label") == KEPT:
            about = max(number for number in trained_numbers(episode) if number < about)
        turns[about]["branches"].append(_branch(branch, origin, trained.get(index, {}), tokens))
    return _outcome(episode) | {"prompt": list(map(shown, episode.prompt)), "turns": turns}


def _credited(turns: list[Turn], credits: list[TurnCredit], tokens: Tokens) -> Iterator[Shown]:
    """Yields each turn with its credit and its notes. `credits` is empty if the turns have none."""
    for number, turn in enumerate(turns):
        credit = credits[number] if credits and turn.trained else {}
        view = _turn(turn) | {"advantage": credit.get("advantage")}
        view |= {kind: list(credit.get(kind, {}).items()) for kind in ("terms", "parts")}
        notes = [("reward", turn.reward)] * bool(turn.reward) + [*turn.scores.items(), *turn.info.items()]
        if turn.constraint:
            notes.append(("constraint", {name: value for name, value in vars(turn.constraint).items() if value}))
        if turn.history is not None:
            notes.append(("rewritten history", "\n\n".join(f"{item['role']}: {words(item)}" for item in turn.history)))
        following = next((later.action for later in turns[number + 1 :] if later.trained), []) if credit else []
        by_token = []
        for name, detail in credit.get("details", {}).items():
            if name.endswith("next_action") and _are_logprobs(detail, len(following)):
                view["next_action"] = detail | _decoded(following, tokens)
            elif name.endswith("evidence") and _are_units(detail):
                view["evidence"] = detail
            elif name.endswith(("token_advantages", "logprobs")) and _are_numbers(detail, len(turn.action)):
                by_token.append((name, detail))
            elif not (name == TRAINED_BRANCHES and _forks(detail)):
                notes.append((name, detail))
        if by_token:
            view["by_token"] = {"figures": by_token} | _decoded(turn.action, tokens)
        yield view | {"notes": [(name, value if isinstance(value, float) else as_text(value)) for name, value in notes]}


def _decoded(action: list[int], tokens: Tokens) -> Shown:
    pieces = tokens.pieces(action)
    return {"tokens": pieces or [f"#{token}" for token in action], "ids": not pieces}


def _branch(branch: Episode, origin: dict[str, Any], credit: dict[str, Any], tokens: Tokens) -> Shown:
    """Returns a branch as the page shows it. Only one that was trained has `credit`."""
    change = "action" if origin.get("action") else "observation" if origin.get("contents") is not None else "none"
    turns = _credited(branch.turns, credit["turns"], tokens) if credit else map(_turn, branch.turns)
    return _outcome(branch) | {
        "label": origin.get("label") or origin["method"],
        "first": origin["turn"],
        "change": change,
        "frozen": bool(origin.get("frozen")),
        "trained": bool(credit),
        "shared": credit.get("shared", []),
        "turns": list(turns),
    }


def _outcome(episode: Episode) -> Shown:
    return {
        "reward": episode.reward,
        "success": episode.success,
        "end": episode.end,
        "cause": episode.cause,
        "headline": headline(episode.cause),
    }


def _turn(turn: Turn) -> Shown:
    said = {"guidance": turn.guidance, "action": shown(turn.message), "observation": list(map(shown, turn.observation))}
    return said | {"trained": turn.trained}


def _forks(detail: Any) -> list[dict[str, Any]]:
    """Returns the credit of a turn's trained branches, or nothing if the detail has another format."""
    keys = {"branch", "turns"}
    fits = isinstance(detail, list) and all(isinstance(fork, dict) and keys <= set(fork) for fork in detail)
    return detail if fits else []


def _are_numbers(detail: Any, count: int) -> bool:
    """Checks for one number for each of `count` tokens."""
    return isinstance(detail, list) and 0 < len(detail) == count and all(isinstance(x, int | float) for x in detail)


def _are_logprobs(detail: Any, count: int) -> bool:
    """Checks for InfoPO's format, since a user's method may store anything under the same name."""
    return (
        isinstance(detail, dict)
        and set(detail) == {"with", "without"}
        and all(_are_numbers(logprobs, count) for logprobs in detail.values())
    )


def _are_units(detail: Any) -> bool:
    """Checks for ICA's format of evidence, since a user's method may store anything under the same name."""
    keys = {"tool", "id", "delta", "kept"}
    return isinstance(detail, list) and all(isinstance(unit, dict) and set(unit) == keys for unit in detail)
