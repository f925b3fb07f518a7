"""Runs on a real Ray cluster of three hosts, which share one folder and no other disk."""

import json
import random
from pathlib import Path

import pytest

from support import faults
from support.commands import SMALL, apart, here, metrics, started, until
from support.history import COUNTED, assert_each_group_was_trained_once
from support.hosts import Cluster
from support.warm import warm

pytestmark = pytest.mark.cluster

GAME = """
from dataclasses import dataclass
from pathlib import Path

from words import GREETING

from counterturn.envs import Environment, Start, Step


@dataclass
class Game(Environment):
    data: Path | None = None

    def task_count(self):
        return 50

    def reset(self, task, seed):
        return Start([{"role": "user", "content": GREETING + self.data.read_text()}])

    def step(self, action):
        return Step(reward=len(action["content"]) % 2, done=True)
"""
WITH_FAULTS = ("-m", "support.faults")
WITH_FINISHED_GROUPS_WAITING = """
import asyncio, runpy
from counterturn.cluster.rollout.queue import GroupQueue
async def take(self, step, real=GroupQueue.take):
    batch = await real(self, step)
    await asyncio.gather(*self._calls)
    return batch
GroupQueue.take = take
runpy.run_module("support.faults", run_name="__main__")
"""
"""A step begins only once the groups behind its batch have finished, so that each worker's node holds some."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    env = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "FAULTS": str(folder / "shared" / "faults"),
        "RAY_max_direct_call_object_size": "2000",  # Even these small groups then stay on the node that played them.
    }
    with Cluster(folder, [{"cpus": 0}, {"cpus": 2}, {"cpus": 2}], env) as own:
        own.warm_up()
        yield own


def counterturn(host, *arguments, **options):
    return apart(*arguments, command=[*host.command, "counterturn"], **options)


def actors(out, pool):
    """As the run last posted them."""
    posted = out / ".live" / "status"
    return json.loads(posted.read_text())["pools"][pool]["actors"] if posted.exists() else []


def test_the_demo_is_submitted_scaled_from_1_to_3_to_1_and_stopped(cluster, tmp_path):
    out, (head, *others), url = cluster.shared / "demo", cluster.hosts, ["--address", cluster.url]
    arguments = ["submit", "demo", *SMALL, "steps=100000", "eval.every=0", COUNTED, *url, "--out", out]
    with started(tmp_path / "log", *arguments, command=[*others[0].command, "counterturn"]) as job:
        until(lambda: "step 2/" in job.log.read_text(), job)
        assert counterturn(others[1], "scale", "demo", "replicas=3", "workers=2", "sandboxes=2", *url).code == 0
        for pool, size in (("replicas", 3), ("workers", 2), ("sandboxes", 2)):
            until(lambda: [own["turns"] > 0 for own in actors(out, pool)] == [True] * size, job)  # noqa: B023
        assert {own["node"] for own in actors(out, "replicas")} == {host.ip for host in others}

        refusal = counterturn(others[1], "scale", out, "workers=100")
        assert refusal.code == 2 and "needs 10.6 CPUs" in refusal.err and "the cluster has 4" in refusal.err
        second = counterturn(head, "train", "demo", *arguments[2:-4], "--address", cluster.address, "--out", out)
        assert second.code == 2 and "Another process" in second.err

        sizes = counterturn(others[1], "scale", out, "replicas=1", "workers=1", "sandboxes=1", "--json").json()
        assert sizes == {"replicas": 1, "workers": 1, "sandboxes": 1}
        until(lambda: all(len(actors(out, pool)) == 1 for pool in sizes), job)
        titles = lambda: [own.info["name"] for host in others for own in host.processes()]  # noqa: E731
        until(lambda: sum(title.startswith("ray::Replica") for title in titles()) == 1, job)
        step = metrics(out)[-1]["step"]
        until(lambda: f"step {step + 2}/" in job.log.read_text(), job)

        status = counterturn(others[1], "status", "demo", *url, "--json").json()
        assert (status["state"], status["lag"]) == ("running", 0) and status["bottleneck"]
        assert [pool["restarts"] for pool in status["pools"].values()] == [0] * 4
        name = job.log.read_text().split("Submitted job ")[1].split(".\n")[0]
        assert apart("job", "stop", *url, name, command=[*head.command, "ray"]).code == 0
        assert job.wait(120) == 1
    last = metrics(out)[-1]["step"]
    assert f"Stopped after step {last}." in job.log.read_text()
    assert_each_group_was_trained_once(out, last, 3)
    assert here("status", out, "--json").json()["state"] == "stopped"


def test_a_users_code_is_shipped_and_its_run_resumed_by_a_plain_ray_job(cluster):
    mine, out, host = cluster.folder / "mine", cluster.shared / "own", cluster.hosts[1]
    mine.mkdir()
    for name, text in {"game.py": GAME, "words.py": "GREETING = 'Hello'", "data.txt": " P1"}.items():
        (mine / name).write_text(text)
    arguments = ["demo", *SMALL, "env.name=game.py:Game", "env.data=data.txt", "--out", out]
    first = counterturn(host, "submit", *arguments, "--address", cluster.url, "--json", cwd=mine).json()
    assert (first["status"], first["episodes"], first["failed_episodes"]) == ("SUCCEEDED", 24, 0)

    (mine / "notes.txt").write_text("With other files, Ray unpacks the job in another place.")
    plain = ["job", "submit", "--address", cluster.url, "--working-dir", ".", "--", "counterturn", "train"]
    again = apart(*plain, *arguments, "steps=3", "learner.ranks=2", command=[*host.command, "ray"], cwd=mine)
    assert again.code == 0 and "Resuming after step 2" in again.out, again.out
    assert [(line["step"], line.get("failed_episodes")) for line in metrics(out)] == [(0, None), (1, 0), (2, 0), (3, 0)]


def test_a_plan_that_cannot_be_placed_ends_with_both_numbers(cluster):
    head, large = cluster.hosts[0], ["demo", "device=cuda", "learner.ranks=4", "rollout.replicas=4"]
    refused = counterturn(head, "check", *large, "--address", cluster.url)
    assert refused.code == 2 and "needs 8 GPUs" in refused.err and "the cluster has 0" in refused.err
    on_cluster = ["--address", cluster.address, "--out"]
    waited = counterturn(head, "train", *large, "cluster.wait=21", *on_cluster, cluster.shared / "large")
    assert waited.code == 1 and "no place in 21 s. It needs 8 GPUs" in waited.err and "has 0 GPUs" in waited.err

    private = counterturn(head, "train", "demo", *on_cluster, "/tmp/private")
    assert private.code == 2 and "does not see /tmp/private" in private.err


def test_the_doctor_runs_as_a_job_and_names_the_hosts_that_do_not_see_the_folder(cluster):
    """It comes before the tests that kill hosts, since Ray would list those as alive for a while."""
    arguments = ["doctor", "folder", "fsdp", "--address", cluster.url, "--out", "/tmp", "--timeout=900", "--json"]
    result = counterturn(cluster.hosts[1], *arguments)
    report = json.loads(result.out)
    *_, folder, fsdp = report["checks"]
    assert result.code == 1
    assert list(report["nodes"]) == ["host0", "host1", "host2"]
    assert (folder["status"], fsdp["status"]) == ("failed", "skipped")
    assert folder["failures"] and folder["failures"].keys() <= {"host1", "host2"}
    assert [path for host in cluster.hosts for path in host.disk.glob("ct-*")] == []


def train_through_faults(cluster, log, name, planted, *settings, driver=WITH_FAULTS):
    """`planted` holds each fault's moment, its step, the moments that pass before it, and its victim."""
    out, folder, hosts = cluster.shared / name, Path(cluster.env["FAULTS"]), {own.name: own for own in cluster.hosts}
    for fault in planted:
        faults.plant(folder, out, *fault)
    steps = max(step for _, step, *_ in planted) + 6
    arguments = ["train", "demo", *SMALL, COUNTED, f"steps={steps}", "checkpoint.every=2", "cluster.patience=20"]
    arguments += [*settings, "--address", cluster.address, "--out", out, "--json"]
    with started(log, *arguments, command=[*cluster.hosts[0].command, *warm(*driver)]) as run:
        dead = []

        def strike():
            for victim, own in faults.waiting(folder):
                others = set(hosts) - {own, cluster.hosts[0].name}
                dead.append(hosts[own if victim == "node" else others.pop()])
                dead[-1].kill()
            return run.poll() is not None

        until(strike, run, 1500)
    for host in dead:
        host.start()
    assert run.returncode == 0, log.read_text()
    assert sorted(path.name for path in folder.iterdir() if path.suffix != ".struck") == [], log.read_text()
    assert_each_group_was_trained_once(out, steps, 3)
    return json.loads(log.read_text().splitlines()[-1])


