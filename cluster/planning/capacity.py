"""What actors need, against what a machine or a cluster has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from counterturn.envs.core.errors import require


@dataclass(frozen=True)
class Need:
    """Of one actor, on one node. Cores are reserved only on a cluster."""

    cpus: float = 0
    gpus: float = 0


@dataclass(frozen=True, kw_only=True)
class Capacity:
    is_cluster: bool
    cpus: float
    gpus: int
    gpus_on_a_node: int
    """On the node that has the most."""

    def require_room(self, needs: Sequence[Need], parts: str, waits: bool = False) -> None:
        """`parts` says what the needs are for. A plan that `waits` for an autoscaler may be larger than its cluster."""
        if waits and self.is_cluster:
            return
        name = "cluster" if self.is_cluster else "machine"
        advice = "Set cluster.wait to wait for an autoscaler" if self.is_cluster else "Set device=cpu to use none"
        gpus, cpus = math.ceil(sum(own.gpus for own in needs)), round(sum(own.cpus for own in needs), 3)
        require(gpus <= self.gpus, f"This needs {gpus} GPUs ({parts}), and the {name} has {self.gpus}. {advice}.")
        require(
            cpus <= self.cpus,
            f"This needs {cpus:g} CPUs ({parts}), and the {name} has {self.cpus:g}. {advice}, or lower cluster.cpus.",
        )
        together = max(own.gpus for own in needs)
        require(
            together <= self.gpus_on_a_node,
            f"A replica needs {together:g} GPUs on one node, and the largest node has {self.gpus_on_a_node}.",
        )


def this_machine() -> Capacity:
    gpus = torch.cuda.device_count()
    return Capacity(is_cluster=False, cpus=math.inf, gpus=gpus, gpus_on_a_node=gpus)
