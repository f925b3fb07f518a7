"""Runs every check of `counterturn doctor` in order, on this machine or on a Ray cluster."""

import asyncio
import os
import socket
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from counterturn.cluster.doctor.replicas import BROADCAST, SLEEP, VLLM, Replicas
from counterturn.cluster.runtime.local_ray import environment
from counterturn.cluster.store.job_code import JOB_VARIABLE
from counterturn.envs.core.errors import require
from counterturn.learner.doctor import checks
from counterturn.learner.doctor.examination import Examination, Site
from counterturn.learner.doctor.node import LocalNode, Slot, this_node
from counterturn.learner.doctor.report import Check, Findings, Skipped

FOLDER = Check(
    "folder",
    60,
    "Give --out a folder that can be written to. On a cluster, every node must mount it at the same path, from a file "
    "system whose flock works between nodes, such as NFSv4, or Lustre mounted with flock.",
)
TRAINING = Check(
    "training",
    300,
    "Mend any failure above first. Ray also needs a TMPDIR with a short path, and on a cluster free cores and GPUs. "
    f"If that is not it, {checks.REPORT_IT}",
)
*_ON_ONE_DEVICE, FSDP = checks.CHECKS
CHECKS = (*_ON_ONE_DEVICE, FOLDER, FSDP, VLLM, SLEEP, BROADCAST, TRAINING)
MOST_RANKS = 2
"""The run takes at most this many learner ranks, since the check of FSDP has tried every GPU."""


def examine(chosen: Sequence[str], out: Path, address: str | None, timeout: float | None) -> dict[str, Any]:
    """Runs the `chosen` checks, or all, prints each line as it is known, and returns the report.

    `out` is where runs will be kept. Inside a Ray job it checks that job's cluster, as it does the one at `address`.
    """
    checks.require_known(list(chosen), CHECKS, timeout)
    require(out.is_dir(), f"--out must be a folder that exists, and {out} is not.")
    doctor = _Doctor(Examination(chosen, timeout), out.absolute())
    with doctor.cleanup:
        # Importing the self-check or Ray's host makes torch create this folder.
        caches = doctor.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="counterturn-"))
        doctor.cleanup.enter_context(environment({"TORCHINDUCTOR_CACHE_DIR": caches}))
        if address or JOB_VARIABLE in os.environ:
            from counterturn.cluster.runtime.ray_host import connected

            doctor.cleanup.enter_context(connected(address))
            doctor.on_cluster = True
        asyncio.run(doctor.run())
    return doctor.examination.report()


class _Doctor:
    """The checks that need more than the learner. `cleanup` removes the folders that they make."""

    def __init__(self, examination: Examination, out: Path) -> None:
        self.examination = examination
        self.cleanup = ExitStack()
        self.on_cluster = False
        self._out = out

    async def run(self) -> None:
        examination = self.examination
        address = gpus = None
        try:
            if self.on_cluster:
                from counterturn.cluster.doctor.ray_nodes import head_address, ray_nodes

                address, nodes = head_address(), ray_nodes()
                examination.nodes = dict(nodes)
                gpus = {name: node.gpus for name, node in nodes.items()}
            else:
                examination.nodes = {socket.gethostname(): this_node()}
            await checks.check_devices(examination, gpus)
            await examination.run(FOLDER, self._folder)
            await examination.run(FSDP, partial(self._meeting, partial(checks.fsdp, examination)))
            await examination.stop_workers()

            replicas = Replicas(examination)
            await examination.run(VLLM, replicas.vllm)
            await examination.run(SLEEP, replicas.sleep)
            await examination.run(BROADCAST, partial(self._meeting, replicas.broadcast))
            await replicas.close()
            await examination.run(TRAINING, partial(self._training, replicas, address))
        finally:
            await examination.close_nodes()

    def _new_folder(self, shared: bool) -> Path:
        """Returns an empty folder that lasts until the end: in `--out` if it is `shared`, and otherwise anywhere."""
        if shared and self.examination.has_failed(FOLDER):
            raise Skipped("It needs the folder, which has failed above.")
        parent = self._out if shared else None
        folder = tempfile.TemporaryDirectory(prefix=".counterturn-doctor-", dir=parent, ignore_cleanup_errors=True)
        return Path(self.cleanup.enter_context(folder))

    async def _meeting(self, find: Callable[[Path], Awaitable[Findings]]) -> Findings:
        """Runs a check whose processes find each other through a file, in the place where a run's would."""
        return await find(self._new_folder(shared=self.on_cluster))

    async def _folder(self) -> Findings:
        """Has every node write a file and read another's, and try for a lock that the first node holds."""
        folder, module = self._new_folder(shared=True), f"{__package__}.folder"
        sites = [Site(name, Slot(None)) for name in self.examination.facts]
        together = partial(self.examination.together, FOLDER)
        shares = await together({site: (f"{module}:write_share", folder, site.node) for site in sites})
        written = [{site.node: checksum} for site, (checksum, _) in zip(sites, shares, strict=True)]
        holder, *others = sites
        others.append(holder.neighbour())
        await together({site: (f"{module}:read_shares", folder, of) for site, of in zip(others, written, strict=True)})
        await together({holder: (f"{module}:hold_lock", folder)})
        for site in others:  # One at a time, or they would keep each other out.
            await together({site: (f"{module}:require_locked", folder)})
        await together({holder: (f"{module}:release_lock",)})
        return {str(site): figures for site, (_, figures) in zip(sites, shares, strict=True)}

    async def _training(self, replicas: Replicas, address: str | None) -> Findings:
        """Frees every device, and trains the demo from this machine."""
        examination, first = self.examination, self.examination.sites[0]
        if first.device == "cuda" and examination.has_failed(checks.GPU):
            raise Skipped("Ray might give it a GPU that has failed above.")
        out = self._new_folder(shared=True) / "run"
        ranks = max(1, min(MOST_RANKS, len(examination.sites) - 1))
        overrides = [f"rollout.engine={replicas.engine}", f"learner.ranks={ranks}"]
        if replicas.engine == "vllm":
            overrides.append(f"rollout.gpu_memory={await replicas.memory_share()}")
        await examination.close_nodes()

        driver = Site(socket.gethostname(), Slot(None))
        examination.nodes = {driver.node: LocalNode()}
        function = f"{__package__}.training:check_training"
        return await examination.each(TRAINING, [driver], function, first.device, overrides, out, address)
