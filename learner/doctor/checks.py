"""Lists the learner's checks with their time limits and remedies, and says on which workers each runs."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import require, suggest
from counterturn.learner.doctor.examination import Examination, Site
from counterturn.learner.doctor.node import Slot
from counterturn.learner.doctor.report import Check, Failed, Figures, Findings, Skipped

REPORT_IT = "report it with the output of --json."

SOFTWARE = Check("software", 60, "Install Counterturn and the same versions of its packages on every node.")
GPU = Check(
    "gpu",
    60,
    "Run nvidia-smi. The driver must be new enough for torch's CUDA, torch must be built for this GPU, and "
    "CUDA_VISIBLE_DEVICES must name GPUs that exist and are free.",
)
BFLOAT16 = Check(
    "bfloat16",
    90,
    f"If one GPU fails, leave it out. If all do, install the torch of deploy/constraints.txt, or {REPORT_IT}",
)
ATTENTION = Check(
    "attention",
    90,
    "If flash-attn is installed, build it for this torch, or uninstall it to use torch's own kernel. Otherwise do not "
    f"train here, and {REPORT_IT}",
)
EXPERTS = Check(
    "experts", 60, f"Dense models do not need this. For a mixture of experts, install a newer torch, or {REPORT_IT}"
)
LEARNER = Check("learner", 60, f"Mend any failure above first. If there is none, {REPORT_IT}")
FUSION = Check(
    "fusion",
    300,
    "Triton needs a C compiler and Python's headers, as in Debian's build-essential and python3-dev. Until this "
    "passes, runs train unfused, which is slower. learner.compile=false skips their attempt.",
)
FSDP = Check(
    "fsdp",
    120,
    "Between nodes, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins them, and open its "
    "ports. In a container, enlarge /dev/shm. NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 each rule out one kind of link, "
    "and NCCL_DEBUG=INFO adds NCCL's choices to the log.",
)
CHECKS = (SOFTWARE, GPU, BFLOAT16, ATTENTION, EXPERTS, LEARNER, FUSION, FSDP)

ON_EACH_DEVICE = {
    BFLOAT16: f"{__package__}.training:check_bfloat16",
    ATTENTION: f"{__package__}.kernels:check_attention",
    EXPERTS: f"{__package__}.kernels:check_experts",
    LEARNER: f"{__package__}.training:check_learner",
    FUSION: f"{__package__}.training:check_fusion",
}
SAME_EVERYWHERE = ("counterturn", "torch", "transformers", "peft", "vllm")
"""The packages whose releases must agree among the nodes that have them."""


def require_known(names: list[str], checks: tuple[Check, ...], timeout: float | None) -> None:
    """Raises `InputError` for a name that is none of the checks, or a time limit that is not a positive number."""
    known = [check.name for check in checks]
    for name in names:
        require(name in known, f"There is no check {name}. {suggest(name, known)}")
    require(timeout is None or 0 < timeout <= 86_400, "--timeout must be above 0, and at most 86400 seconds.")


async def check_devices(examination: Examination, gpus: Mapping[str, int] | None = None) -> None:
    """Finds the devices that work, and runs the checks that need only one. On a cluster, `gpus` is Ray's count."""
    await examination.run(SOFTWARE, partial(_software, examination), basic=True)
    await examination.run(GPU, partial(_gpus, examination, gpus), basic=True)
    for check, function in ON_EACH_DEVICE.items():
        await examination.run(check, partial(examination.each, check, examination.sites, function))


async def fsdp(examination: Examination, folder: Path) -> Findings:
    """Runs FSDP2 with a rank on every device, or two on a single CPU. They meet in `folder`, which all must see."""
    sites = examination.sites
    if len(sites) == 1 and sites[0].device == "cpu":
        sites = [*sites, sites[0].neighbour()]
    function = f"{__package__}.training:check_fsdp"
    meeting = (len(sites), str(folder / "ranks"), 2 * examination.limit(FSDP))  # So that a hang is timed from outside.
    results = await examination.together(FSDP, {site: (function, rank, *meeting) for rank, site in enumerate(sites)})
    return dict(zip(map(str, sites), results, strict=True))


async def _software(examination: Examination) -> Findings:
    """Describes each node, and fails those whose packages differ from most nodes'."""
    sites = [Site(name, Slot(None)) for name in examination.nodes]
    findings: dict[str, Any] = await examination.each(SOFTWARE, sites, f"{__package__}.machine:describe")
    facts = {name: found for name, found in findings.items() if not isinstance(found, Failed)}
    settings = await asyncio.gather(*(examination.nodes[name].settings() for name in facts))
    for name, variables in zip(facts, settings, strict=True):
        examination.facts[name] = facts[name] | {"settings": variables}
        findings[name] = Figures("Python {python}, torch {torch}, transformers {transformers}", facts[name]["versions"])
    for package in SAME_EVERYWHERE:
        # A node without GPUs may have another build of the same release, such as 2.13.0+cpu.
        releases = {
            name: found["versions"][package].partition("+")[0]
            for name, found in facts.items()
            if package in found["versions"]
        }
        for usual, _ in Counter(releases.values()).most_common(1):
            odd = {name: release for name, release in releases.items() if release != usual}
            findings |= {name: Failed(f"It has {package} {odd[name]}, and other nodes have {usual}.") for name in odd}
    return findings


async def _gpus(examination: Examination, counted: Mapping[str, int] | None) -> Findings:
    """Tries every GPU, and every node that has none. The later checks get the GPUs that work, or else the CPUs."""
    if not examination.facts:
        raise Skipped("No node has answered above.")
    counts = counted or {name: facts["torch_gpus"] for name, facts in examination.facts.items()}
    gpus = [Site(name, Slot(index)) for name in examination.facts for index in range(counts[name])]
    cpus = [Site(name, Slot(None)) for name in examination.facts if not counts[name]]
    findings = await examination.each(GPU, gpus + cpus, f"{__package__}.machine:check_gpu", counted is not None)
    examination.sites = [site for site in gpus if isinstance(findings[str(site)], Figures)] if gpus else cpus
    for site in examination.sites if gpus else ():
        figures = findings[str(site)]
        findings[str(site)] = Figures(f"{len(examination.sites)} × {figures.text}", figures.values)
    return findings
