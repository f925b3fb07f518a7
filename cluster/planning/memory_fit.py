"""Compares a plan's memory with the size of its GPUs, and says which settings would make it fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from counterturn.actors.inference.engine import EngineOptions
from counterturn.actors.llm.roles import role_groups
from counterturn.cluster.config.llm_section import context_of
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.memory import GIB, rank_memory, replica_memory
from counterturn.cluster.planning.memory_choice import choose_memory_use
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.planning.rank_work import SMALLEST_BUDGET, RankWork
from counterturn.envs.core.errors import InputError
from counterturn.learner.model.blocks.checkpointing import MemoryUse
from counterturn.learner.model.families import is_decoder
from counterturn.learner.model.loading import is_quantised, whole_config

RESERVE = 1.5 * GIB
"""What a process takes of a GPU besides its tensors: CUDA's context, NCCL's buffers and the kernels' workspaces."""
SPARE = 0.05
"""A plan that leaves less than this share of a GPU free gets a warning, since the allocator fragments."""
MOST_RANKS = 256


@dataclass(frozen=True)
class Demand:
    """Something that each GPU must hold."""

    what: str
    """The start of a sentence that names it, with its figures."""
    least: float
    """The bytes of the smallest GPU on which it fits."""
    advice: str = ""
    work: RankWork | None = None
    """For a rank's demand, the work whose settings a remedy would change."""


class PlanMemory:
    """The memory that each kind of a plan's actors needs. It reads only the models' configurations."""

    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        self._plan = plan
        self._model = ModelSizes.of(recipe.model.path)
        self._work = RankWork.of(recipe, plan.placement.device, plan.max_context)
        self._rank = rank_memory(self._model, self._work)
        self._replica = replica_memory(self._model, self._work.dtype, recipe.rollout.tensor_parallel, plan.max_context)

    def describe(self) -> dict[str, float]:
        """Returns the figures that `counterturn check` prints, in GiB. `gpu` is the smallest GPU that fits them all."""
        learner = self._plan.recipe.learner
        snapshot = "frozen" in self._plan.placement.sizes
        parts = {
            "rank_state": self._rank.state,
            "rank_activations": self._rank.working,
            "rank_peak": self._rank.peak,
            "rank_host": self._rank.offloaded
            + snapshot * self._work.dtype.itemsize * self._rank.trained / learner.ranks,
            "replica_weights": self._replica[0],
            "replica_context": self._replica[1],
        }
        if self._plan.placement.device == "cuda":
            parts["gpu"] = max(demand.least for demand in self._demands(self._work))
        return {name: round(count / GIB, 3) for name, count in parts.items()}

    def require_fit(self, sizes: Sequence[int]) -> list[str]:
        """Raises `InputError` if the plan fits none of the GPUs of these `sizes`, and returns warnings if it may not.

        Episodes seldom come near a model's own limit on tokens, so one of that length counts for a refusal only if
        the recipe sets `rollout.max_context`.
        """
        if not sizes:
            return []
        longest = self._plan.recipe.rollout.max_context or min(self._work.budget, self._work.longest)
        for demand in self._demands(replace(self._work, longest=longest)):
            if demand.least > max(sizes):
                raise InputError(_shortfall(demand, self._model, max(sizes)))
        mixed = " Ray may place it on any of the GPUs, of which this is the smallest." * (max(sizes) > min(sizes))
        return [
            _shortfall(demand, self._model, min(sizes)) + mixed
            for demand in self._demands(self._work)
            if demand.least > min(sizes) * (1 - SPARE * bool(demand.work))
        ]

    def use_of(self, free: float, fused: bool | None = None) -> MemoryUse:
        """Returns the settings for ranks that find `free` bytes, as `free_memory` counts them.

        `fused` says whether their layers did turn out fused.
        """
        work = self._work if fused is None else replace(self._work, fused=fused)
        return choose_memory_use(self._model, work, self.room(free))

    def room(self, free: float) -> float:
        """Returns the bytes that one rank's peak may reach, if it finds `free` bytes."""
        return _room(self._work, free) - (self._beside() if self._work.device == "cuda" else 0)

    def _beside(self) -> float:
        """Returns what a colocated replica takes through a step: vLLM sleeps, and the embedded engine stays."""
        vllm = self._plan.recipe.rollout.engine == "vllm"
        return self._plan.placement.colocated * (RESERVE + (0 if vllm else self._replica[0]))

    def _demands(self, work: RankWork) -> Iterator[Demand]:
        placement, rollout = self._plan.placement, self._plan.recipe.rollout
        weights, context = self._replica
        vllm = rollout.engine == "vllm"
        if placement.sizes["learner"]:
            yield from _rank_demands(self._model, work, self._beside())

        # vLLM refuses to start unless one whole context fits, and the embedded engine takes what it uses.
        context *= vllm or bool(rollout.max_context)
        share = placement.gpu_memory if vllm else 1
        yield _engine_demand("A replica", "rollout", weights, context, share)
        if placement.colocated and vllm:
            kept = self._rank.state - self._rank.gradients
            yield Demand(
                f"Between steps the learner keeps {kept / GIB:.1f} GiB, and vLLM takes {share:.0%} of their GPU",
                (kept + RESERVE) / max(1 - share, 0.001),
                "Lower rollout.gpu_memory, or set learner.lora_rank or learner.cpu_offload.",
            )
        yield from _helper_demands(self._plan)


def _room(work: RankWork, free: float) -> float:
    """Returns the bytes that a rank's tensors may take. On CPUs, all the ranks may be on one host."""
    return free - SPARE * (free + RESERVE) if work.device == "cuda" else free / work.options.ranks


