"""Renders a turn as the input of the outcome and selection models, and reports the outcome model's calibration."""

from collections.abc import Sequence

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner, Pair
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.protocol import Message

EARLIER_TURNS = 6
CHARACTERS = 400
"""The most characters that are kept of one message."""
BANDS = ("low", "middle", "high")
"""The names of the thirds of the outcome model's range."""


def pair_of(episode: Episode, index: int, change: Branch | None = None) -> Pair:
    """Returns two texts: the history before turn `index`, and that turn with any `change` applied.

    They hold nothing later, so the outcome cannot be read off them.
    """
    history = [f"Turn {index + 1}.", _text(episode.prompt[-1])]
    # The latest come first, since a text that is too long loses its end.
    for earlier in reversed(episode.turns[:index][-EARLIER_TURNS:]):
        history.append(_step(earlier.message, earlier.observation))
    turn = episode.turns[index]
    if change is None:
        step = _step(turn.message, turn.observation)
    elif change.action:
        step = _step(change.action, turn.observation)
    elif change.contents:
        step = _step(turn.message, [{"content": content} for content in change.contents])
    else:
        step = "No step."
    return "\n".join(history), step


def _step(action: Message, observation: Sequence[Message]) -> str:
    return " -> ".join(map(_text, [action, *observation]))


def _text(message: Message) -> str:
    """Returns a message as text. A long one loses its middle, since a question or a command may be at either end."""
    calls = (f"{call['function']['name']} {call['function']['arguments']}" for call in message.get("tool_calls") or ())
    text = " ".join([message["content"], *calls])
    return text if len(text) <= CHARACTERS else f"{text[: CHARACTERS // 2]} … {text[-CHARACTERS // 2 :]}"


def report_calibration(examiner: Examiner, arms: Sequence[tuple[float, float]]) -> None:
    """Reports the outcome model's calibration, given each replayed arm's prediction and mean outcome."""
    examiner.report("outcome_error", [predicted - found for predicted, found in arms])
    examiner.report("outcome_brier", [(predicted - found) ** 2 for predicted, found in arms])
    for number, band in enumerate(BANDS):
        examiner.report(
            f"outcome_if_{band}", [found for predicted, found in arms if min(int(predicted * 3), 2) == number]
        )
