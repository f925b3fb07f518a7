"""Places, starts and kills actors through Ray, on this machine or on a cluster."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.rpc.process import collect_in_bulk
from counterturn.cluster.planning.capacity import Capacity, Need
from counterturn.cluster.planning.placement import Placement
from counterturn.cluster.runtime.actor_path import job_config
from counterturn.cluster.runtime.local_ray import PREPARED
from counterturn.cluster.store.job_code import JOB_VARIABLE
from counterturn.envs.core.errors import InputError, RunError, require

logger = logging.getLogger(__name__)

LEAST_WAIT = 20
"""The least number of seconds to wait for resources, since a run that has just ended may still hold them."""
ROOM_WAIT = 5
"""Seconds after which the pools' GPUs are taken not to fit beside the learner as Ray first placed it."""
RELEASE_WAIT = 1
"""Seconds for every node to report the GPUs of a removed placement group as free. Until then, Ray packs badly."""


class RayHost:
    """Hosts actors on the Ray that Counterturn starts on this machine.

    On one machine the actors mostly wait for each other, so none reserves a core. `cores` is the number of CPU cores on
    the smallest node.
    """

    def __init__(self) -> None:
        import ray

        self._ray: Any = ray
        cpus = (node["CPU"] for node in _nodes() if node.get("CPU"))
        self.cores = max(1, int(min(cpus, default=os.cpu_count() or 1)))

    async def reserve(self, placement: Placement, wait: float) -> None:
        """Does nothing, because planning has already checked this machine's resources."""
        pass

    def spawn(self, kind: type, need: Need, *, rank: int | None = None, beside_learner: bool = False) -> Any:
        """Starts an actor of the class `kind`, and returns its handle.

        Ray restarts it whenever it dies, unless it is a learner `rank`. `beside_learner` places it with rank 0.
        """
        pool_options = {"max_concurrency": 100_000, "max_restarts": -1} if rank is None else {}
        where = self._where(need, 0 if beside_learner else rank)
        # Ray would keep a record of every call, which is several for each turn.
        return self._ray.remote(num_gpus=need.gpus, enable_task_events=False, **pool_options, **where)(kind).remote()

    def _where(self, need: Need, bundle: int | None) -> dict[str, Any]:
        """Returns Ray's scheduling options for an actor. `bundle` is its index in the learner's placement group."""
        return {"num_cpus": 0}

    async def locate(self, handle: Any) -> tuple[str, int]:
        """Waits until the actor's process runs, and returns its node's address and its process id."""

        def where(actor: object) -> tuple[str, int]:
            from ray.util import get_node_ip_address

            gc.freeze()  # Each full collection would walk through all that torch and transformers have imported.
            if isinstance(actor, PoolActor):
                collect_in_bulk()
            return get_node_ip_address(), os.getpid()

        while True:
            call = handle.__ray_call__.remote(where)  # Ray's documented way to run a function in any actor.
            with suppress(self._ray.exceptions.ActorUnavailableError):  # It is being restarted.
                place: tuple[str, int] = await call
                return place
            await asyncio.sleep(0.5)

    def kill(self, handle: Any, *, restart: bool = False) -> None:
        """Kills an actor's process. With `restart`, Ray starts the actor again under the same handle."""
        self._ray.kill(handle, no_restart=not restart)


