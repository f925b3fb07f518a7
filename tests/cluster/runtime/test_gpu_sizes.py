"""A real Ray cluster, whose GPUs Ray only counts and whose driver is a script."""

import pytest

from support.commands import apart
from support.hosts import Cluster
from support.warm import warm


@pytest.mark.cluster
def test_train_asks_a_clusters_nodes_and_refuses_gpus_that_are_too_small(tmp_path):
    out = tmp_path / "shared" / "run"
    with Cluster(tmp_path, [{"cpus": 2, "gpus": 2}]) as cluster:
        driver = cluster.bin / "nvidia-smi"
        driver.write_text("#!/bin/sh\necho 512\necho '[N/A]'\necho 1024\n")
        driver.chmod(0o755)
        arguments = ["train", "demo", "device=cuda", "--address", "auto", "--out", out]
        result = apart(*arguments, command=[*cluster.hosts[0].command, *warm()])
    assert result.code == 2
    assert "a GPU has 1.0" in result.err
    assert not out.exists()
