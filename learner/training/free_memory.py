"""Finds how much memory a learner's rank can count on."""

from pathlib import Path

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")
LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
"""Where a container's limit is, under cgroups of version 2 and of version 1."""


def free_memory(device: str) -> int:
    """Returns the bytes that this process's tensors may take of a GPU, or all the ranks' of the host's memory.

    On a host it is at most half of the memory, which leaves the rest to the other actors. It is also the same from run
    to run, unless other programs hold much of that.
    """
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    host = psutil.virtual_memory()
    limits = [(CGROUP / name).read_text().strip() for name in LIMITS if (CGROUP / name).exists()]
    total = min([host.total, *(int(limit) for limit in limits if limit.isdigit())])
    return min(total // 2, host.available * 4 // 5)
