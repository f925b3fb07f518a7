"""Runs supervised fine-tuning (SFT) in this process, on an environment's demonstrations or on transcripts."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.console import displaying, log_to_file
from counterturn.cluster.evaluation.offline_credit import tokenize_transcripts
from counterturn.cluster.evaluation.play import demonstrate
from counterturn.cluster.monitoring.plots import draw_curves
from counterturn.cluster.planning.data_record import DataRecord
from counterturn.cluster.planning.hub_data import with_local_files
from counterturn.cluster.planning.local_envs import LocalEnvs, open_envs
from counterturn.cluster.planning.memory_fit import require_sft_memory, sft_memory_use
from counterturn.cluster.planning.placement import choose_device
from counterturn.cluster.planning.plan import CONTEXT_WITHOUT_LIMIT
from counterturn.cluster.planning.task_sampler import MixtureComponent, training_requests
from counterturn.cluster.planning.task_splits import choose_tasks
from counterturn.cluster.planning.vocabulary_check import KEY, note_words
from counterturn.cluster.signals import Stopped, saving_on_stop
from counterturn.cluster.store.atomic import remove_folder
from counterturn.cluster.store.checkpoints import checksums
from counterturn.cluster.store.opening import opened, require_fit, require_same_run
from counterturn.cluster.store.run_folder import MetricsRow, RunFolder
from counterturn.cluster.training.copies import complete_copies, copying, has_copies, prepare_copies
from counterturn.cluster.training.resuming import handling_stops, with_run_settings
from counterturn.cluster.training.schedule import with_stored_schedule
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import require
from counterturn.envs.core.reads import recording_reads
from counterturn.envs.data.hub import local_data
from counterturn.envs.data.transcripts import read_transcripts
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.families import context_length
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.scratch import write_untrained
from counterturn.learner.training.checkpoint import load_checkpoint, save_checkpoint
from counterturn.learner.training.export import export_adapter, export_model
from counterturn.learner.training.free_memory import free_memory
from counterturn.learner.training.muon import Muon
from counterturn.learner.training.optimizer import NotFinite, Optimizer
from counterturn.learner.training.sft import sft_backward

logger = logging.getLogger(__name__)

CORPUS_STEPS = 50
"""A tokenizer that is made from scratch is fitted to the episodes of this many steps."""


def _demonstrations(recipe: Recipe, envs: LocalEnvs) -> Callable[[int], list[Episode]]:
    """Returns a function that gives a step's batch, which the environment's demonstrator generates."""
    if recipe.eval.data is None:  # The environment then needs no held-out split.
        tasks = envs.shares(recipe.split, weighted=True)
    else:
        tasks, _ = choose_tasks(with_local_files(recipe), envs, training=True)
    require(tasks, f"The environment has no task in env.split={recipe.split}.")

    def batch(step: int) -> list[Episode]:
        requests = training_requests(recipe, tasks, step)
        groups = (demonstrate(envs, request, recipe.rollout.max_turns) for request in requests)
        return [episode for group in groups for episode in group.episodes]

    return batch


def _transcripts(recipe: Recipe, episodes: list[Episode]) -> Callable[[int], list[Episode]]:
    """Returns a function that gives a step's batch from these episodes, shuffled anew in each epoch."""
    size = min(len(episodes), recipe.rollout.groups * recipe.rollout.group_size)
    one_per_group = replace(
        recipe, rollout=replace(recipe.rollout, groups=size), learner=replace(recipe.learner, minibatches=1)
    )
    return lambda step: [
        episodes[request.task]
        for request in training_requests(one_per_group, [MixtureComponent(range(len(episodes)))], step)
    ]


class _SftLoop:
    """Runs the steps of `sft` from its last checkpoint, and saves the last complete step at any stop or error."""

    def __init__(self, recipe: Recipe, run: RunFolder, optimizer: Optimizer, config: Any) -> None:
        self._recipe = recipe
        self._run = run
        self._optimizer = optimizer
        self._config = config
        self._step: int | None = run.checkpoints.last()
        """The step whose weights the model holds. None while an update is applied and recorded."""

    def train(
        self, add_gradient: Callable[[int], float], export: Callable[[], None], check: Callable[[], None]
    ) -> None:
        """Trains to the last step, exports, and removes the checkpoints.

        `add_gradient` returns a step's loss, and `check` raises if the run must not go on.
        """
        recipe = self._recipe
        run = self._run
        if done := run.checkpoints.last():
            logger.info(f"Resuming after step {done} in {run.path}.")
            load_checkpoint(self._optimizer, run.checkpoints.folder(done))
            self._config.update(run.checkpoints.state(done)["config"])
        with saving_on_stop() as request, displaying(recipe.steps, done) as display:
            display.stage("imitating")
            try:
                for step in range(done + 1, recipe.steps + 1):
                    display.show(self._update(step, add_gradient(step)))
                    if request.asked.done():
                        raise Stopped
                    check()
                    if recipe.checkpoint.every and step % recipe.checkpoint.every == 0:
                        self._save(recipe.checkpoint.keep)
                export()
            except BaseException as error:
                if not request.forced.done():  # After an error the weights may have diverged, so one more is kept.
                    self._save(recipe.checkpoint.keep + (not isinstance(error, Stopped)))
                raise
        if run.checkpoints.path.exists():
            remove_folder(run.checkpoints.path)

    def _update(self, step: int, loss: float) -> MetricsRow:
        self._step = None
        try:
            norm = self._optimizer.step(step, self._recipe.schedule_length(step))
        except NotFinite:  # Nothing was applied.
            self._step = step - 1
            raise
        self._run.record(line := {"step": step, "loss": loss, "grad_norm": norm})
        self._step = step
        return line

    def _save(self, keep: int) -> None:
        if self._step and self._step != self._run.checkpoints.last():
            with self._run.new_checkpoint(self._step, keep) as (folder, state):
                save_checkpoint(self._optimizer, folder)
                words = {KEY: getattr(self._config, KEY)} if hasattr(self._config, KEY) else {}
                state |= {"methods": {}, "config": words, "checksums": checksums(folder)}


