"""Runs on a Ray session that the caller has started, and that outlives the run."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from counterturn.actors.rpc.actor import remote_result
from counterturn.actors.rpc.process import THREADS, prepare
from counterturn.cluster.planning.capacity import Capacity, Need
from counterturn.cluster.runtime.local_ray import PREPARED
from counterturn.cluster.runtime.ray_host import ClusterHost, cluster_capacity, connected
from counterturn.envs.core.errors import require


@contextmanager
def cluster_in_use(address: str | None, debug: bool) -> Iterator[Capacity | None]:
    """Yields the capacity of the caller's Ray session if there is one, and otherwise what `connected` yields."""
    ray = sys.modules.get("ray")
    if debug or not (ray and ray.is_initialized()):
        with connected(address, debug) as cluster:
            yield cluster
        return
    require(not address, "This process already has a Ray session, which the run uses. Leave out the address.")
    require(
        not ray.util.client.ray.is_connected(),
        "A run's driver must be on a node of the cluster, and a ray:// client is not. Use `counterturn submit`.",
    )
    yield cluster_capacity()


class SessionHost(ClusterHost):
    """Hosts actors in a Ray session that may outlive the run.

    It tracks its actors and placement groups so that `close` can release them. It also prepares each actor's process if
    the session was started without Counterturn's setup hook.
    """

    def __init__(self) -> None:
        super().__init__()
        self._prepared = PREPARED.items() <= self._ray.get_runtime_context().runtime_env.items()
        self._actors: list[Any] = []
        self._groups: list[Any] = []

    def spawn(self, kind: type, need: Need, *, rank: int | None = None, beside_learner: bool = False) -> Any:
        """Starts an actor, and keeps its handle for `close`."""
        self._actors.append(handle := super().spawn(kind, need, rank=rank, beside_learner=beside_learner))
        return handle

    def kill(self, handle: Any, *, restart: bool = False) -> None:
        """Kills an actor's process, and forgets the actor unless it restarts."""
        super().kill(handle, restart=restart)
        self._actors = [actor for actor in self._actors if restart or actor is not handle]

    async def locate(self, handle: Any) -> tuple[str, int]:
        """Returns the actor's address and process id, and prepares its process if the session has not."""
        place = await super().locate(handle)
        if not self._prepared:
            await remote_result(handle.__ray_call__.remote(lambda _: prepare()))
        return place

    def close(self) -> None:
        """Kills the run's actors and removes its placement groups. The session stays up."""
        for handle in self._actors:
            self.kill(handle)
        for group in self._groups:
            self._ray.util.remove_placement_group(group)

    def _group(self, needs: Sequence[Need], strategy: str) -> Any:
        self._groups.append(group := super()._group(needs, strategy))
        return group

    def _where(self, need: Need, bundle: int | None) -> dict[str, Any]:
        variables = {name: os.environ.get(name, value) for name, value in THREADS.items()}
        return super()._where(need, bundle) | ({} if self._prepared else {"runtime_env": {"env_vars": variables}})
