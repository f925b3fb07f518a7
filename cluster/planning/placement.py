"""Decides which devices the learner and the pools take, and how weights are synced between them."""

from collections.abc import Mapping
from dataclasses import dataclass

from counterturn.actors.llm.roles import role_groups
from counterturn.actors.scorer.actor import POOLS
from counterturn.actors.weight_sync.broadcast import Transport
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.capacity import Capacity, Need, this_machine
from counterturn.envs.core.errors import require

GPU_MEMORY = {False: 0.85, True: 0.4}
"""vLLM's default share of a GPU: without colocation, where a weight sync needs the rest, and with it."""


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The size and the resources of each pool of actors, and the transport of the weight sync."""

    device: str
    colocated: bool
    """Whether the one learner rank and the one replica are colocated, and take turns on one device."""
    max_lag: int
    """The staleness bound in effect, which is 0 with colocation."""
    sizes: dict[str, int]
    """The initial size of `learner`, `replicas`, `workers`, `sandboxes`, and any frozen, scorer or LLM pools."""
    needs: dict[str, Need]
    """The resources of one actor of each pool."""
    gpu_memory: float
    transport: Transport
    receivers: int
    """The number of processes of each replica that join the weight broadcast."""

    def actors(self, sizes: Mapping[str, int]) -> list[Need]:
        """Returns the resources of every actor, for pools of these sizes."""
        return [self.needs[name] for name, size in sizes.items() for _ in range(size)]

    def parts(self, sizes: Mapping[str, int]) -> str:
        """Describes pools of these sizes in words, for messages."""
        each = f" of {gpus:g} GPUs" if (gpus := self.needs["replicas"].gpus) > 1 else ""
        helpers = "".join(
            f"{size} of {name}{f' with {gpus:g} GPUs each' if (gpus := self.needs[name].gpus) else ''}, "
            for name, size in sizes.items()
            if "llm." in name
        )
        frozen = f"{sizes['frozen']} frozen replicas{each}, " if "frozen" in sizes else ""
        scorers = sum(sizes.get(name, 0) for name in POOLS.values())
        helpers += f"{scorers} scorers, " * bool(scorers)
        return (
            f"{sizes['learner']} learner ranks, {sizes['replicas']} replicas{each}, {frozen}{helpers}"
            f"{sizes['workers']} workers and {sizes['sandboxes']} sandboxes"
        )


def _device(recipe: Recipe, capacity: Capacity) -> str:
    return "cpu" if recipe.device == "cpu" or (recipe.device == "auto" and not capacity.gpus) else "cuda"


def choose_device(recipe: Recipe, needed_for: str) -> str:
    """Returns the device for a command that computes in this process. `needed_for` names it in an error."""
    device = _device(recipe, machine := this_machine())
    machine.require_room([Need(gpus=device == "cuda")], needed_for)
    return device


def place(recipe: Recipe, capacity: Capacity, *, training: bool, with_learner: bool = True) -> Placement:
    """Returns the placement of a recipe's actors, or raises `InputError` if they do not fit the capacity."""
    rollout = recipe.rollout
    cluster = recipe.cluster
    ranks = recipe.learner.ranks if training and with_learner else 0
    single = ranks == rollout.replicas == rollout.tensor_parallel == 1
    require(
        single or not (ranks and rollout.share_gpu),
        "rollout.share_gpu=true needs learner.ranks, rollout.replicas and rollout.tensor_parallel to be 1.",
    )
    device = _device(recipe, capacity)
    one_gpu = device == "cuda" and capacity.gpus == 1
    colocated = single and (one_gpu if rollout.share_gpu is None else rollout.share_gpu)

    vllm = rollout.engine == "vllm"
    gpu_share = 0 if device == "cpu" else 0.5 if colocated else 1
    # NCCL refuses two ranks on one device. An adapter goes to the replica's own process, which writes it for vLLM.
    reloads = vllm and recipe.learner.lora
    helpers = {name: group.common for name, group in role_groups(recipe.roles).items()}
    on_gpu = {name: (device if role.device == "auto" else role.device) == "cuda" for name, role in helpers.items()}
    learning = sorted({bool(scorer.lr) for scorer in recipe.credit_pipeline.scorers.values()}) if training else []
    placement = Placement(
        device=device,
        colocated=colocated,
        max_lag=0 if colocated else rollout.max_lag,
        sizes={
            "learner": ranks,
            "replicas": rollout.replicas,
            "workers": rollout.workers,
            "sandboxes": rollout.sandboxes,
            **({"frozen": rollout.frozen_replicas} if training and recipe.credit_pipeline.requiring("frozen") else {}),
            **{POOLS[learns]: 1 if learns else rollout.scorers for learns in learning},
            **{name: role.replicas for name, role in helpers.items()},
        },
        needs={
            "learner": Need(cluster.cpus, gpu_share),
            "replicas": Need(cluster.cpus, gpu_share * rollout.tensor_parallel),
            "frozen": Need(cluster.cpus, (device == "cuda") * rollout.tensor_parallel),
            "workers": Need(cluster.cpus),
            "sandboxes": Need(cluster.sandbox_cpus or cluster.cpus),
            **dict.fromkeys(POOLS.values(), Need(cluster.cpus, (device == "cuda") * rollout.scorer_gpus)),
            **{name: Need(cluster.cpus, on_gpu[name] * role.tensor_parallel) for name, role in helpers.items()},
        },
        gpu_memory=rollout.gpu_memory or GPU_MEMORY[colocated],
        transport="gloo" if device == "cpu" or colocated or reloads else "nccl",
        receivers=1 if reloads else rollout.tensor_parallel,
    )
    capacity.require_room(placement.actors(placement.sizes), placement.parts(placement.sizes), cluster.wait > 0)
    return placement
