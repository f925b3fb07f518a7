"""Counts and shows why episodes failed or were forfeited, and stops a run in which one exception ends nearly all."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.envs.core.errors import RunError
from counterturn.envs.hosting.tracebacks import kind_of

logger = logging.getLogger(__name__)

MOST_KINDS = 5
"""How many kinds of cause one warning shows. Every episode keeps its outcome."""
RECENT_EPISODES = 64
"""A run is judged by at least so many of its latest episodes, once it has played them."""
FEWEST_OF_A_PART = 16
"""A part of a mixture is judged by itself only once it has played so many episodes."""
ADVICE = """If this is a bug in the environment or agent, fix it and run the same command again.
If the model's replies cause it, as with an unknown tool, bad JSON or too many turns, do one of these:
- Catch the exception, and show the model what was wrong or return a reward. Episodes that all tie teach nothing.
- Start from a stronger model, or teach this one the format first with `counterturn sft`.
- Add rollout.max_forfeited_share=1 to the command, which goes on and scores these episodes as losses."""


def by_kind(causes: Iterable[str]) -> list[tuple[str, int]]:
    """Returns one example of each kind of cause and how often that kind occurs, the commonest first."""
    kinds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for cause, count in Counter(causes).items():
        kinds[kind_of(cause)][cause] = count
    examples = ((counts.most_common(1)[0][0], counts.total()) for counts in kinds.values())
    return sorted(examples, key=lambda example: -example[1])


def listed(causes: Iterable[str], shown: set[str]) -> str:
    """Returns the kinds of cause with their counts. A kind that is in `shown` gets its last line, not its traceback."""
    kinds, lines = by_kind(causes), []
    new_first = sorted(kinds, key=lambda example: kind_of(example[0]) in shown)
    for cause, count in new_first[:MOST_KINDS]:
        lines.append(f"{count} × {cause.splitlines()[-1] if kind_of(cause) in shown else cause}")
        shown.add(kind_of(cause))
    if others := sum(count for _, count in new_first[MOST_KINDS:]):
        lines.append(f"{others} × other causes")
    return "\n".join(lines)


class Forfeits:
    """Watches the forfeited episodes of batch after batch, so that a bug does not pass for a bad policy.

    It looks at recent batches together, since a small batch of a weak policy can be all forfeits by chance.
    """

    def __init__(self, most_share: float, shown: set[str]) -> None:
        self._most_share = most_share
        self._shown = shown
        self._recent: defaultdict[str, deque[list[str]]] = defaultdict(deque)
        """For the whole run and for each part of a mixture: each batch's causes, which are empty for no forfeit."""

    def review(self, stats: RolloutStats) -> None:
        """Warns of the batch's forfeits, or raises `RunError` if nearly all recent episodes end in one exception."""
        for part in sorted({"", *(outcome.part for outcome in stats.outcomes)}):
            self._judge(part, [outcome.forfeit_cause for outcome in stats.outcomes if part in ("", outcome.part)])
        episodes = [outcome.forfeit_cause for outcome in stats.outcomes if outcome.forfeit_cause]
        for kind, causes in (("episodes", episodes), ("branches", list(stats.branch_forfeits.elements()))):
            if causes:
                logger.warning(
                    f"{len(causes)} of {stats.counts[kind]} {kind} were forfeited, and get the lowest reward. "
                    f"Check that the replies are to blame, and not a bug:\n{listed(causes, self._shown)}"
                )

    def _judge(self, part: str, causes: list[str]) -> None:
        batches = self._recent[part]
        batches.append(causes)
        while sum(map(len, batches)) - len(batches[0]) >= RECENT_EPISODES:
            batches.popleft()
        recent = [cause for batch in batches for cause in batch]
        cause, count = next(iter(by_kind(filter(None, recent))), ("", 0))
        if count > self._most_share * len(recent) and (not part or len(recent) >= FEWEST_OF_A_PART):
            raise RunError(
                f"{count} of {len(recent)} episodes{f' of the part {part}' * bool(part)} ended in the same "
                f"exception, more than rollout.max_forfeited_share={self._most_share}:\n{cause}\n{ADVICE}"
            )