def seeded(seed, moments):
    """In a seeded order, some steps apart, each at a seeded point of its moment."""
    draw = random.Random(seed)
    order = draw.sample(moments, len(moments))
    return [
        (moment, 3 * i + draw.randint(1, 3), draw.randrange(span), *own) for i, (moment, span, *own) in enumerate(order)
    ]


@pytest.mark.parametrize(("seed", "max_lag"), [(0, 0), (1, 2)])
def test_every_kind_of_actor_and_a_node_die_and_each_group_is_trained_once(cluster, tmp_path, seed, max_lag):
    """Faults 12 and 13: the node dies during a broadcast with one seed, and during a checkpoint with the other."""
    moments = [("replica_turn", 3), ("worker_turn", 8), ("sandbox_turn", 3), ("replica_broadcast", 8)]
    moments += [("rank_broadcast", 8) if seed else ("rank_step", 1), ("rank_checkpoint", 1)]
    moments += [("replica_broadcast", 8, "node") if seed == 0 else ("rank_checkpoint", 1, "node")]
    pools = ["learner.ranks=2", "rollout.replicas=2", "rollout.workers=2", "rollout.sandboxes=2"]
    summary = train_through_faults(
        cluster, tmp_path / "log", f"faults-{seed}", seeded(seed, moments), *pools, f"rollout.max_lag={max_lag}"
    )
    assert summary["restarts"]["learner"] >= 3 and min(summary["restarts"].values()) >= 1
    assert summary["set_aside"] == {}


