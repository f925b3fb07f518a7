"""Lets torch's compiler trace the fused layers, and runs its graphs without generating code."""

from contextlib import contextmanager

import pytest
import torch

from counterturn.learner.model.blocks.checkpointing import MemoryUse, Recomputed
from counterturn.learner.options.learner import PolicyOptions

from support.learning import assert_equals_flat, make_learner, random_group, tree_step


class Graphs(list):
    """The graphs that were compiled, and the set of those that `ran`."""

    def __init__(self):
        super().__init__()
        self.ran = set()


@contextmanager
def compiling(fault=lambda out: out):
    """Yields the `Graphs` of the block. Each floating-point output of a graph passes through `fault`."""
    graphs = Graphs()

    def backend(graph, *_, **__):
        def run(*inputs):
            graphs.ran.add(graph)
            return [fault(out) if torch.is_tensor(out) and out.is_floating_point() else out for out in graph(*inputs)]

        graphs.append(graph)
        return run

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield graphs
    torch.compiler.reset()


def fused_or_plain_on_both(rank, paths, _):
    """Trains under FSDP2 with the default of a GPU: also in one context group, and with rank 1 unable to compile."""
    (path,) = paths
    broken = False

    def fault(out):
        if broken and rank:
            raise OSError("There is no compiler.")
        return out

    with compiling(fault) as graphs, pytest.MonkeyPatch.context() as patch:
        patch.setattr(PolicyOptions, "compiles", lambda *_: True)
        for broken, sharing in ((False, 1), (False, 2), (True, 1)):
            learner = make_learner(path, ranks=2, context_parallel=sharing, token_budget=200)
            learner.policy.use_memory(MemoryUse(200, 200, [(1000, Recomputed(2, 1))]))
            assert learner.policy.fusion.on != broken
            assert ("There is no compiler" in str(learner.policy.fusion.obstacle)) == broken
            compiled = len(graphs)
            groups = [random_group(learner.chat, seed, seed, episodes=count) for seed, count in enumerate([6, 1])]
            own = [groups[rank]] if sharing == 1 else [] if rank else groups
            assert_equals_flat(path, learner, groups, *tree_step(learner, own))
            assert len(graphs) == compiled