def _engine_demand(subject: str, section: str, weights: float, context: float, share: float) -> Demand:
    within = f", within {share:.0%} of it" if share < 1 else ""
    more = " or rollout.gpu_memory" * (section == "rollout" and share < 1)
    return Demand(
        f"{subject} needs {weights / GIB:.1f} GiB of each GPU for its weights and {context / GIB:.1f} for one whole "
        f"context{within}",
        (weights + context + RESERVE) / share,
        f"Raise {section}.tensor_parallel{more}, or lower {section}.max_context.",
    )


def _helper_demands(plan: Plan) -> Iterator[Demand]:
    for name, group in role_groups(plan.recipe.roles).items():
        role = group.common
        if role.url or not plan.placement.needs[name].gpus:
            continue
        config = whole_config(role.model)
        if is_quantised(config) or not is_decoder(config):  # vLLM may serve it, but transformers cannot size it.
            continue
        vllm = role.engine == "vllm"
        model = ModelSizes.of(role.model)
        weights, context = replica_memory(model, torch.bfloat16, role.tensor_parallel, vllm * context_of(group))
        yield _engine_demand(name, name, weights, context, EngineOptions.gpu_memory if vllm else 1)


def _rank_demands(model: ModelSizes, work: RankWork, beside: float) -> Iterator[Demand]:
    rank = rank_memory(model, work)
    yield Demand(
        f"A rank's weights and optimiser need {rank.state / GIB:.1f} GiB, and {work.tokens:,} tokens at once may "
        f"need {rank.working / GIB:.1f} more",
        rank.peak + RESERVE + beside,
        work=work,
    )


def _shortfall(demand: Demand, model: ModelSizes, size: int) -> str:
    """Returns the message for a demand that does not fit a GPU of `size` bytes, or only just does."""
    advice = demand.advice
    if work := demand.work:
        others = demand.least - rank_memory(model, work).peak
        advice = _remedy(model, work, size * (1 - SPARE) - others)
    return f"{demand.what}. That takes a GPU of {demand.least / GIB:.1f} GiB, and a GPU has {size / GIB:.1f}. {advice}"


def _remedy(model: ModelSizes, work: RankWork, room: float) -> str:
    """Returns a sentence with the settings under which a rank's peak is at most `room` bytes."""

    def fits(changed: RankWork) -> bool:
        return rank_memory(model, changed).peak <= room

    first = ""
    if work.options.activation_checkpointing is False:
        work = work.with_options(activation_checkpointing=True)
        first = "learner.activation_checkpointing=true"
        if fits(work):
            return f"It fits with {first}."
    found = [next((keys for keys, changed in ladder if fits(changed)), None) for ladder in _ladders(model, work)]
    if not any(found):
        return (
            "No one setting makes it fit. Combine a lower learner.token_budget and rollout.max_context with "
            "learner.lora_rank, learner.cpu_offload or more learner.ranks."
        )
    return f"It fits with {first and f'{first} and '}any of these: {'; '.join(filter(None, found))}."


def _ladders(model: ModelSizes, work: RankWork) -> list[list[tuple[str, RankWork]]]:
    """Returns the ways to save memory, each as ever stronger settings with the work that they lead to."""
    options = work.options

    def shorter(tokens: int) -> tuple[str, RankWork]:
        keys = [f"learner.token_budget={tokens}"] * (tokens < work.budget)
        keys += [f"rollout.max_context={tokens}"] * (tokens < work.longest)
        changed = work.with_options(token_budget=min(tokens, options.token_budget))
        return " with ".join(keys), replace(changed, longest=min(tokens, work.longest))

    most = max(work.budget, work.longest)
    lengths = [2**power for power in reversed(range(most.bit_length())) if SMALLEST_BUDGET <= 2**power < most]
    ranks = [options.ranks << power for power in range(1, 9) if options.ranks << power <= MOST_RANKS]
    splits = range(options.context_parallel + 1, options.ranks + 1) if work.attention == "tree" else ()
    may_offload = work.may_shard and not options.cpu_offload
    return [
        list(map(shorter, lengths)),
        [
            (f"learner.context_parallel={count}", work.with_options(context_parallel=count))
            for count in splits
            if options.ranks % count == model.heads % count == 0
        ],
        [(f"learner.ranks={count}", work.with_options(ranks=count)) for count in ranks if work.may_shard],
        [("learner.lora_rank=32", work.with_options(lora_rank=32))] * (not options.lora),
        [("learner.cpu_offload=true", work.with_options(cpu_offload=True))] * may_offload,
    ]


def _sft_work(recipe: Recipe, device: str, longest: int) -> RankWork:
    alone = replace(recipe, learner=replace(recipe.learner, ranks=1, context_parallel=1, cpu_offload=False))
    return replace(RankWork.of(alone, device, longest), probes=False, reference=False, teacher=None, may_shard=False)


def sft_memory_use(recipe: Recipe, device: str, longest: int, free: float, fused: bool) -> MemoryUse:
    """Returns the settings for `sft` on a device with `free` bytes, for episodes of at most `longest` tokens."""
    work = replace(_sft_work(recipe, device, longest), fused=fused)
    return choose_memory_use(ModelSizes.of(recipe.model.path), work, _room(work, free))


def require_sft_memory(recipe: Recipe, device: str) -> None:
    """Raises `InputError` if `sft`, which trains on one GPU, will not fit a full micro-batch there."""
    if device != "cuda" or recipe.sft.scratch:
        return
    work = _sft_work(recipe, device, SMALLEST_BUDGET)
    model, size = ModelSizes.of(recipe.model.path), torch.cuda.get_device_properties(0).total_memory
    for demand in _rank_demands(model, work, 0):
        if demand.least > size:
            raise InputError(_shortfall(demand, model, size))
