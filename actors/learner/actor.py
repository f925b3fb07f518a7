"""Hosts one rank of the learner in an actor, which trains, sends weights to the replicas and saves checkpoints."""

import copy
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from counterturn.actors.inference.engine import use_threads
from counterturn.actors.weight_sync.broadcast import Channel, Manifest, Rendezvous, Transport
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.explanation import explanation
from counterturn.credit.core.records import Head
from counterturn.credit.core.stored import by_episode
from counterturn.envs.core.episode import Group
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.data.store import write_episodes
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.blocks.checkpointing import MemoryUse
from counterturn.learner.model.loading import trained_weights
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.weights.lazy import gathered
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.checkpoint import FROZEN, BackgroundSaver, load_checkpoint, load_tensors
from counterturn.learner.training.distributed import join_ranks
from counterturn.learner.training.export import export_adapter, export_model
from counterturn.learner.training.flops import FlopCounts
from counterturn.learner.training.free_memory import free_memory
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.peak import peak_flops
from counterturn.learner.training.step import Learner
from counterturn.learner.training.teacher import load_teacher
from counterturn.learner.tree.prefix_tree import TokenSequence


@dataclass(frozen=True, kw_only=True)
class LearnerActorOptions:
    """Everything that a rank needs from the recipe and the placement."""

    model: ModelOptions
    learner: LearnerOptions
    loss: LossOptions
    methods: Mapping[str, Plugin]
    temperature: float
    device: str
    threads: int
    seed: int


@dataclass(frozen=True)
class StepStats:
    """One rank's metrics of one step. The sums and counts are to be added up over the ranks."""

    sums: Counter[str]
    """The learner's metrics, summed over this rank's action tokens."""
    part_sums: Counter[str]
    """Each named part of the credit, summed over the turns that have it."""
    part_counts: Counter[str]
    """How many turns have each part."""
    grad_norm: float
    skipped_updates: int = 0
    flops: float = 0
    """The useful FLOPs of this rank's groups."""
    peak_flops: float = 0
    """The FLOPs that this rank's device can do in a second."""


@dataclass(frozen=True)
class Room:
    """What a rank has found that decides how it can use its memory."""

    free: int
    """The bytes that `free_memory` counts."""
    fused: bool
    fusion_obstacle: str | None


