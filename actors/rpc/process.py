"""Prepares each of a run's processes, before torch is imported."""

import ctypes
import gc
import os
import platform

import psutil

THREADS = {
    "TOKENIZERS_PARALLELISM": "false",
    # Threads that spin while they wait make a step many times slower once anything else uses a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    # GNU's runtime can still spin for the instant between two operations, which spares most wake-ups.
    "GOMP_SPINCOUNT": "5000",
}
IN_BULK = (20_000, 10, 120)
"""The garbage collector's thresholds in the actors of pools."""


def collect_rarely() -> None:
    """Makes full garbage collections rare, since each walks all that torch and transformers have imported.

    The one at exit must stay: it is what writes out a file that a user's module has left open.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)


def collect_in_bulk() -> None:
    """Makes young garbage collections rare too, since each walks through the episodes under way and frees nothing.

    It is not for a learner, where a cycle may hold activations.
    """
    gc.set_threshold(*IN_BULK)


def collect_by_the_clock() -> None:
    """Collects the young objects, and now and then all, after `collect_in_bulk`. It is called about once a second.

    Thousands of a user's cycles could otherwise pile up, each with a screenshot or a tensor.
    """
    if gc.get_threshold() == IN_BULK:
        gc.collect(2 if gc.get_count()[2] >= IN_BULK[2] else 1)


def release_memory() -> None:
    """Collects all garbage, and gives the freed memory back to the system.

    glibc keeps it for the threads that used it, so a process that trains several runs would grow with each.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prepare() -> None:
    """Sets up a Ray worker process: its garbage collector, its threads, and the network interface for gloo.

    gloo would listen on the address of the host's name, which is often loopback, so it is given Ray's interface.
    """
    from ray.util import get_node_ip_address

    collect_rarely()
    address = get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    for name, value in THREADS.items():
        os.environ.setdefault(name, value)
