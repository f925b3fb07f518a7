"""Sets up the parts of the training loop, tears them down, and restarts the learner when it dies."""

import asyncio
import logging
from contextlib import suppress

from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.failure_policy import FailurePolicy
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.learner_group import LearnerGroup, LearnerHung, LearnerLost
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.signals import Stopped, saving_on_stop, when_done
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.batches import BatchLoader, training_queue
from counterturn.cluster.training.checkpointer import Checkpointer
from counterturn.cluster.training.evaluator import Evaluator
from counterturn.cluster.training.loop import train_loop
from counterturn.cluster.training.scorer_training import LearnedScorers
from counterturn.cluster.training.step_metrics import StepRecorder
from counterturn.cluster.training.throughput import Throughput
from counterturn.cluster.training.trainer import Trainer
from counterturn.cluster.training.waiting import RolloutWaiter
from counterturn.cluster.training.weight_sync import WeightSync
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)

MORE_BUDGET = "With a larger budget, the same command goes on."


async def run_session(plan: Plan, run: RunFolder, runtime: Runtime, monitor: Monitor) -> dict[str, int]:
    """Trains to the last step, and returns how often the actors of each pool were restarted."""
    return await TrainingSession(plan, run, runtime, monitor).run()


class TrainingSession:
    """Owns the actors for the length of one `train` command.

    The pools outlive the learner. When a rank dies, the run's folder is rewound to the last checkpoint and every part
    of the loop is built again from it, exactly as on a resume.
    """

    def __init__(self, plan: Plan, run: RunFolder, runtime: Runtime, monitor: Monitor) -> None:
        self._plan = plan
        self._run = run
        self._runtime = runtime
        self._monitor = monitor
        self._learner = LearnerGroup(plan, runtime)
        self._pools = ActorPools(plan, runtime, run.checkpoints.last_folder)
        self._budget = LLMBudget(plan.recipe.roles, self._pools, run.spent)
        self._stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the run is to save and end."""
        self._deaths = 0
        """How often the learner has died without getting further than before."""
        self._furthest_step = 0
        """The furthest step after which the learner was lost. It is saved next time, since the cause may recur."""

    async def run(self) -> dict[str, int]:
        """Trains and exports the model. A stop or an error first saves the last whole step."""
        self._budget.require_budget(MORE_BUDGET)
        async with self._monitor.watching(self._pools, self._learner, self._budget), self._pools.running():
            while not await self._run_learner():
                pass
            pools = {name: pool.work["restarts"] for name, pool in self._pools.by_name.items()}
            return {"learner": self._learner.work["restarts"], **pools}

    def request_stop(self) -> None:
        """Makes the run finish the step that it is training, save it and raise `Stopped`."""
        if not self._stop.done():
            self._stop.set_result(None)

    async def _run_learner(self) -> bool:
        """Trains with one set of ranks. Returns False if they were lost and the run is to go on with new ones."""
        scorers = LearnedScorers(self._pools, self._runtime)
        trainer = Trainer(self._plan, self._run, self._learner, scorers, self._pools, self._monitor)
        checkpointer = Checkpointer(self._plan.recipe, self._run, trainer, self._monitor, also_at=self._furthest_step)
        try:
            await self._train_from_checkpoint(trainer, checkpointer)
            return True
        except Stopped:
            self._budget.require_budget(f"The run has stopped after step {self._run.checkpoints.last()}. {MORE_BUDGET}")
            raise
        except LearnerLost as loss:
            self._count_death(loss, checkpointer.step)
            cause = str(loss).strip().partition("\n")[0]
        finally:
            self._learner.stop()
            self._budget.write()
        done = self._run.rewind()
        logger.warning(f"The learner is lost, and starts again after step {done}. Later tasks are played anew. {cause}")
        return False

    async def _train_from_checkpoint(self, trainer: Trainer, checkpointer: Checkpointer) -> None:
        plan, monitor = self._plan, self._monitor
        dispatcher = Dispatcher(plan, self._runtime, self._pools, checkpointer.quarantine)
        queue = training_queue(plan, dispatcher, checkpointer.untrained_groups())
        monitor.begin(checkpointer.quarantine, queue.queued_bytes)
        monitor.stage("starting")
        # The first checkpoint was verified when the run's folder was opened.
        manifest = await checkpointer.restore(verify=self._deaths > 0)
        weight_sync = WeightSync(plan, self._runtime, self._learner, self._pools, manifest, monitor, self._stop)
        first_sync = await weight_sync.start(checkpointer.step)

        waiter = RolloutWaiter(weight_sync, self._pools, self._stop)
        failures = FailurePolicy(plan, checkpointer.quarantine)
        batches = BatchLoader(
            plan, queue, checkpointer.untrained_groups, dispatcher, trainer, waiter, failures, monitor
        )
        evaluator = Evaluator(plan, self._run, dispatcher, waiter, monitor)
        throughput = Throughput(self._pools.replicas)
        recorder = StepRecorder(plan.recipe.steps, monitor, failures, self._budget, throughput, self.request_stop)
        with saving_on_stop() as request:
            when_done(request.asked, self.request_stop)
            try:
                with suppress(Stopped), self._budget.watching(self.request_stop):
                    await evaluator.evaluate_start(checkpointer.step, first_sync.gap)
                    await throughput.start()
                    async with queue:
                        steps = plan.recipe.steps
                        await train_loop(steps, batches, trainer, weight_sync, evaluator, checkpointer, recorder)
                await (checkpointer.save() if self._stop.done() else checkpointer.export())
            except LearnerLost:
                if not self._stop.done():  # A preemption may take the learner's node first.
                    raise
            except BaseException:  # A pool that cannot be kept up ends the run by cancelling this task.
                if not request.forced.done():
                    await checkpointer.save_after_error()
                raise
            finally:
                await checkpointer.close()
            if self._stop.done() or request.asked.done():
                raise Stopped

    def _count_death(self, loss: LearnerLost, step: int) -> None:
        """Raises `RunError` if the learner has died too often without getting further."""
        self._deaths = 1 if step > self._furthest_step else self._deaths + 1
        self._furthest_step = max(self._furthest_step, step)
        most = self._plan.recipe.cluster.max_restarts
        if isinstance(loss, LearnerHung) and self._deaths > min(1, most):
            raise RunError(str(loss)) from None  # The same step hangs each time, or needs a longer deadline.
        if self._deaths > most:
            raise RunError(
                f"The learner died {self._deaths} times in a row, more than cluster.max_restarts={most}. "
                f"The last cause: {loss}"
            ) from None
