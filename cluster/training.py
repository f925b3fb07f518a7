"""The training loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from counterturn.cluster.batches import Batch, Batches
from counterturn.cluster.display import warn
from counterturn.cluster.evaluation import evaluation_line, play_held_out
from counterturn.cluster.failures import Failures
from counterturn.cluster.lookahead import Lookahead
from counterturn.cluster.metrics import step_line
from counterturn.cluster.monitor import Monitor
from counterturn.cluster.orders import replacement, training_orders
from counterturn.cluster.plan import Plan
from counterturn.cluster.poison import Poison
from counterturn.cluster.pools import Pools
from counterturn.cluster.ranks import LearnerLost, Ranks
from counterturn.cluster.run_folder import Line, RunFolder
from counterturn.cluster.runtime import Runtime
from counterturn.cluster.scoring import LearnedScorers
from counterturn.cluster.spending import Spending
from counterturn.cluster.stopping import Stopped, catching_sigterm
from counterturn.cluster.versions import Versions
from counterturn.envs.errors import RunError

T = TypeVar("T")
MORE_BUDGET = "With a larger budget, the same command goes on."


async def run_steps(plan: Plan, run: RunFolder, runtime: Runtime, monitor: Monitor) -> dict[str, int]:
    """Trains to the last step, from the last checkpoint whenever the learner dies. Gives each pool's restarts."""
    ranks, pools, deaths, reached = Ranks(plan, runtime), Pools(plan, runtime), 0, 0
    spending = Spending(plan.recipe.roles, pools, run.spent)
    spending.require_budget(MORE_BUDGET)
    async with monitor.watching(pools, ranks, spending), pools.running():
        while True:
            training = Training(plan, run, runtime, monitor, ranks, pools, spending)
            try:
                await training.run()
                restarts = {name: pool.work["restarts"] for name, pool in pools.by_name.items()}
                return {"learner": ranks.work["restarts"], **restarts}
            except Stopped:
                spending.require_budget(f"The run has stopped after step {run.checkpoints.last()}. {MORE_BUDGET}")
                raise
            except LearnerLost as loss:
                cause = str(loss).strip().partition("\n")[0]
                deaths, reached = 1 if training.step > reached else deaths + 1, max(reached, training.step)
                if deaths > (most := plan.recipe.cluster.max_restarts):
                    raise RunError(
                        f"The learner died {deaths} times in a row, more than cluster.max_restarts={most}. "
                        f"The last cause: {loss}"
                    ) from None
            finally:
                ranks.stop()
                spending.write()
            ranks.work["restarts"] += 1
            done = run.rewind()
            warn(f"The learner is lost, and starts again after step {done}. Later tasks are played anew. {cause}")


