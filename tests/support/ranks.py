"""Runs the learner on two FSDP2 ranks over gloo."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from counterturn.actors.weight_sync.broadcast import Rendezvous
from counterturn.cluster.runtime.local_ray import loopback_only
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.checkpoint import load_checkpoint, save_checkpoint
from counterturn.learner.training.export import export_model
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.learning import assert_equals_flat, make_learner, random_group, tree_step
from support.warm import warm

SHARES = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 1)), min_size=1, max_size=4)
"""Each group's seed and rank."""


def on_two_ranks(main, paths, folder):
    """Calls `main(rank, paths, folder)` in two processes. What they print is the test's own output."""
    command = warm("-c", "from support.ranks import _join; _join()", main.__module__, main.__name__, str(folder))
    variables = os.environ | loopback_only() | {"PYTHONPATH": str(Path(__file__).parents[1])}
    ranks = [subprocess.Popen([*command, str(rank), json.dumps(paths)], env=variables) for rank in range(2)]
    try:
        assert [rank.wait(1200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def _join():
    module, name, folder, rank, paths = sys.argv[-5:]
    main = getattr(importlib.import_module(module), name)
    store = Rendezvous(f"{folder}/rendezvous", 2, 300).store()
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=2)
    main(int(rank), json.loads(paths), Path(folder))
    dist.destroy_process_group()


def vision_rank(rank, paths, folder):
    for path in paths:
        for options in ({"lora_rank": 2, "cpu_offload": True}, {}):
            learner = make_learner(path, ranks=2, token_budget=300, **options)
            groups = [random_group(learner.chat, 3, episodes=3)]
            assert_equals_flat(path, learner, groups, *tree_step(learner, groups[rank:]))
    learner = make_learner(path, ranks=2, lr=1e-2)
    learner.step(groups[rank:], 1, 1)
    save_checkpoint(learner.optimizer, folder / "checkpoint")
    load_checkpoint(learner.optimizer, folder / "checkpoint")
    (folder / "model").mkdir(exist_ok=True)
    export_model(learner.policy, learner.chat, folder / "model")


def text_rank(rank, paths, folder):
    def compare(path, groups, owners, reference=None, **options):
        learner = make_learner(path, ranks=2, reference=reference, **options)
        groups = groups(learner.chat)
        # As the self-check does between steps: a forward pass, on one rank's text, that no backward pass follows.
        score_sequences(learner.policy, [TokenSequence.of([1, 2], [3])] * rank, 100)
        share = [group for group, owner in zip(groups, owners, strict=True) if owner == rank]
        assert_equals_flat(path, learner, groups, *tree_step(learner, share), reference)

    def three(chat):
        return [random_group(chat, seed, seed, episodes=3) for seed in range(3)]

    def one_without_probes(chat):
        groups = three(chat)
        for episode in groups[0].episodes:
            del episode.turns[1:]
        return groups

    # Both ranks draw the same examples. Neither may shrink one, since they must stay in step.
    @settings(derandomize=True, database=None, deadline=None, max_examples=4, phases=[Phase.generate])
    @given(shares=SHARES, budget=st.sampled_from([100, 400, 8192]))
    def random_trees(path, shares, budget):
        def groups(chat):
            return [random_group(chat, seed, identity) for identity, (seed, _) in enumerate(shares)]

        compare(path, groups, [owner for _, owner in shares], token_budget=budget)

    for path in paths:
        random_trees(path)
        compare(path, three, [0, 1, 0], token_budget=500)
    compare(paths[0], three, [1, 1, 1], loss=LossOptions(kl=0.1), reference=paths[0])
    compare(paths[0], one_without_probes, [0, 1, 1])
    compare(paths[2], three, [0, 1, 1], cpu_offload=True, activation_checkpointing=True)

    for dtype in (torch.bfloat16, torch.float32):  # The first step moves the adapter off zero.
        adapted = make_learner(
            paths[2],
            ranks=2,
            dtype=dtype,
            lora_rank=4,
            lr=1e-2,
            loss=LossOptions(kl=0.5),
            reference=paths[2],
            cpu_offload=True,
        )
        groups = three(adapted.chat)
        assert adapted.step(groups[rank::2], 1, 1).grad_norm > 0
    assert_equals_flat(paths[2], adapted, groups, *tree_step(adapted, groups[rank::2]), paths[2])

    learner = make_learner(paths[0], ranks=2, lr=1e-2, minibatches=2)
    learner.step(three(learner.chat)[rank::2], 1, 1)
    save_checkpoint(learner.optimizer, folder / "checkpoint")
    resumed = make_learner(paths[0], ranks=2)
    load_checkpoint(resumed.optimizer, folder / "checkpoint")
    torch.testing.assert_close(dict(resumed.policy.full_weights()), dict(learner.policy.full_weights()), atol=0, rtol=0)
    (folder / "model").mkdir(exist_ok=True)
    export_model(learner.policy, learner.chat, folder / "model")
