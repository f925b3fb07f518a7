"""Compares the resources that actors need with those that a machine or a cluster has."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from counterturn.envs.core.errors import require


@dataclass(frozen=True)
class Need:
    """The resources of one actor, which must all be on one node. CPU cores are reserved only on a cluster."""

    cpus: float = 0
    gpus: float = 0


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The total resources of this machine or of a Ray cluster."""

    is_cluster: bool
    cpus: float
    gpus: int
    gpus_on_a_node: int
    """The number of GPUs on the node that has the most."""

    def require_room(self, needs: Sequence[Need], parts: str, waits: bool = False) -> None:
        """Raises `InputError` unless the actors with these `needs` fit.

        `parts` describes them for the message. A plan that `waits` for an autoscaler may be larger than its cluster.
        """
        if waits and self.is_cluster:
            return
        name = "cluster" if self.is_cluster else "machine"
        advice = "Set cluster.wait to wait for an autoscaler" if self.is_cluster else "Set device=cpu to use none"
        gpus = math.ceil(sum(need.gpus for need in needs))
        cpus = round(sum(need.cpus for need in needs), 3)
        require(gpus <= self.gpus, f"This needs {gpus} GPUs ({parts}), and the {name} has {self.gpus}. {advice}.")
        require(
            cpus <= self.cpus,
            f"This needs {cpus:g} CPUs ({parts}), and the {name} has {self.cpus:g}. {advice}, or lower cluster.cpus.",
        )
        most_gpus = max(need.gpus for need in needs)
        require(
            most_gpus <= self.gpus_on_a_node,
            f"A replica needs {most_gpus:g} GPUs on one node, and the largest node has {self.gpus_on_a_node}.",
        )


UNLIMITED = Capacity(is_cluster=True, cpus=math.inf, gpus=sys.maxsize, gpus_on_a_node=sys.maxsize)
"""Stands for whatever hardware a recipe needs, where it is only sized."""


def this_machine() -> Capacity:
    """Returns this machine's capacity. Its CPUs count as unlimited, since local actors reserve none."""
    gpus = torch.cuda.device_count()
    return Capacity(is_cluster=False, cpus=math.inf, gpus=gpus, gpus_on_a_node=gpus)
