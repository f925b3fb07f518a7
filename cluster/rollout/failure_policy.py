"""Decides which failures a run reports, and which end it."""

import logging
from collections import Counter

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.failure_causes import Forfeits, listed
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.store.quarantine import SET_ASIDE, TaskQuarantine
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 3
LOST_HINT = (
    " They would be played again if the environment set replay_safe. If a reply can crash or freeze the environment's"
    " process, set env.python to an interpreter's path, so that only that episode ends and it is scored as a loss."
)


def report_failures(stats: RolloutStats, plan: Plan, forfeits: Forfeits | None = None) -> None:
    """Warns of a few failed or forfeited episodes, and stops the run for too many.

    In training, episodes that were lost with an actor do not count toward that. `forfeits` remembers earlier batches.
    """
    share, played = plan.recipe.rollout.max_failed_share, stats.counts["episodes"]
    if stats.causes[LOST]:
        hint = "" if plan.replay_safe else LOST_HINT
        logger.warning(f"{stats.causes[LOST]} of {played} episodes were lost with an actor, and are left out.{hint}")
    spared = (LOST, SET_ASIDE) if plan.placement.sizes["learner"] else ()
    causes = Counter({cause: count for cause, count in stats.causes.items() if cause not in spared})
    report_causes("episodes", causes, played, share, plan.shown)
    of_branches = Counter({cause: count for cause, count in stats.branch_causes.items() if cause != LOST})
    report_causes("branches", of_branches, stats.counts["branches"], share, plan.shown)
    (forfeits or Forfeits(plan.recipe.rollout.max_forfeited_share, plan.shown)).review(stats)


def report_causes(kind: str, causes: Counter[str], played: int, share: float, shown: set[str] | None = None) -> None:
    """Warns of the causes of failures, or raises `RunError` above `share`. `shown` holds the kinds seen before."""
    if not (failed := causes.total()):
        return
    if failed > share * played:
        raise RunError(
            f"{failed} of {played} {kind} failed, more than rollout.max_failed_share={share}:\n"
            + listed(causes.elements(), set())
        )
    counted = " They count as no success." * (kind == "episodes")
    kinds = listed(causes.elements(), set() if shown is None else shown)
    logger.warning(f"{failed} of {played} {kind} failed, and are left out.{counted}\n{kinds}")


class FailurePolicy:
    """Reviews each step of a training run, and stops the run when failures are too many or keep coming."""

    def __init__(self, plan: Plan, quarantine: TaskQuarantine) -> None:
        self._plan = plan
        self._quarantine = quarantine
        self._empty_steps = 0
        self._skipped = 0
        self._forfeits = Forfeits(plan.recipe.rollout.max_forfeited_share, plan.shown)

    def review(self, batch: Batch) -> None:
        """Reports a batch's failures, and quarantines the tasks whose episodes all keep failing."""
        report_failures(batch.total, self._plan, self._forfeits)
        if 0 < batch.total.counts["turns"] == batch.total.counts["untrained_turns"]:
            logger.warning("No turn of this batch is trained: each was marked so, or its reply was never received.")
        causes: dict[int, str | None] = {}
        for group in batch.groups:
            task, failures = group.request.task, group.stats.causes
            if not (group.lost or SET_ASIDE in failures):
                causes[task] = None if group.stats.tasks or not causes.get(task, True) else next(iter(failures), None)
        self._quarantine.note_failures(causes)

        gone = batch.total.causes[LOST] + batch.total.causes[SET_ASIDE]
        self._empty_steps = self._empty_steps + 1 if gone == batch.total.counts["episodes"] else 0
        if self._empty_steps > (most := self._plan.recipe.cluster.max_restarts):
            raise RunError(
                f"In {self._empty_steps} steps in a row, more than cluster.max_restarts={most}, every episode was lost "
                "with an actor or had been set aside. The environment may be killing its sandbox."
            )

    def review_updates(self, step: int, skipped: int) -> None:
        """Warns of a step whose gradient was not finite, and stops the run after several in a row."""
        self._skipped = self._skipped + 1 if skipped else 0
        message = f"The gradient of step {step} is not finite, and was not applied."
        if self._skipped >= min(MOST_SKIPPED_STEPS, self._plan.recipe.steps):
            raise RunError(f"{message} That makes {self._skipped} steps in a row. Lower the learning rate.")
        if skipped:
            logger.warning(message)