class Training:
    """One life of the learner."""

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        runtime: Runtime,
        monitor: Monitor,
        ranks: Ranks,
        pools: Pools,
        spending: Spending,
    ) -> None:
        self._plan, self._recipe, self._run, self._runtime = plan, plan.recipe, run, runtime
        self._monitor, self._ranks, self._pools, self._spending = monitor, ranks, pools, spending
        self.step = self._saved = run.checkpoints.last()
        self._state = run.checkpoints.state(self.step) if self.step else {}
        self._poison = Poison.restored(self._state.get("poison", {}))
        self._batches, self._failures = Batches(plan, runtime, pools, self._poison), Failures(plan, self._poison)
        self._limits, self._scorers = plan.limits(evaluating=False), LearnedScorers(pools, runtime)

    async def run(self) -> None:
        await self._start()
        agreement = await self._versions.begin(self.step)
        with catching_sigterm() as self._stop:
            try:
                with suppress(Stopped), self._spending.watching(self._halt):
                    await self._evaluate_start({"self_check_gap": agreement.gap})
                    await self._loop()
                await (self._save() if self._stop.done() else self._export())
            except LearnerLost:
                if not self._stop.done():  # A preemption may take the learner's node first.
                    raise
            if self._stop.done():
                raise Stopped

    async def _loop(self) -> None:
        recipe, monitor = self._recipe, self._monitor

        async def play(step: int) -> Batch:
            return await self._batches.play(training_orders(recipe, self._plan.train_tasks, step), self._limits)

        rollout = replace(recipe.rollout, max_lag=self._plan.placement.max_lag)
        async with Lookahead(play, rollout, recipe.steps) as ahead:
            monitor.queued_bytes = ahead.queued_bytes
            for step in range(self.step + 1, recipe.steps + 1):
                monitor.stage("playing")
                began = time.perf_counter()
                batch = await self._deliver(await self._idly(ahead.take(step)))
                if recipe.rollout.resample:
                    batch = await self._deliver(await self._resample(step, batch))
                self._failures.review(batch)

                monitor.stage("learning")
                delivered = time.perf_counter()
                async with self._learning(), self._scorers.learning(step, batch):
                    reports = await self._ranks.step(step, batch, self._run.episode_file)
                seconds = {"wait": delivered - began, "learner": time.perf_counter() - delivered}
                self._failures.review_updates(step, reports[0].skipped_updates)

                monitor.stage("syncing")
                # Before a stop, the save must not wait for replicas that the same preemption may have taken.
                agreement = await self._versions.advance(step, publishing=not self._stop.done())

                line = step_line(step, batch, reports, agreement, seconds) | await self._evaluate(step)
                monitor.exporter.observe_turns(batch.total.seconds)
                await self._spending.count()
                monitor.record(line | self._spending.line())
                self.step = step
                if step < recipe.steps and self._spending.excess():
                    self._halt()
                if self._due(step, recipe.checkpoint.every) or self._is_best(line):
                    await self._save()

    def _halt(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)

    async def _start(self) -> None:
        self._monitor.begin(self._poison)
        self._monitor.stage("starting")
        await self._scorers.begin(self._run.checkpoints.folder(self.step) if self.step else None)
        # vLLM measures its GPU's free memory as it starts, and a learner on the same GPU must not change it meanwhile.
        if not self._plan.placement.shared:
            self._pools.open()
        manifest = await self._ranks.start()
        await self._pools.whole()
        if self.step:
            await self._ranks.call("load", self._run.checkpoints.folder(self.step), self._state["methods"])
        self._versions = Versions(self._plan, self._runtime, self._ranks, self._pools, manifest)

    async def _idly(self, work: Coroutine[Any, Any, T]) -> T:
        """Waits for rollouts. The learner meanwhile gives new replicas their weights, and can stop at once."""
        task = asyncio.create_task(work)
        try:
            while not (task.done() or self._stop.done()):
                if not await self._versions.welcome():
                    events: list[asyncio.Future[Any]] = [task, self._stop, self._pools.change]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            if self._stop.done():
                raise Stopped
            return task.result()
        finally:
            task.cancel()

    async def _deliver(self, batch: Batch) -> Batch:
        while gone := await self._ranks.deliver(batch):
            batch = await self._idly(self._batches.mend(batch, gone, self._limits))
        return batch

    async def _resample(self, step: int, batch: Batch) -> Batch:
        """Drops the groups whose advantages are all zero, and plays others in their place."""
        recipe, newest = self._recipe, batch
        for left in reversed(range(recipe.rollout.resample + 1)):
            async with self._learning():
                dropped = await self._ranks.uninformative(step, newest)
            batch = replace(batch, dropped=batch.dropped | dropped)
            if not (dropped and left):
                break
            old = [group.order for group in newest.groups if group.order.id in dropped]
            orders = [replacement(recipe, self._plan.train_tasks, order) for order in old]
            newest = await self._deliver(await self._idly(self._batches.play(orders, self._limits)))
            batch = replace(batch, groups=batch.groups + newest.groups, seconds=batch.seconds + newest.seconds)
        return batch

    @asynccontextmanager
    async def _learning(self) -> AsyncIterator[None]:
        """The learner has its GPU to itself."""
        if not self._plan.placement.shared:
            yield
            return
        async with self._pools.asleep():
            yield
            await self._ranks.call("free_memory")

    def _due(self, step: int, every: int) -> bool:
        return step == self._recipe.steps or (every > 0 and step % every == 0)

    async def _evaluate(self, step: int) -> Line:
        """Empty where none is due, or a stop cuts it short."""
        if self._plan.eval_episodes and self._due(step, self._recipe.eval.every):
            with suppress(Stopped), self._monitor.timed("evaluating", "evaluation"):
                tally = await self._idly(play_held_out(self._plan, self._batches))
                return evaluation_line(tally, self._recipe.eval.attempts)
        return {}

    async def _evaluate_start(self, checked: Line) -> None:
        """Before step 1, and where a stop cut an evaluation short."""
        lines = self._run.lines()
        if not (lines and "eval_episodes" in lines[-1]) and (evaluation := await self._evaluate(self.step)):
            if self.step:
                self._run.amend(evaluation)
                self._monitor.show({"step": self.step} | evaluation)
            else:
                self._monitor.record({"step": 0} | checked | evaluation)

    def _is_best(self, line: Line) -> bool:
        return self._recipe.checkpoint.every > 0 and "eval_success" in line and self._run.best(self.step) == self.step

    async def _save(self) -> None:
        if self._saved == self.step:
            return
        with self._monitor.timed("saving", "checkpoint"):
            with self._run.new_checkpoint(self.step, self._recipe.checkpoint.keep) as (folder, state):
                state["methods"] = await self._ranks.call("save", folder)
                await self._scorers.save(folder)
                # Every seed derives from these two.
                state |= {"seed": self._recipe.seed, "groups": self.step * self._recipe.rollout.groups}
                state["poison"] = vars(self._poison)
            self._saved, self._pools.checkpoint = self.step, self._run.checkpoints.folder(self.step)
        self._monitor.saved()

    async def _export(self) -> None:
        self._monitor.stage("exporting")
        if self._recipe.learner.lora:
            with self._run.new_adapter() as folder:
                await self._ranks.call("export_adapter", folder)
        with self._run.new_model() as folder:
            await self._ranks.call("export", folder)
