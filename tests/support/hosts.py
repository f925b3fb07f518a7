"""A real Ray cluster of several hosts on this machine. It needs root, util-linux and iproute2.

Each host has its own network, processes, name, /tmp and /dev/shm. Their cables end at a bridge in one more namespace,
and none has a route to anywhere else. Each namespace ends when a pipe from this process closes, so nothing outlives
even a killed test.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import warm

CHECKOUT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The first process of a namespace inherits its orphans, which the kernel reaps if it ignores SIGCHLD.
INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print('up', flush=True); sys.stdin.read()"
JOB_AGENT_PORT = 52365

SETTINGS = {
    "HOME": "/tmp/home",
    "TMPDIR": "/tmp",
    "no_proxy": "*",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # A silent host is declared dead after about 10 seconds. With less, a busy one would be too.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
    # The rest spares the few cores that all the hosts share.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
}


def require_namespaces():
    """Skips the test where hosts cannot be made, except in CI."""
    probe = "ip link add name switch type bridge && ip link add name near type veth peer name far"
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not tools or subprocess.run([*UNSHARE, "sh", "-c", probe], capture_output=True).returncode:
        pytest.skip("Needs the right to make namespaces, and iproute2")


class _Namespaces:
    def __init__(self, setup):
        script = "\n".join(shlex.join(map(str, line)) for line in [*setup, ["exec", sys.executable, "-Sc", INIT]])
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-ec", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._holder.stdout.readline() == b"up\n", f"This failed in a new namespace:\n{script}"
        (init,) = psutil.Process(self._holder.pid).children()
        self.pid = init.pid

    def ip(self, *lines):
        command = ["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)

    def close(self):
        """The kernel kills every process in the namespace when its first one ends."""
        self._holder.communicate(timeout=120)


class Host:
    def __init__(self, cluster, index, cpus=2, gpus=0):
        self.name, self.ip = f"host{index}", f"192.0.2.{index + 1}"  # A range that is reserved for examples.
        self.disk = None
        """Where the test finds the host's /tmp, with Ray's logs in ray/session_*/logs. Each start gets an empty one."""
        self._cluster, self._index, self._cpus, self._gpus = cluster, index, cpus, gpus
        self._namespaces, self._starts = None, 0

    @property
    def command(self):
        """Put before a program's arguments, it runs them on this host, in the caller's folder.

        The program is a child of the process that this starts, and gets none of its signals: see `processes`.
        To change a variable, follow it with `env NAME=VALUE`. It is good until the host is killed.
        """
        enter = f'exec nsenter --target={self._namespaces.pid} --net --mount --uts --pid env --chdir="$PWD" "$@"'
        unset = [f"--unset={name}" for name in os.environ if name.startswith(("RAY_", "GLOO_", "NCCL_", "VLLM_HOST"))]
        return ["sh", "-c", enter, "--", *unset, *(f"{name}={value}" for name, value in self._cluster.env.items())]

    def processes(self):
        """The host's live processes, under the ids that they have for the test. Any may end, so read its `info`."""
        if self._namespaces is None:
            return []
        own, found = Path(f"/proc/{self._namespaces.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter(["name", "cmdline", "ppid", "status"]):
            with contextlib.suppress(OSError):
                if process.info["status"] != "zombie" and Path(f"/proc/{process.pid}/ns/pid").readlink() == own:
                    found.append(process)
        return found

    def start(self):
        """Returns once the host is a node of the cluster: a new node each time, at the same address."""
        assert self._namespaces is None, f"{self.name} is running."
        self._boot()
        head = ["--head", "--port=6379", "--include-dashboard=true", f"--dashboard-host={self.ip}", "--no-monitor"]
        ray = [self._cluster.python, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={self.ip}"]
        ray += [f"--num-cpus={self._cpus}", f"--num-gpus={self._gpus}", f"--object-store-memory={200 * 2**20}"]
        ray += [f"--address={self._cluster.address}"] if self._index else [*head, "--disable-usage-stats"]
        log = self.disk / "start.log"
        with log.open("w") as file:
            done = subprocess.run([*self.command, *ray], stdout=file, stderr=file, cwd="/", timeout=600)
        assert done.returncode == 0, log.read_text()
        deadline = time.monotonic() + 300
        while (
            f":{JOB_AGENT_PORT:04X} 00000000:0000 0A" not in Path(f"/proc/{self._namespaces.pid}/net/tcp").read_text()
        ):
            assert time.monotonic() < deadline, f"Ray's agent did not start. Its log is under {self.disk}."
            time.sleep(0.2)

    def kill(self):
        """As when the power fails: the cable goes first, so the others hear of no closed connection."""
        namespaces, self._namespaces = self._namespaces, None
        if namespaces is not None:
            try:
                self._cluster.switch.ip(f"link delete dev {self.name}")
            finally:
                namespaces.close()

    def _boot(self):
        cluster = self._cluster
        self._starts += 1
        self.disk = cluster.folder / "disks" / f"{self.name}-{self._starts}"
        (self.disk / "home").mkdir(parents=True)
        # Unless its home holds this file, Ray asks cloud metadata addresses where it runs.
        (self.disk / "home" / "ray_bootstrap_config.yaml").write_text("{}")
        setup = [["hostname", self.name], ["mount", "--bind", cluster.folder / "hosts", "/etc/hosts"]]
        seen = (CHECKOUT, sys.prefix, sys.base_prefix, cluster.folder, warm.home())
        for kept in sorted({Path(own).resolve() for own in seen}):
            if kept.is_relative_to("/tmp"):
                inside = self.disk / kept.relative_to("/tmp")
                setup += [["mkdir", "-p", inside], ["mount", "--bind", kept, inside]]
        setup += [["mount", "--rbind", self.disk, "/tmp"], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        self._namespaces = _Namespaces(setup)
        # The hardware address stays the same, since the other hosts remember it.
        peer = f"name eth0 address 02:00:00:00:00:{self._index + 1:02x} netns {self._namespaces.pid}"
        cluster.switch.ip(f"link add name {self.name} up master switch type veth peer {peer}")
        self._namespaces.ip("link set lo up", f"address add {self.ip}/24 dev eth0", "link set eth0 up")


class Cluster:
    """`hosts[0]` is the head. Ray only counts a host's `cpus` and `gpus`. `env` adds variables on every host.

    `python` starts Ray. By default it is the warm one, and Ray's agents and workers are then forks too.
    """

    def __init__(self, folder, hosts=({}, {}, {}), env=None, python=None):
        self.folder, self.python = folder.resolve(), python or warm.python()
        self.shared = self.folder / "shared"
        self.bin = self.folder / "bin"
        """First on every host's PATH."""
        self.token = secrets.token_hex(32)
        self.hosts = [Host(self, index, **own) for index, own in enumerate(hosts)]
        self.url, self.address = f"http://{self.hosts[0].ip}:8265", f"{self.hosts[0].ip}:6379"
        programs = [str(Path(own).parent) for own in (self.python, sys.executable)]
        path = os.pathsep.join([str(self.bin), *programs, os.environ["PATH"]])
        self.env = SETTINGS | {"PATH": path, "RAY_AUTH_TOKEN_PATH": str(self.folder / "token")} | (env or {})

    def __enter__(self):
        require_namespaces()
        self.shared.mkdir(exist_ok=True)
        self.bin.mkdir(exist_ok=True)
        (self.folder / "token").write_text(self.token)
        names = ["127.0.0.1 localhost", *(f"{host.ip} {host.name}" for host in self.hosts)]
        (self.folder / "hosts").write_text("\n".join(names) + "\n")
        with contextlib.ExitStack() as stack:
            self.switch = _Namespaces([["ip", "link", "add", "name", "switch", "up", "type", "bridge"]])
            stack.callback(self.switch.close)
            for host in self.hosts:
                stack.callback(host.kill)
                host.start()
            self._stack = stack.pop_all()
        return self

    def warm_up(self):
        """From now on, `counterturn` is a fork on every host."""
        (self.bin / "counterturn").write_text(f'#!/bin/sh\nexec {shlex.join(warm.warm())} "$@"')
        (self.bin / "counterturn").chmod(0o755)

    def __exit__(self, *error):
        self._stack.close()
