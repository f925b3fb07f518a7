"""Actors on Ray, which places and restarts them: on this machine, or on a cluster."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from counterturn.cluster.planning.capacity import Capacity, Need
from counterturn.cluster.planning.placement import Placement
from counterturn.cluster.runtime.actor_path import job_config
from counterturn.cluster.runtime.local_ray import PREPARED
from counterturn.cluster.store.job_code import JOB_VARIABLE
from counterturn.envs.core.errors import InputError, RunError, require

logger = logging.getLogger(__name__)

LEAST_WAIT = 20
"""Seconds, in which a run that has just ended gives its resources back."""


class RayHost:
    """On one machine the actors mostly wait for each other, so none reserves a core."""

    def __init__(self) -> None:
        import ray

        self._ray: Any = ray
        self.cores = max(1, int(min((own["CPU"] for own in _nodes() if own.get("CPU")), default=os.cpu_count() or 1)))

    async def reserve(self, placement: Placement, wait: float) -> None:
        pass

    def spawn(self, kind: type, need: Need, *, rank: int | None = None, beside_learner: bool = False) -> Any:
        life = {"max_concurrency": 100_000, "max_restarts": -1} if rank is None else {}
        where = self._where(need, 0 if beside_learner else rank)
        # Ray would keep a record of every call, which is several for each turn.
        return self._ray.remote(num_gpus=need.gpus, enable_task_events=False, **life, **where)(kind).remote()

    def _where(self, need: Need, bundle: int | None) -> dict[str, Any]:
        return {"num_cpus": 0}

    async def locate(self, handle: Any) -> tuple[str, int]:
        def where(_: object) -> tuple[str, int]:
            from ray.util import get_node_ip_address

            gc.freeze()  # Each full collection would walk through all that torch and transformers have imported.
            return get_node_ip_address(), os.getpid()

        while True:
            call = handle.__ray_call__.remote(where)
            with suppress(self._ray.exceptions.ActorUnavailableError):  # It is being restarted.
                place: tuple[str, int] = await call
                return place
            await asyncio.sleep(0.5)

    def kill(self, handle: Any, *, restart: bool = False) -> None:
        self._ray.kill(handle, no_restart=not restart)


class ClusterHost(RayHost):
    async def reserve(self, placement: Placement, wait: float) -> None:
        """A placement group of the whole plan tells whether it fits, and shows an autoscaler what is missing."""
        sizes, wait = placement.sizes, max(wait, LEAST_WAIT)

        async def placed(group: Any) -> Any:
            began = time.monotonic()
            if not await asyncio.to_thread(group.wait, 2):
                logger.info(f"Waiting up to {wait:g} s for the cluster. {self._shortfall(placement)}")
            while not await asyncio.to_thread(group.wait, 1):
                if time.monotonic() - began > wait:
                    raise RunError(f"The plan found no place in {wait:g} s. {self._shortfall(placement)}")
            return group

        self._ray.util.remove_placement_group(await placed(self._group(placement.actors(sizes), "PACK")))

        # Ranks on GPUs talk fastest inside a node. On CPUs they would only take each other's cores.
        self._spread = not cluster_capacity().gpus
        rank, replica = placement.needs["learner"], placement.needs["replicas"]
        bundle = Need(rank.cpus + replica.cpus, rank.gpus + replica.gpus) if placement.shared else rank
        if sizes["learner"]:  # Before the replicas scatter over the nodes.
            self._learner = await placed(self._group([bundle] * sizes["learner"], "PACK" if rank.gpus else "SPREAD"))

    def _group(self, needs: Sequence[Need], strategy: str) -> Any:
        bundles = [{"CPU": own.cpus} | ({"GPU": own.gpus} if own.gpus else {}) for own in needs]
        return self._ray.util.placement_group(bundles, strategy=strategy)

    def _shortfall(self, placement: Placement) -> str:
        needs, has, free = placement.actors(placement.sizes), cluster_capacity(), self._ray.available_resources()
        return (
            f"It needs {sum(own.gpus for own in needs):g} GPUs and {sum(own.cpus for own in needs):g} CPUs "
            f"({placement.parts(placement.sizes)}), and the cluster has {has.gpus} GPUs and {has.cpus:g} CPUs, "
            f"of which {free.get('GPU', 0):g} and {free.get('CPU', 0):g} are free."
        )

    def _where(self, need: Need, bundle: int | None) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # By default, Ray keeps an actor that needs no GPU off the nodes that have one, while the others have room.
        anywhere = "SPREAD" if self._spread else "DEFAULT"
        strategy = anywhere if bundle is None else PlacementGroupSchedulingStrategy(self._learner, bundle)
        return {"num_cpus": need.cpus, "scheduling_strategy": strategy}


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def cluster_capacity() -> Capacity:
    nodes = _nodes()
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    cpus = sum(node.get("CPU", 0) for node in nodes)
    return Capacity(is_cluster=True, cpus=cpus, gpus=sum(gpus), gpus_on_a_node=max(gpus))


@contextmanager
def joined(address: str | None, debug: bool = False) -> Iterator[Capacity | None]:
    """Joins the cluster at `address`, or the one whose job this process is. Gives None where there is neither."""
    require(not (address and debug), "--debug runs in this process, so it takes no --address.")
    if debug or not (address or JOB_VARIABLE in os.environ):
        yield None
        return
    require(
        "://" not in (address or ""),
        "On a node of the cluster, --address takes its head's HOST:PORT. From elsewhere, use `counterturn submit`.",
    )
    import ray

    try:
        ray.init(
            address=address or "auto", logging_level=logging.ERROR, runtime_env=dict(PREPARED), job_config=job_config()
        )
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address or 'auto'}: {error}") from error
    try:
        yield cluster_capacity()
    finally:
        ray.shutdown()