def run_sft(recipe: Recipe, out: Path) -> dict[str, Any]:
    """Trains or resumes the supervised run in `out`, and returns its summary."""
    began = time.perf_counter()
    run = RunFolder(out)
    prepare_copies(recipe, run, "sft")
    recipe = with_run_settings(recipe, run, supervised=True)
    if has_copies(recipe) and run.is_finished_sft() and run.saved_step() == recipe.steps:
        require_same_run(run, recipe, "sft")
        complete_copies(recipe, run)
        return _summary(run, began)
    require_fit(run, recipe, "sft")
    recipe = with_stored_schedule(recipe, run)
    resumed = run.checkpoints.last() > 0
    device = choose_device(recipe, "sft")
    require_sft_memory(recipe, device)
    require(
        not (recipe.sft.scratch and recipe.learner.lora), "sft.scratch trains every weight: set learner.lora_rank=0."
    )
    if recipe.learner.sharded:
        logger.warning("sft keeps the whole model on one device, whatever learner.ranks and learner.cpu_offload say.")
    if recipe.credit_pipeline.guidance:
        logger.warning("sft teaches the actions alone, and not the guidance that credit.method asks for before them.")
    # The log is closed last, so that it also gets the message of a stop.
    with ExitStack() as log, handling_stops(run), ExitStack() as stack:
        with recording_reads() as reads:
            transcripts = read_transcripts(local_data(recipe.sft.data), scored=False) if recipe.sft.data else []
            if transcripts:
                batch = _transcripts(recipe, [transcript.episode for transcript in transcripts])
            else:
                batch = _demonstrations(recipe, stack.enter_context(open_envs(recipe)))
            sampled_steps = CORPUS_STEPS if recipe.sft.scratch else 1
            sample = [episode for step in range(1, sampled_steps + 1) for episode in batch(step)]
        data = DataRecord.of(recipe, reads)
        if resumed:
            data.require_as_stored(run.path, None)

        options = recipe.model
        if recipe.sft.scratch:
            options = replace(options, path=stack.enter_context(tempfile.TemporaryDirectory()))
            texts = (message["content"] for episode in sample for message in episode.messages())
            write_untrained(Path(options.path), recipe.sft.scratch, texts, recipe.seed)
        chat = Chat.load(options)
        unsharded = replace(recipe.learner, ranks=1, context_parallel=1, cpu_offload=False)
        policy = Policy.load(options.path, device, options.compute_dtype(device), unsharded, recipe.seed)
        config = policy.model.config
        if recipe.sft.scratch:
            setattr(config, KEY, "")
        tokenize_transcripts(transcripts, chat, config, recipe.rollout.window)
        optimizer = (Muon if recipe.sft.scratch else Optimizer)(policy, recipe.learner)
        if policy.fusion.obstacle:
            logger.warning(f"The layers run unfused, which is slower, because {policy.fusion.obstacle}.")
        longest = context_length(config.get_text_config(decoder=True)) or CONTEXT_WITHOUT_LIMIT
        use = sft_memory_use(replace(recipe, model=options), device, longest, free_memory(device), policy.fusion.on)
        policy.use_memory(use)

        def add_gradient(step: int) -> float:
            episodes = batch(step)
            if not transcripts:
                data.require_unchanged()
                for episode in episodes:
                    chat.tokenize(episode, window=recipe.rollout.window)
            note_words(config, (message for episode in episodes for message in episode.prompt))
            return sft_backward(policy, chat, episodes, use.token_budget)

        def export() -> None:
            if policy.lora:
                with run.new_adapter() as folder:
                    export_adapter(policy, chat, folder)
            with run.new_model() as folder:
                export_model(policy, chat, folder, getattr(torch, recipe.sft.save_dtype))

        stack.enter_context(opened(run, recipe, "sft"))
        log.enter_context(log_to_file(run.log))  # Only now, since a run that is refused must write nothing.
        data.store(run.path, None, resumed)
        require_mirror = stack.enter_context(copying(recipe, run))
        _SftLoop(recipe, run, optimizer, config).train(add_gradient, export, require_mirror)
        draw_curves(run.lines(), ("loss",), run.curve)
    return _summary(run, began)


def _summary(run: RunFolder, began: float) -> dict[str, Any]:
    last = run.lines()[-1]
    return {
        "steps": last["step"],
        "seconds": time.perf_counter() - began,
        "loss": last["loss"],
        "model": str(run.model),
        "curve": str(run.curve),
    }
