"""Starts Ray on this machine so that it speaks to loopback only, and writes nothing into the user's home folder."""

import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from counterturn.cluster.runtime.actor_path import job_config
from counterturn.envs.core.errors import RunError

LOOPBACK = "127.0.0.1"
_TOKEN = secrets.token_hex(32)
"""One for this process, since Ray keeps the first that it reads, even after a shutdown."""
PREPARED = {"worker_process_setup_hook": "counterturn.actors.rpc.process.prepare"}
LEAN = {
    # Ray would start an idle process for each core, which no actor can use, since ours have a runtime environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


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


def _start(workers: Mapping[str, object]) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env=dict(workers),
            job_config=job_config(),
        )
    except Exception as error:
        if "timed out during startup" not in str(error):  # Ray has no class for it.
            raise
        raise RunError(
            "Ray did not start. It gives its own processes a fixed 15 seconds, which a very busy machine can miss. "
            "Try again, or use --debug, which needs no Ray. raylet.err in Ray's logs has the cause."
        ) from error


@contextmanager
def local_ray(home: Path) -> Iterator[None]:
    """`home` is a private, empty folder that stands in for the user's until Ray has ended."""
    # Unless its home holds this file, Ray asks three cloud metadata addresses where it runs, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "token").write_text(_TOKEN)
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(home / "token")}
    with environment(loopback_only() | LEAN | token):
        import ray

        # Ray reads this one setting when it is imported, which a user's own code may have done already.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        workers = PREPARED | {"env_vars": {"HOME": str(Path.home())}}
        # One machine needs no autoscaler, and without a dashboard the API server only gathers usage statistics.
        # With `create`, a later Ray that renames them only starts more slowly.
        unused = mock.patch.multiple(
            ray._private.node.Node, create=True, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT
        )
        # Told that the dashboard's packages are missing, Ray's agent starts no gRPC or HTTP server.
        minimal = mock.patch.object(ray._private.utils, "get_dashboard_dependency_error", ImportError, create=True)
        # `timeout` and shells signal a whole process group. Ray must outlive that, so that the driver can still save.
        apart = mock.patch.object(ray._private.services, "ConsolePopen", partial(subprocess.Popen, process_group=0))
        try:
            with environment({"HOME": str(home)}), unused, minimal, apart if sys.platform == "linux" else nullcontext():
                _start(workers)
            yield
        finally:
            ray.shutdown()