class LearnerActor:
    """One rank of the learner. It owns its shard of the weights, the optimiser and the credit methods' state.

    All ranks must be called together and in the same order, since most methods are collectives.
    """

    @users_errors()
    def start(self, options: LearnerActorOptions, rank: int, peers: Rendezvous) -> Manifest:
        """Joins the other ranks, loads the models, and returns the name and the shape of each trained weight."""
        use_threads(options.threads)
        store = peers.store()
        if options.learner.sharded:
            join_ranks(store, rank, peers.size, options.device, peers.deadline)

        def load(heads: Mapping[str, Head] | None = None) -> Policy:
            dtype = options.model.compute_dtype(options.device)
            return Policy.load(options.model.path, options.device, dtype, options.learner, options.seed, heads)

        methods = CreditPipeline.build(options.methods)
        self._rank = rank
        self._seed = options.seed
        self._policy = load(methods.heads)
        self._flops = partial(FlopCounts.of(self._policy.model).of_step, reference=options.loss.kl > 0)
        self._peak_flops = peak_flops(options.device, self._policy.dtype, options.threads)
        self._groups: dict[int, Group] = {}
        self._channels: dict[str, Channel] = {}
        self._frozen: dict[str, torch.Tensor] = {}
        """This rank's shards of an earlier policy's trained weights, for frozen replicas that start later."""
        reference = None
        if options.loss.kl:
            reference = self._policy.without_adapter if self._policy.lora else load().requires_grad_(False)
        teacher = load_teacher(methods.teacher, self._policy, options.learner) if methods.teacher else None
        self._learner = Learner(
            self._policy,
            Chat.load(options.model),
            methods,
            options.learner,
            options.loss,
            options.temperature,
            reference,
            teacher,
        )
        self._saver = BackgroundSaver(self._learner.optimizer)
        self._completed_step: int | None = None
        self._earlier_states: dict[str, Any] | None = None
        """While a step is under way, the methods' states from before it."""
        self._learner.optimizer.adam.register_step_pre_hook(lambda *_: setattr(self, "_completed_step", None))
        return [(name, tuple(weight.shape)) for name, weight in trained_weights(self._policy.model).items()]

    def room(self) -> Room:
        """Returns what the driver needs to choose the arguments of `use_memory`."""
        return Room(free_memory(self._policy.device.type), self._policy.fusion.on, self._policy.fusion.obstacle)

    def use_memory(self, use: MemoryUse) -> None:
        """Sets the token budget and the checkpointing. It must come before any pass, if the options have no budget."""
        self._policy.use_memory(use)
        self._learner.options = replace(self._learner.options, token_budget=use.token_budget)

    def join(self, rendezvous: Rendezvous, transport: Transport, pool: str = "replicas") -> None:
        """Opens the weight sync channel to a pool of replicas, in place of any earlier one. Call only rank 0."""
        if pool in self._channels:
            self._channels[pool].close()
        self._channels[pool] = Channel(rendezvous, 0, transport, self._policy.dtype)

    def free_memory(self) -> None:
        """Releases the GPU memory that torch has cached, for a colocated replica."""
        self._policy.release()
        torch.cuda.empty_cache()

    def freeze(self) -> None:
        """Keeps a snapshot of this rank's shards of the trained weights on the CPU, for the frozen replicas."""
        self._policy.release()
        weights = trained_weights(self._policy.model).items()
        self._frozen = {name: weight.detach().to("cpu", self._policy.dtype, copy=True) for name, weight in weights}

    def send(self, manifest: Manifest, pool: str = "replicas") -> int | None:
        """Syncs the weights to a pool: the frozen snapshot to `frozen`, and the current ones to any other.

        Every rank joins the gathering of each weight. Rank 0 broadcasts it and returns the checksum. A rank without a
        channel returns None.
        """
        frozen = ((name, gathered(shard, self._policy.device).whole()) for name, shard in self._frozen.items())
        weights = frozen if pool == "frozen" else self._policy.full_weights()
        try:
            return self._channels[pool].send(manifest, weights) if pool in self._channels else None
        finally:  # Also where the broadcast broke, so that the ranks stay in step.
            for _ in weights:
                pass

    def score(self, texts: Sequence[TokenSequence]) -> list[list[float]]:
        """Returns the log-probabilities of each sequence's scored tokens, at the sampling temperature.

        Under context parallelism, only the first rank of each group returns them.
        """
        texts = () if self._rank % self._learner.options.context_parallel else texts
        scores = score_sequences(self._policy, texts, self._learner.options.token_budget, self._learner.temperature)
        return [scored.logprobs.tolist() for scored in scores]

    def take(self, payload: bytes) -> None:
        """Receives one packed group for the next call of `step` or `zero_advantage_groups`.

        It is a call of its own because a group may have been lost with its node, and then no rank must begin the step.
        """
        group = Group.unpack(payload)
        self._groups[group.id] = group

    @users_errors()
    def zero_advantage_groups(self, step: int, steps: int, identities: Sequence[int]) -> list[int]:
        """Returns which of these taken groups have only zero advantages. It then forgets all taken groups."""
        return self._learner.zero_advantage_groups(self._begin(step, steps, identities))

    @users_errors()
    def step(
        self, step: int, steps: int, episodes: Path, identities: Sequence[int], dropped: Collection[int] = ()
    ) -> StepStats:
        """Trains on these taken groups, and writes them with their credit to the file `episodes`.

        The groups in `dropped` are written, and not trained on. It then forgets all taken groups.
        """
        groups = self._begin(step, steps, identities)
        explained = explanation(self._learner.methods.methods)
        result = self._learner.step(groups, step, steps, dropped)
        if groups:
            credits = [by_episode(group, result.credits.get(group.id)) for group in groups]
            write_episodes(episodes, step, list(zip(groups, credits, strict=True)), explained)
        stats = StepStats(
            result.sums,
            Counter(),
            Counter(),
            result.grad_norm,
            result.skipped_updates,
            self._flops(result.sums),
            self._peak_flops,
        )
        for credit in result.credits.values():
            stats.part_sums.update({name: float(np.nansum(part)) for name, part in credit.parts.items()})
            stats.part_counts.update({name: int((~np.isnan(part)).sum()) for name, part in credit.parts.items()})
        self._completed_step = step
        self._earlier_states = None
        return stats

    def completed_step(self) -> int | None:
        """Returns the step whose weights it holds, or None if an unfinished step has already updated them."""
        return self._completed_step

    @users_errors()
    def save(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        """Starts to save the last completed step in the background. Until it is written, no update is applied.

        Returns each method's state after that step, which all ranks share, and the files that the ranks are writing.
        """
        self._policy.release()
        return self._earlier_states or self._states(), self._saver.begin(folder, self._frozen)

    def finish_save(self) -> None:
        """Waits until this rank has written what `save` began, and raises `RunError` if that failed."""
        self._saver.finish()

    @users_errors()
    def load(self, folder: Path, states: Mapping[str, Any]) -> None:
        """Restores the weights, the optimiser, any frozen snapshot and each method's state from a checkpoint."""
        self._policy.release()
        load_checkpoint(self._learner.optimizer, folder)
        if self._learner.methods.requiring("frozen"):
            self.freeze()
            load_tensors(self._frozen, folder / FROZEN)
        for name, method in self._learner.methods.methods.items():
            method.restore(states[name])

    def export(self, folder: Path) -> None:
        """Writes the policy as a plain Hugging Face folder, with any adapter merged in."""
        export_model(self._policy, self._learner.chat, folder)

    def export_adapter(self, folder: Path) -> None:
        """Writes the LoRA adapter, if there is one, as a peft folder."""
        export_adapter(self._policy, self._learner.chat, folder)

    def _states(self) -> dict[str, Any]:
        return {name: method.state() for name, method in self._learner.methods.methods.items()}

    def _begin(self, step: int, steps: int, identities: Sequence[int]) -> list[Group]:
        """Prepares the credit methods and the random generators for a step, and returns the taken groups."""
        self._earlier_states = self._earlier_states or copy.deepcopy(self._states())
        groups = [self._groups[group_id] for group_id in identities]
        self._groups = {}
        # A method may draw from the global generators. Seeded by the step, they need no saving.
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(derive_seed("learner", self._seed, step, self._rank) % 2**32)
        self._learner.methods.begin(step, steps)
        return groups
