"""Starts Ray on this machine so that it speaks to loopback only, and writes nothing into the user's home folder."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
_TOKEN = secrets.token_hex(32)
"""One for this process, since Ray keeps the first that it reads, even after a shutdown."""


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def loopback_only() -> dict[str, str]:
    """What keeps Ray, vLLM and torch's collectives from any other address."""
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray finds its address by way of a public DNS server.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }


class Ray:
    def __init__(self) -> None:
        import ray

        self._ray = ray
        self.cores = max(1, int(ray.cluster_resources()["CPU"]))

    def spawn(self, kind: type, *, gpus: float = 0, concurrent: bool = True) -> Any:
        # The actors mostly wait for each other, so none reserves a core.
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": 100_000 if concurrent else 1}
        return self._ray.remote(**options)(kind).remote()


@contextmanager
def local_ray(home: Path) -> Iterator[Ray]:
    """`home` is a private, empty folder that stands in for the user's until Ray has ended."""
    # Unless its home holds this file, Ray asks three cloud metadata addresses where it runs, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "token").write_text(_TOKEN)
    with environment(loopback_only() | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(home / "token")}):
        import ray

        # Ray reads this one setting when it is imported, which a user's own code may have done already.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        workers = {
            "HOME": str(Path.home()),
            "TOKENIZERS_PARALLELISM": "false",
            # Threads that spin while they wait make a step many times slower once anything else uses a core.
            "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE"),
            # GNU's runtime can still spin for the instant between two operations, which spares most wake-ups.
            "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "5000"),
        }
        try:
            with environment({"HOME": str(home)}):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": workers},
                )
            yield Ray()
        finally:
            ray.shutdown()
