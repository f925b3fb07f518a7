"""Runs checks on the workers of one or more nodes, and collects the report."""

import asyncio
import pickle
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from counterturn.learner.doctor.node import Node, Slot
from counterturn.learner.doctor.redaction import redact
from counterturn.learner.doctor.report import Check, Failed, Findings, Skipped, make_line, render_line
from counterturn.learner.doctor.worker import as_failure

GRACE_SECONDS = 5
"""After a member of a collective fails, the others get this long to fail too, since the first may be only a victim."""


@dataclass(frozen=True)
class Site:
    """A worker of one node. Its `str` is the place that the report names."""

    node: str
    slot: Slot

    @property
    def device(self) -> str:
        """The device that the worker computes on: `cpu`, or `cuda`, which is the one GPU that it sees."""
        return "cpu" if self.slot.gpu is None else "cuda"

    def neighbour(self) -> "Site":
        """Returns another worker on the same device."""
        return replace(self, slot=self.slot._replace(number=self.slot.number + 1))

    def __str__(self) -> str:
        gpu = "" if self.slot.gpu is None else f" GPU {self.slot.gpu}"
        return f"{self.node}{gpu}" + (f" process {self.slot.number + 1}" if self.slot.number else "")


class Examination:
    """Owns the lines of the report, and prints each as its check ends. No error in a check reaches its caller.

    Only the `chosen` checks run, or all if there are none. A `timeout` replaces every check's own time limit.
    """

    def __init__(self, chosen: Collection[str] = (), timeout: float | None = None) -> None:
        self._chosen = chosen
        self._timeout = timeout
        self._began = time.monotonic()
        self._lines: dict[str, dict[str, Any]] = {}
        self.nodes: dict[str, Node] = {}
        self.facts: dict[str, dict[str, Any]] = {}
        """The description of each node that has answered."""
        self.sites: list[Site] = []
        """A worker for each GPU that works. Where there are no GPUs, there is one for each node."""

    def wants(self, check: Check) -> bool:
        """Says whether the check was asked for."""
        return not self._chosen or check.name in self._chosen

    def has_failed(self, check: Check) -> bool:
        """Says whether the check has run and failed."""
        return self._lines.get(check.name, {}).get("status") == "failed"

    def limit(self, check: Check) -> float:
        """Returns the seconds that one of the check's calls may take."""
        return self._timeout or check.seconds

    async def run(self, check: Check, find: Callable[[], Awaitable[Findings]], *, basic: bool = False) -> None:
        """Adds the line of a check. A `basic` one finds the `sites` for the others, and so always runs."""
        if not (basic or self.wants(check)):
            return
        began = time.monotonic()
        try:
            if not (basic or self.sites):
                raise Skipped("No device has passed the checks above.")
            findings = await find()
        except Skipped as reason:
            findings = {"": reason}
        except _FailedTogether as failures:
            findings = failures.findings
        except Exception as error:
            failure = as_failure(error)
            findings = {"": Failed(redact(str(failure)), failure.remedy, failure.log)}
        self._lines[check.name] = line = make_line(check, findings, round(time.monotonic() - began, 2))
        print(render_line(line), flush=True)

    async def each(self, check: Check, sites: Iterable[Site], function: str, *arguments: Any) -> dict[str, Any]:
        """Calls `module:function(device, *arguments)` on the sites at once, and returns each place's result.

        The result of a call that did not pass is its `Failed` or `Skipped`.
        """
        calls = {str(site): self._call(check, site, function, arguments) for site in sites}
        return dict(zip(calls, await asyncio.gather(*calls.values()), strict=True))

    async def together(self, check: Check, calls: Mapping[Site, tuple[Any, ...]]) -> list[Any]:
        """Makes calls that may wait for each other, each a function's name and its arguments, and returns the results.

        If one fails, it stops every worker and ends the check.
        """
        tasks = {
            site: asyncio.create_task(self._call(check, site, function, tuple(arguments)))
            for site, (function, *arguments) in calls.items()
        }
        try:
            for finished in asyncio.as_completed(tasks.values()):
                if isinstance(await finished, Failed):
                    await asyncio.wait(tasks.values(), timeout=GRACE_SECONDS)
                    break
        finally:
            results = {str(site): task.result() for site, task in tasks.items() if task.done() and not task.cancelled()}
            for task in tasks.values():
                task.cancel()
            await asyncio.wait(tasks.values())
        if any(isinstance(result, Failed) for result in results.values()):
            await self.stop_workers()
            raise _FailedTogether({place: result for place, result in results.items() if isinstance(result, Failed)})
        return list(results.values())

    async def stop_workers(self) -> None:
        """Ends every worker, and so frees the devices."""
        await asyncio.gather(*(node.stop() for node in self.nodes.values()))

    async def close_nodes(self) -> None:
        """Ends every worker, removes what they wrote, and lets go of the nodes."""
        await asyncio.gather(*(node.close() for node in self.nodes.values()))
        self.nodes = {}

    def report(self) -> dict[str, Any]:
        """Returns the whole report, as `--json` prints it."""
        lines = list(self._lines.values())
        passed = all(line["status"] != "failed" for line in lines)
        seconds = round(time.monotonic() - self._began, 1)
        return {"passed": passed, "seconds": seconds, "checks": lines, "nodes": self.facts}

    async def _call(self, check: Check, site: Site, function: str, arguments: tuple[Any, ...]) -> Any:
        packed = pickle.dumps((site.device, *arguments))
        reply = await self.nodes[site.node].call(site.slot, function, packed, self.limit(check))
        return pickle.loads(reply) if isinstance(reply, bytes) else reply


class _FailedTogether(Exception):
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
