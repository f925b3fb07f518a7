"""Starts Ray on this machine so that it connects to loopback only, and writes nothing into the user's home folder."""

import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from counterturn.cluster.runtime.actor_path import job_config
from counterturn.envs.core.errors import InputError, RunError

LOOPBACK = "127.0.0.1"
_TOKEN = secrets.token_hex(32)
"""The authentication token. A process has one, since Ray keeps the first that it reads, even after a shutdown."""
PREPARED = {"worker_process_setup_hook": "counterturn.actors.rpc.process.prepare"}
"""The runtime environment that makes Ray prepare each actor's process before torch is imported there."""
LEAN = {
    # Ray would start an idle process for each core, which no actor can use, since ours have a runtime environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables during the block, and then restores them."""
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
    """Returns the environment variables that keep Ray, vLLM and torch's collectives on the loopback interface."""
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


def _start(runtime_env: Mapping[str, object]) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env=dict(runtime_env),
            job_config=job_config(),
        )
    except Exception as error:
        # Ray has no exception classes for these.
        if "AF_UNIX path length" in str(error) or "'ascii' codec can't encode" in str(error):
            raise InputError(
                "Ray cannot make its sockets in the temporary folder, whose path must be ASCII and at most about 40 "
                "characters long. Give it another folder, as in RAY_TMPDIR=/tmp."
            ) from error
        if "timed out during startup" not in str(error):
            raise
        raise RunError(
            "Ray did not start. It gives its own processes a fixed 15 seconds, which a very busy machine can miss. "
            "Try again, or use --debug, which needs no Ray. raylet.err in Ray's logs has the cause."
        ) from error


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute during the block. It raises if Ray has renamed it, so that no guard is silently lost."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _patched_startup() -> Iterator[None]:
    """Changes which processes `ray.init` starts, and how, in the four ways that it has no argument or variable for.

    These are private names of Ray, which is why `pyproject.toml` pins its minor version.
    """
    from ray._private import node, services, utils

    def do_not_start(*_: object, **__: object) -> None:
        pass

    with ExitStack() as patches:
        # One machine needs no autoscaler. Only `ray start` can leave it out.
        patches.enter_context(_replaced(node.Node, "start_monitor", do_not_start))
        # With `include_dashboard=False` the API server still starts, only to gather usage statistics.
        patches.enter_context(_replaced(node.Node, "start_api_server", do_not_start))
        # The node's agent opens gRPC and HTTP servers unless the dashboard's packages seem to be missing.
        patches.enter_context(_replaced(utils, "get_dashboard_dependency_error", lambda: ImportError()))
        if sys.platform == "linux":
            # `timeout` and shells signal a whole process group. Ray must outlive that, so that the driver can still
            # save, and it has no setting that gives its processes a group of their own.
            patches.enter_context(_replaced(services, "ConsolePopen", partial(subprocess.Popen, process_group=0)))
        yield


@contextmanager
def local_ray(home: Path) -> Iterator[None]:
    """Runs a token-protected Ray on loopback during the block, and then shuts it down.

    `home` is a private, empty folder that Ray's own processes take for the home folder. Actors keep the user's.
    """
    # Unless its home holds this file, Ray asks three cloud metadata addresses where it runs, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "token").write_text(_TOKEN)
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(home / "token")}
    with environment(loopback_only() | LEAN | token):
        import ray

        # The public way is RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, which is set above. But Ray reads that only when it is
        # imported, which a user's own code may have done already.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        runtime_env = PREPARED | {"env_vars": {"HOME": str(Path.home())}}
        try:
            with environment({"HOME": str(home)}), _patched_startup():
                _start(runtime_env)
            yield
        finally:
            ray.shutdown()
