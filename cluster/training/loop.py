"""The training loop. `session.py` builds its parts."""

from counterturn.cluster.training.batches import BatchLoader
from counterturn.cluster.training.checkpointer import Checkpointer
from counterturn.cluster.training.evaluator import Evaluator
from counterturn.cluster.training.step_metrics import StepRecorder
from counterturn.cluster.training.trainer import Trainer
from counterturn.cluster.training.weight_sync import WeightSync


async def train_loop(
    steps: int,
    batches: BatchLoader,
    trainer: Trainer,
    weight_sync: WeightSync,
    evaluator: Evaluator,
    checkpointer: Checkpointer,
    recorder: StepRecorder,
) -> None:
    """Trains from the step after the last checkpoint up to `steps`. Raises `Stopped` if the run is asked to stop."""
    for step in range(checkpointer.step + 1, steps + 1):
        batch = await batches.next(step)  # Meanwhile, the groups of later steps are being played.
        result = await trainer.step(step, batch)
        checkpointer.advance(step, batch)

        # The step has been trained, so its metrics are written even if the weight sync or the evaluation fails.
        async with recorder.recording(step, batch, result) as record:
            record.sync = await weight_sync.update(step)
            record.evaluation = await evaluator.evaluate_if_due(step)

        await checkpointer.save_if_due(evaluated="eval_success" in record.evaluation)
