"""Directs the checks that need a replica on each node: of vLLM, of its sleep, and of the weight broadcast."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from counterturn.learner.doctor.checks import REPORT_IT
from counterturn.learner.doctor.examination import Examination, Site
from counterturn.learner.doctor.report import Check, Figures, Findings, Skipped

if TYPE_CHECKING:
    from counterturn.actors.weight_sync.broadcast import Transport

VLLM = Check(
    "vllm",
    300,
    "Install the gpu extra with deploy/constraints.txt, so that vLLM fits torch and the driver, and run `vllm "
    "download-kernels`. It also needs a C compiler, and a GPU that no other process has filled.",
)
SLEEP = Check(
    "sleep",
    60,
    "Only rollout.share_gpu=true needs this. Unset PYTORCH_CUDA_ALLOC_CONF, and let nothing else use the GPU, whose "
    "compute mode must be Default. Or give the learner and vLLM a GPU each.",
)
BROADCAST = Check(
    "broadcast",
    120,
    "Mend a failure of fsdp first, since this takes the same links. See that LD_LIBRARY_PATH holds no other release "
    f"of NCCL than torch's. If that is not it, {REPORT_IT}",
)
ENGINES = f"{__package__}.engines"
TRANSPORTS = {"gloo": "gloo", "nccl": "NCCL"}


class Replicas:
    """A replica on the last device of each node, and a learner rank on the first device of all.

    Each check starts the replicas that are not running, so that it does not depend on the one before.
    """

    def __init__(self, examination: Examination) -> None:
        self._examination = examination
        self._sites = [site.neighbour() for site in {site.node: site for site in examination.sites}.values()]
        self._missing = [site.node for site in self._sites if not examination.facts[site.node]["has_vllm"]]

    @property
    def engine(self) -> str:
        """The `rollout.engine` to check with: vLLM where it is installed and has not failed."""
        return "embedded" if self._missing or self._examination.has_failed(VLLM) else "vllm"

    async def vllm(self) -> Findings:
        """Starts vLLM, and holds its log-probabilities to plain transformers'."""
        self._require_vllm()
        starts = await self._start()
        gaps = await self._on_all(VLLM, "check_sampling")
        text = "starts in {seconds:.0f} s; log-probabilities within {gap:.1e} of transformers'"
        return {
            str(site): Figures(text, {"seconds": seconds, "gap": gap})
            for site, seconds, gap in zip(self._sites, starts, gaps, strict=True)
        }

    async def sleep(self) -> Findings:
        """Has vLLM give up its GPU memory and take it back, as it does beside a colocated learner."""
        if self._sites[0].device == "cpu":
            raise Skipped("vLLM sleeps only on a GPU.")
        self._require_vllm()
        await self._start()
        return await self._examination.each(SLEEP, self._sites, f"{ENGINES}:check_sleep")

    async def broadcast(self, folder: Path) -> Findings:
        """Sends other weights to the replicas, with a run's checksum and self-check. They meet in `folder`."""
        from counterturn.actors.weight_sync.broadcast import Rendezvous
        from counterturn.cluster.doctor.engines import MAX_CONTEXT
        from counterturn.cluster.training.self_check import SelfCheck, require_checksum
        from counterturn.learner.doctor.workload import VOCABULARY, compute_dtype

        sender, receivers = self._examination.sites[0], self._receivers
        names = [f"The replica on {site}" for site in receivers]
        seconds = 2 * self._examination.limit(BROADCAST)  # So that a hang is timed from outside.

        async def on_rank(function: str, *arguments: Any) -> Any:
            return (await self._examination.together(BROADCAST, {sender: (f"{ENGINES}:{function}", *arguments)}))[0]

        async def on_both(of_rank: tuple[Any, ...], of_replicas: list[tuple[Any, ...]]) -> list[Any]:
            calls = {site: (f"{ENGINES}:on_replica", *call) for site, call in zip(receivers, of_replicas, strict=True)}
            return await self._examination.together(BROADCAST, {sender: (f"{ENGINES}:on_rank", *of_rank), **calls})

        async def join(name: str) -> Rendezvous:
            meeting = Rendezvous(str(folder / name), 1 + len(receivers), seconds, seconds)
            await on_both(("join", meeting, self._transport), [("join", meeting, 1 + i) for i in range(len(receivers))])
            return meeting

        async def sample(requests: list[Any]) -> list[Any]:
            calls = dict.fromkeys(receivers, (f"{ENGINES}:on_replica", "generate", requests))
            return await self._examination.together(BROADCAST, calls)

        await self._start()  # First, since vLLM takes what grows on its GPU while it starts for its own memory.
        manifest, size = await on_rank("start_rank", Rendezvous(str(folder / "rank"), 1, seconds, seconds))

        # A run aborts a broadcast when a replica dies, and then forms a new one of the same processes.
        (await join("aborted")).abort()
        await on_rank("send_aborted", manifest)
        await self._examination.together(BROADCAST, dict.fromkeys(receivers, (f"{ENGINES}:receive_aborted", manifest)))
        await join("broadcast")

        self_check = SelfCheck(VOCABULARY, MAX_CONTEXT, 1.0, compute_dtype(sender.device))
        for version in (1, 2):  # The first also opens the connections, so the second is the one that is timed.
            began = time.perf_counter()
            sent, *held = await on_both(("send", manifest), [("receive", manifest, version)] * len(receivers))
            took = time.perf_counter() - began
            for name, checksum in zip(names, held, strict=True):
                require_checksum(name, version, checksum, sent)
            await self_check.run(version, names, sample, lambda texts: on_rank("on_rank", "score", texts))

        to = f"{len(receivers)} {'vLLM' if self.engine == 'vllm' else self.engine} replica{'s' * (len(receivers) > 1)}"
        text = f"{size / 1e6:.0f} MB to {to} over {TRANSPORTS[self._transport]}, at " + "{gb_per_s:.2f} GB/s"
        return {"": Figures(text, {"gb_per_s": size / took / 1e9})}

    async def memory_share(self) -> float:
        """Returns the `rollout.gpu_memory` that suits a small model on the smallest of the replicas' GPUs."""
        return float(max(await self._on_all(VLLM, "memory_share")))

    async def close(self) -> None:
        """Lets vLLM remove its shared memory, which it cannot do when it is killed."""
        if self.engine == "vllm" and any(map(self._examination.wants, (VLLM, SLEEP, BROADCAST))):
            await self._examination.each(SLEEP, self._sites, f"{ENGINES}:close_replica")

    @property
    def _receivers(self) -> list[Site]:
        """The replicas that get the broadcast. One shares the learner's device only if there is no other."""
        beside_learner = self._examination.sites[0].neighbour()
        return [site for site in self._sites if site != beside_learner] or self._sites

    @property
    def _transport(self) -> "Transport":
        """The transport that `place` chooses for a run that trains all weights."""
        return "gloo" if self._sites[0].device == "cpu" or len(self._examination.sites) == 1 else "nccl"

    def _require_vllm(self) -> None:
        if self._missing:
            raise Skipped(f"vLLM is not installed on {', '.join(self._missing)}. The gpu extra brings it.")
        if self.engine != "vllm":
            raise Skipped("vLLM has failed above.")

    async def _start(self) -> list[float]:
        check = VLLM if self.engine == "vllm" else BROADCAST
        return await self._on_all(check, "start_replica", self.engine, self._transport, self._examination.wants(SLEEP))

    async def _on_all(self, check: Check, function: str, *arguments: Any) -> list[Any]:
        calls = dict.fromkeys(self._sites, (f"{ENGINES}:{function}", *arguments))
        return await self._examination.together(check, calls)
