"""Checks of what a run that met faults has left in its folder."""

from itertools import accumulate

import pytest
from safetensors.torch import load_file

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.credit.core.trained import trained_group, with_trained_branches

from support.commands import GAMES, groups, metrics

COUNTED = f"credit.method=infopo,{GAMES}:TurnCounter"


def assert_each_group_was_trained_once(out, steps, per_step):
    """For a run with `COUNTED`. The method's state and Adam's must have seen just what the stored episodes hold."""
    lines, stored = [line for line in metrics(out) if line["step"]], groups(out)
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    assert sorted(group.id for group in stored) == list(range(steps * per_step))
    assert {episode.end for group in stored for episode in group.episodes} <= {"finished", "truncated"}

    trained = [trained_group(with_trained_branches(group)) for group in stored]
    turns = [sum(len(episode.turns) for episode in group.episodes) for group in trained]
    seen = list(accumulate(turns, initial=0))[::per_step]
    checkpoints = RunFolder(out).checkpoints
    assert [line["credit_seen"] for line in lines] == pytest.approx(seen[:-1])
    assert checkpoints.state(steps)["methods"]["turn_counter"] == {"seen": seen[-1]}
    shards = [load_file(path) for path in checkpoints.folder(steps).glob("*.safetensors")]
    assert {int(own) for shard in shards for name, own in shard.items() if name.startswith("step/")} == {steps}
    assert max(line["mismatch_kl"] or 0 for line in lines) < 1e-8  # Tokens were sampled by the weights that they name.
    assert list(out.rglob(".partial*")) == []
