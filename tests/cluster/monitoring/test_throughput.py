"""MFU, tokens a second and idle shares, on a clock that the tests move and in real runs."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from counterturn.actors.inference import actor
from counterturn.actors.learner.actor import StepStats
from counterturn.cluster.config.schema import ClusterOptions
from counterturn.cluster.runtime.pool import Actor, Pool
from counterturn.cluster.training import throughput
from counterturn.cluster.training.broadcaster import SyncCheck
from counterturn.cluster.training.trainer import TrainedStep

from support.commands import metrics, train

BATCH = SimpleNamespace(total=SimpleNamespace(counts=Counter(sampled_tokens=50)))
RANK = StepStats(Counter(distinct_tokens=100), Counter(), Counter(), 0.0, flops=30, peak_flops=25)
TRAINED = TrainedStep([RANK, RANK], seconds=4)
SYNC = SyncCheck(sync_seconds=1.5, check_seconds=0.5)


class HeldEngine:
    """Answers a request, which is an event, once that is set."""

    dead = False

    def __init__(self):
        self.arrivals = asyncio.Queue()

    async def generate(self, requests):
        self.arrivals.put_nowait(None)
        await requests[0].end.wait()
        return []


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100, perf_counter=lambda: clock.now, monotonic_ns=lambda: clock.now * 10**9)
    for module in (actor, throughput):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(actor, "new_engine", lambda *_: HeldEngine())
    monkeypatch.setattr(throughput, "ANSWER_SECONDS", 300)
    return clock


async def replicas(count):
    unused = dict.fromkeys(["runtime", "spawn", "start", "changed", "drained"])
    pool = Pool(noun="Replica", size=count, options=ClusterOptions(), **unused)
    for number in range(count):
        await (replica := actor.Replica()).start("embedded", None, trained=False)
        pool.actors.append(Actor(number, replica, started=True))
    return pool


async def request(replica):
    """Begins a request, and returns the function that ends it."""
    held = SimpleNamespace(episode="", end=asyncio.Event())
    call = asyncio.create_task(replica.generate([held]))
    await replica._engine.arrivals.get()

    async def end():
        held.end.set()
        await call

    return end


def test_requests_that_overlap_count_once_and_one_that_spans_steps_is_divided_between_them(clock):
    async def steps():
        pool = await replicas(2)
        meter = throughput.Throughput(pool)
        await pool.count()
        clock.now += 60
        await meter.start()
        ends = []
        for _ in range(2):
            clock.now += 2
            ends.append(await request(pool.actors[0].client))
        for end in ends:
            clock.now += 6
            await meter.count()
            yield meter.end_step(BATCH, TRAINED, SYNC)
            clock.now += 4
            await end()

    async def collect():
        return [row async for row in steps()]

    first, second = asyncio.run(collect())
    assert first == {
        "step_seconds": 10,
        "mfu": 60 / (50 * 4),
        "tokens_per_second": 20,
        "learner_tokens_per_second": 50,
        "sampled_tokens_per_second": 5,
        "learner_idle_share": 0.4,
        "replica_idle_share": (2 + 10) / 20,
    }
    assert second == first | {"replica_idle_share": 0.5}


def test_a_replica_that_is_dead_or_silent_holds_up_no_step(clock, monkeypatch):
    async def row(client):
        pool = await replicas(0)
        pool.actors.append(Actor(0, client, started=True))
        await (meter := throughput.Throughput(pool)).start()
        return meter.end_step(BATCH, TRAINED, SYNC)

    monkeypatch.setattr(throughput, "ANSWER_SECONDS", 0.01)
    for client in (actor.Replica(), SimpleNamespace(report=lambda _: asyncio.Event().wait())):
        assert asyncio.run(row(client))["replica_idle_share"] is None


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_reports_its_efficiency(tmp_path, lag):
    train(tmp_path, f"rollout.max_lag={lag}", "eval.every=0").json()
    for row in metrics(tmp_path):
        assert row["sampled_tokens"] / 4 < row["distinct_tokens"] <= row["computed_tokens"]
        assert row["step_seconds"] > sum(row[f"{stage}_seconds"] for stage in ("wait", "learner", "sync", "check"))
        assert row["mfu"] > 0
        assert 0 < row["learner_idle_share"] < 1
        assert 0 < row["replica_idle_share"] < 1
