"""Reads what an agent says when it ends: its reward, its metrics, rewards for single turns, and a gold answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Outcome
from counterturn.envs.data.table import cell_text
from counterturn.envs.data.task_file import TaskFile
from counterturn.envs.toolkit.scores import finite, read_score

GOLD_ANSWER = "gold_answer"
TURN_REWARDS = "turn_rewards"


@dataclass(frozen=True)
class Reply:
    """Says what became of one turn's reply."""

    id: str | None
    """The id that the agent was given with it, or None if the agent never received it."""
    trained: bool = True


def read_result(result: Any, source: str, replies: Sequence[Reply]) -> Outcome:
    """Returns the last step of an episode for the result of the agent that `source` names, or raises `InputError`.

    `replies` has one entry for each turn. Beside what `read_score` reads, a dict may hold `turn_rewards`, which add to
    the reward, and a `gold_answer`.
    """
    turn_rewards: list[float] = []
    gold_answer = None
    if isinstance(result, Mapping):
        result = dict(result)
        if (answer := result.pop(GOLD_ANSWER, None)) is not None:
            gold_answer = cell_text(answer)
        if (given := result.pop(TURN_REWARDS, None)) is not None:
            turn_rewards = _by_turn(given, f'The "{TURN_REWARDS}" from {source}', replies)
            if not result.keys() & {"reward", "score"}:
                result["reward"] = 0.0
                if result.get("success") is None and result.get("acc") is None:
                    result["success"] = sum(turn_rewards) >= 1
    fields: dict[str, Any] = vars(read_score(result, source)) | {"trained": not replies or replies[-1].trained}
    return Outcome(**fields, turn_rewards=turn_rewards, gold_answer=gold_answer)


def _by_turn(given: Any, what: str, replies: Sequence[Reply]) -> list[float]:
    """Returns each turn's reward, from a dict by the replies' ids or from a list in the order of the replies."""
    received = {reply.id: turn for turn, reply in enumerate(replies) if reply.id is not None}
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Mapping):
        for key in given:
            require(key in received, f"{what} name {key!r:.80}, which is the id of no reply in this episode.")
        rewards = {received[key]: value for key, value in given.items()}
    elif isinstance(given, list | tuple):
        trained = [turn for turn in received.values() if replies[turn].trained]
        require(
            len(given) in (len(received), len(trained)),
            f"{what} must have a number for each of the {len(received)} replies that it received"
            + f", or for each of the {len(trained)} that are trained" * (len(trained) < len(received))
            + f", and have {len(given)}.",
        )
        rewards = dict(zip(trained if len(given) == len(trained) else received.values(), given, strict=True))
    else:
        raise InputError(f"{what} must be a list, or a dict by the replies' ids, and are {given!r:.80}.")
    return [
        0.0 if rewards.get(turn) is None else finite(rewards[turn], f"Each of t{what[1:]}")
        for turn in range(len(replies))
    ]


def gold_answer_of(task: Mapping[str, Any], column: str | None) -> str:
    """Returns the text in a task's column, or else in its column `gold_answer`, or "" if it has none."""
    return cell_text(task.get(column or GOLD_ANSWER))


def require_answers(tasks: TaskFile, column: str | None) -> None:
    """Raises `InputError` if a column of gold answers is named, and no task has it."""
    require(
        not column or any(column in tasks[number] for number in range(len(tasks))),
        f"env.answer_column is {column}, and no task has such a column.",
    )
