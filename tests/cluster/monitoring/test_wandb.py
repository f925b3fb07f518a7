"""The real wandb package, offline and in a network namespace that has loopback alone."""

import json
import os
import shutil
import struct
import sys

import pytest

from support.commands import apart

pytestmark = pytest.mark.slow

NAMESPACE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]
PROGRAM = """
import json, sys
from pathlib import Path
from counterturn.cluster.monitoring.wandb_log import wandb_log
from counterturn.envs.core.errors import InputError

project, folder, lines = json.loads(sys.argv[1])
try:
    with wandb_log(project, Path(folder), {"learner": {"lr": 0.5}}) as log:
        for line in lines:
            if line == "stop":
                raise KeyboardInterrupt
            log.recorded(line)
except KeyboardInterrupt:
    print("stopped", file=sys.stderr)
except InputError as error:
    sys.exit(f"refused: {error}")
"""


@pytest.fixture
def logged(tmp_path):
    if not (shutil.which("unshare") and apart("true", command=NAMESPACE).code == 0):
        pytest.skip("Needs iproute2 and the right to make a namespace")

    def run(call, mode="offline"):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "WANDB_MODE": mode, "WANDB_ERROR_REPORTING": "false"}
        command = [*NAMESPACE, sys.executable, "-c", PROGRAM]
        return apart(json.dumps(call), command=command, env=env, cwd=tmp_path)

    return run


def stored(path, kind):
    """The records of one kind in a `.wandb` file: after 7 bytes, pieces with a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, records = path.read_bytes(), 7, []
    assert len(data) < 2**15, "Only in the first block is every piece a whole record."
    while at < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, at)
        records.append(Record.FromString(data[at + 7 : at + 7 + length]))
        at += 7 + length
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def values(items):
    pairs = ((item.key or item.nested_key[0], json.loads(item.value_json)) for item in items)
    return {key: value for key, value in pairs if not key.startswith("_")}


def test_a_resumed_run_continues_the_same_wandb_run(logged, tmp_path):
    first = [{"step": 1, "reward": 0.25, "entropy": None}, {"step": 2, "reward": 0.5}, "stop"]
    again = [{"step": 2, "reward": 0.75}]
    files, errors = [], []
    for run in (("team/games", "a/qwen", first), ("team/games", "a/qwen", again), ("games", "b/qwen", [])):
        result = logged(run)
        assert (result.code, result.out) == (0, "")
        errors.append(result.err)
        files += set((tmp_path / run[1]).glob("wandb/offline-run-*/*.wandb")) - set(files)
    assert errors == ["stopped\n", "", ""]

    stopped, resumed, other = (stored(path, "run")[0] for path in files)
    assert stopped.run_id == resumed.run_id != other.run_id
    assert (resumed.entity, resumed.project, resumed.display_name) == ("team", "games", "qwen")
    assert (other.entity, other.project) == ("", "games")
    assert values(resumed.config.update) == {"learner": {"lr": 0.5}}
    assert [[values(line.item) for line in stored(path, "history")] for path in files] == [
        [{"step": 1, "reward": 0.25}, {"step": 2, "reward": 0.5}],
        again,
        [],
    ]
    assert ("*", "step") in [(metric.glob_name, metric.step_metric) for metric in stored(files[1], "metric")]
    assert [stored(path, "exit")[0].exit_code for path in files] == [1, 0, 0]


@pytest.mark.parametrize(
    ("project", "options", "advice"),
    [
        ("games", {"mode": "online"}, "set WANDB_API_KEY"),
        ("what?", {}, "metrics.wandb=what?"),
    ],
)
def test_a_missing_key_and_a_bad_name_are_refused(logged, project, options, advice):
    result = logged((project, "run", []), **options)
    assert result.err.startswith("refused: ") and advice in result.err and not result.out
