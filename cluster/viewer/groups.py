"""Converts a stored group to what the page shows: each turn with its credit and its counterfactual branches."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.listing import files_of
from counterturn.cluster.viewer.messages import as_text, shown, words
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.credit.core.trained import trained_numbers
from counterturn.credit.methods.cvt.interventions import KEPT
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError
from counterturn.envs.data.store import TurnCredit, read_columns, read_episodes

Shown = dict[str, Any]
"""JSON data for the page. Names from a run are never its keys, since JavaScript treats some keys specially."""


def find_group(run: RunFolder, tokens: Tokens, step: int, identity: int) -> Shown:
    """Returns one group of a step, with the ids of all that step's groups under `siblings`."""
    files = {
        row["group"]: path for path in files_of(run, range(step, step + 1)) for row in read_columns(path, ["group"])
    }
    for group in groups_in(files[identity], [identity], tokens) if identity in files else ():
        return group | {"siblings": list(map(str, files))}
    raise InputError(f"Step {step} has no group {identity}. A resume drops the steps after its checkpoint.")


def groups_in(path: Path, identities: Collection[int], tokens: Tokens) -> Iterator[Shown]:
    """Yields the groups with the given ids from one episode file, as the page shows them."""
    for group, credits in read_episodes(path, with_images=False, only=identities):
        yield {
            "step": RunFolder.step_of(path),
            "group": str(group.id),
            "task": group.task,
            "part": group.part,
            "episodes": [_episode(*pair, tokens) for pair in zip(group.episodes, credits, strict=True)],
        }


def _episode(episode: Episode, credits: list[TurnCredit], tokens: Tokens) -> Shown:
    """Returns an episode as the page shows it, with credit, notes and branches attached to their turns."""
    turns: list[Shown] = [_turn(turn) | {"advantage": None, "parts": [], "branches": []} for turn in episode.turns]
    for number, (view, turn) in enumerate(zip(turns, episode.turns, strict=True)):
        notes = [("reward", turn.reward)] * bool(turn.reward) + [*turn.scores.items(), *turn.info.items()]
        if turn.constraint:
            notes.append(("constraint", {name: value for name, value in vars(turn.constraint).items() if value}))
        if turn.history is not None:
            notes.append(("rewritten history", "\n\n".join(f"{item['role']}: {words(item)}" for item in turn.history)))
        if credits and turn.trained:
            view |= {"advantage": credits[number]["advantage"], "parts": list(credits[number]["parts"].items())}
            following = next((later.action for later in episode.turns[number + 1 :] if later.trained), [])
            for name, detail in credits[number].get("details", {}).items():
                if name.endswith("next_action") and _are_logprobs(detail, len(following)):
                    pieces = tokens.pieces(following)
                    view["next_action"] = detail | {"tokens": pieces or [f"#{i}" for i in following], "ids": not pieces}
                elif name.endswith("evidence") and _are_units(detail):
                    view["evidence"] = detail
                else:
                    notes.append((name, detail))
        view["notes"] = [(name, value if isinstance(value, float) else as_text(value)) for name, value in notes]
    for branch in episode.branches:
        origin = branch.origin or {}
        # CVT-RL's branch that keeps a turn unchanged starts at the next trained one, but belongs to the one it keeps.
        about = origin["turn"]
        if origin["method"] == "cvt" and origin.get("label") == KEPT:
            about = max(number for number in trained_numbers(episode) if number < about)
        turns[about]["branches"].append(_branch(branch, origin))
    return _outcome(episode) | {"prompt": list(map(shown, episode.prompt)), "turns": turns}


def _branch(branch: Episode, origin: dict[str, Any]) -> Shown:
    change = "action" if origin.get("action") else "observation" if origin.get("contents") is not None else "none"
    return _outcome(branch) | {
        "label": origin.get("label") or origin["method"],
        "first": origin["turn"],
        "change": change,
        "frozen": bool(origin.get("frozen")),
        "turns": list(map(_turn, branch.turns)),
    }


def _outcome(episode: Episode) -> Shown:
    return {"reward": episode.reward, "success": episode.success, "end": episode.end, "cause": episode.cause}


def _turn(turn: Turn) -> Shown:
    said = {"guidance": turn.guidance, "action": shown(turn.message), "observation": list(map(shown, turn.observation))}
    return said | {"trained": turn.trained}


def _are_logprobs(detail: Any, count: int) -> bool:
    """Checks for InfoPO's format, since a user's method may store anything under the same name."""
    return (
        isinstance(detail, dict)
        and set(detail) == {"with", "without"}
        and all(isinstance(logprobs, list) and 0 < len(logprobs) == count for logprobs in detail.values())
    )


def _are_units(detail: Any) -> bool:
    """Checks for ICA's format of evidence, since a user's method may store anything under the same name."""
    keys = {"tool", "id", "delta", "kept"}
    return isinstance(detail, list) and all(isinstance(unit, dict) and set(unit) == keys for unit in detail)
