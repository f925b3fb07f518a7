"""Every actor of a plan that fits finds its GPUs on one node. A model of Ray's scheduler stands in for a cluster."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
import ray
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from counterturn.cluster.planning.capacity import Need
from counterturn.cluster.runtime import ray_host


class Scheduler:
    """Packs a group as Ray does, the largest bundles first and from the emptiest node on. It spreads lone actors."""

    def __init__(self, gpus):
        self.free = Counter({f"{node:056x}": count for node, count in enumerate(gpus, 1)})

    def placement_group(self, bundles, strategy):
        sizes = dict(enumerate(bundle.get("GPU", 0) for bundle in bundles))
        nodes, left = {}, self.free.copy()
        for node, _ in self.free.most_common():
            for index in sorted(sizes.keys() - nodes.keys(), key=sizes.get, reverse=True):
                if sizes[index] <= left[node]:
                    nodes[index] = node
                    left[node] -= sizes[index]
        fits = len(nodes) == len(sizes)
        self.free = left if fits else self.free
        return SimpleNamespace(wait=lambda _: fits, nodes=nodes if fits else {}, sizes=sizes)

    def remove_placement_group(self, group):
        for index, node in group.nodes.items():
            self.free[node] += group.sizes[index]

    def placement_group_table(self, group):
        return {"bundles_to_node_id": group.nodes}

    def start(self, gpus, strategy):
        """Returns whether an actor outside any group finds its GPUs."""
        node = getattr(strategy, "node_id", None) or self.free.most_common(1)[0][0]
        self.free[node] -= gpus
        return self.free[node] >= 0


def placed(gpus, ranks, pools):
    """Starts the actors of these numbers of GPUs in order. Returns whether each started, and the ranks on each node."""
    needs = {"learner": Need(1, 1), "replicas": Need(1, pools[0])} | {
        f"llm.{i}": Need(1, n) for i, n in enumerate(pools[1:])
    }
    plan = SimpleNamespace(sizes=dict.fromkeys(needs, 1) | {"learner": ranks}, needs=needs, colocated=False)
    plan.actors = lambda sizes: [needs[name] for name, size in sizes.items() for _ in range(size)]
    scheduler = Scheduler(gpus)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 64, "GPU": n}} for n in gpus])
        patch.setattr(ray_host, "RELEASE_WAIT", 0)
        host = ray_host.ClusterHost()
        host._ray = SimpleNamespace(util=scheduler)
        asyncio.run(host.reserve(plan, 0))
    started = [scheduler.start(size, host._where(Need(1, size), None)["scheduling_strategy"]) for size in pools]
    return started, sorted(Counter(host._learner.nodes.values()).values()) if ranks else []


@settings(max_examples=100)
@given(
    gpus=st.lists(st.sampled_from([3, 4, 5, 8]), min_size=2, max_size=3),
    ranks=st.integers(0, 9),
    pools=st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=4),
)
@example(gpus=[4, 3], ranks=3, pools=[4])  # The learner would take the only node that the replica fits.
@example(gpus=[4, 4], ranks=0, pools=[1, 1, 4])  # The small actors would spoil both nodes.
def test_no_actor_of_a_plan_that_fits_is_left_without_gpus_on_one_node(gpus, ranks, pools):
    assume(Scheduler(gpus).placement_group([{"GPU": size} for size in [1] * ranks + pools], "PACK").wait(0))
    started, ranks_on_nodes = placed(gpus, ranks, pools)
    assert all(started)
    assert sum(ranks_on_nodes) == ranks


def test_the_learner_keeps_the_largest_node_if_the_pools_fit_beside_it():
    assert placed([8, 4], 8, [2, 2]) == ([True, True], [8])