def test_groups_that_waited_on_a_dead_node_are_played_again_and_the_learner_goes_on(cluster, tmp_path):
    pools = ["rollout.replicas=2", "rollout.workers=2", "rollout.sandboxes=2", "rollout.max_lag=3"]
    planted, driver = [("rank_step", 3, 0, "other node")], ("-c", WITH_FINISHED_GROUPS_WAITING)
    summary = train_through_faults(cluster, tmp_path / "log", "queue", planted, *pools, driver=driver)
    assert summary["restarts"]["learner"] == 0 and "were lost with their node" in (tmp_path / "log").read_text()


def test_ranks_and_replicas_get_gpus_of_one_node_and_the_others_a_cpu_node(tmp_path):
    """Ray only counts these GPUs, so the actors are placed and not started."""
    program = """
import asyncio, json
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning import placement
from counterturn.cluster.runtime import ray_host
async def main(capacity):
    own = ["device=cuda", "learner.ranks=5", "rollout.engine=vllm", "rollout.tensor_parallel=2", "rollout.sandboxes=3"]
    plan, host = placement.place(load_recipe("demo", own), capacity, training=True), ray_host.ClusterHost()
    await host.reserve(plan, 0)
    class Idle:
        async def close(self): ...  # Ray gives a class with no async method a thread for each call it may take.
    actors = {
        name: [host.spawn(Idle, plan.needs[name], rank=i if name == "learner" else None) for i in range(size)]
        for name, size in plan.sizes.items()
    }
    print(json.dumps({name: [(await host.locate(own))[0] for own in pool] for name, pool in actors.items()}))
with ray_host.connected("auto") as capacity:
    asyncio.run(main(capacity))
"""
    with Cluster(tmp_path, [{"cpus": 4, "gpus": 4}, {"cpus": 4, "gpus": 4}, {"cpus": 2}]) as cluster:
        nodes = apart(command=[*cluster.hosts[0].command, *warm("-c", program)]).json()
    *with_gpus, without = (host.ip for host in cluster.hosts)
    assert sorted(map(nodes["learner"].count, with_gpus)) == [1, 4]
    assert nodes["learner"].count(*nodes["replicas"]) == 1
    assert set(nodes["workers"] + nodes["sandboxes"]) == {without}