class ClusterHost(RayHost):
    """Hosts actors on a Ray cluster, where each reserves CPU cores and the learner has a placement group."""

    def __init__(self) -> None:
        super().__init__()
        self._homes: dict[Need, list[str]] = {}
        """For each size of actor, the nodes on which `reserve` found room for one that has not started yet."""

    async def reserve(self, placement: Placement, wait: float) -> None:
        """Waits until the whole plan fits the cluster, and then reserves the learner's placement group.

        A temporary placement group of every actor tests the fit, and shows an autoscaler what is missing. It raises
        `RunError` if a group is not placed in `wait` seconds, or `LEAST_WAIT` if that is longer.

        An actor with several GPUs needs them on one node. Where there is one, the pools' GPUs are held while the
        learner is placed, and each of their actors later starts on the node that held its share.
        """
        sizes = placement.sizes
        wait = max(wait, LEAST_WAIT)

        async def placed(group: Any) -> Any:
            began = time.monotonic()
            if not await asyncio.to_thread(group.wait, 2):
                logger.info(f"Waiting up to {wait:g} s for the cluster. {self._shortfall(placement)}")
            while not await asyncio.to_thread(group.wait, 1):
                if time.monotonic() - began > wait:
                    raise RunError(f"The plan found no place in {wait:g} s. {self._shortfall(placement)}")
            return group

        async def place_learner() -> None:
            rank, replica = placement.needs["learner"], placement.needs["replicas"]
            bundle = Need(rank.cpus + replica.cpus, rank.gpus + replica.gpus) if placement.colocated else rank
            if sizes["learner"]:
                # Ranks on GPUs talk fastest inside a node. On CPUs they would only take each other's cores.
                self._learner = await placed(
                    self._group([bundle] * sizes["learner"], "PACK" if rank.gpus else "SPREAD")
                )

        whole_plan = await placed(self._group(placement.actors(sizes), "PACK"))
        self._spread = not cluster_capacity().gpus
        await self._release(whole_plan)
        await place_learner()  # Before the replicas scatter over the nodes.

        self._homes = {}
        in_pools = sizes | {"learner": 0} | ({"replicas": 0} if placement.colocated else {})
        needs = [need for need in placement.actors(in_pools) if need.gpus]
        if all(need.gpus <= 1 for need in needs):
            return
        held = self._group(needs, "PACK")
        if sizes["learner"] and not await asyncio.to_thread(held.wait, ROOM_WAIT):
            # The learner has left its gaps on the wrong nodes. Its ranks fit any gap, so they now come second.
            self._ray.util.remove_placement_group(held)
            await self._release(self._learner)
            held = await placed(self._group(needs, "PACK"))
            await place_learner()
        nodes = self._ray.util.placement_group_table(await placed(held))["bundles_to_node_id"]
        for index, need in enumerate(needs):
            self._homes.setdefault(need, []).append(nodes[index])
        await self._release(held)

    async def _release(self, group: Any) -> None:
        self._ray.util.remove_placement_group(group)
        await asyncio.sleep(0 if self._spread else RELEASE_WAIT)

    def _group(self, needs: Sequence[Need], strategy: str) -> Any:
        bundles = [{"CPU": need.cpus} | ({"GPU": need.gpus} if need.gpus else {}) for need in needs]
        return self._ray.util.placement_group(bundles, strategy=strategy)

    def _shortfall(self, placement: Placement) -> str:
        """Describes what the plan needs, and what the cluster has in all and has free."""
        needs = placement.actors(placement.sizes)
        total = cluster_capacity()
        free = self._ray.available_resources()
        return (
            f"It needs {sum(need.gpus for need in needs):g} GPUs and {sum(need.cpus for need in needs):g} CPUs "
            f"({placement.parts(placement.sizes)}), and the cluster has {total.gpus} GPUs and {total.cpus:g} CPUs, "
            f"of which {free.get('GPU', 0):g} and {free.get('CPU', 0):g} are free."
        )

    def _where(self, need: Need, bundle: int | None) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

        # By default, Ray keeps an actor that needs no GPU off the nodes that have one, while the others have room.
        strategy: Any = "SPREAD" if self._spread else "DEFAULT"
        if bundle is not None:
            strategy = PlacementGroupSchedulingStrategy(self._learner, bundle)
        elif homes := self._homes.get(need):
            strategy = NodeAffinitySchedulingStrategy(homes.pop(), soft=True)  # If that node dies, any other will do.
        return {"num_cpus": need.cpus, "scheduling_strategy": strategy}


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def cluster_capacity() -> Capacity:
    """Returns the total resources of the connected cluster's live nodes."""
    nodes = _nodes()
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    cpus = sum(node.get("CPU", 0) for node in nodes)
    return Capacity(is_cluster=True, cpus=cpus, gpus=sum(gpus), gpus_on_a_node=max(gpus))


@contextmanager
def connected(address: str | None, debug: bool = False) -> Iterator[Capacity | None]:
    """Connects to the cluster at `address`, or to the one that runs this process as a job, and yields its capacity.

    It yields None if there is neither, or with `debug`.
    """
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
