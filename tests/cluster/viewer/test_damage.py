"""What `view` and `status` make of a damaged run, a full disk and a traceback."""

import errno
import shutil
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.groups import find_group
from counterturn.cluster.viewer.listing import Filter, page
from counterturn.cluster.viewer.messages import headline
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.envs.core.errors import InputError

from support.commands import here
from support.evaluated import evaluated_run
from support.viewing import STORED, mixed_run


def test_status_shows_a_run_whose_newest_checkpoint_is_damaged(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "run-2", tmp_path / "run"))
    whole = here("status", run.path, "--json").json()
    assert whole["damage"] is None
    next(run.checkpoints.last_folder().rglob("*.safetensors")).write_bytes(b"")
    assert "is damaged" in here("status", run.path).out
    (run.checkpoints.last_folder() / "state.json").write_text("{")
    damaged = here("status", run.path, "--json").json()
    assert "state.json" in damaged["damage"]
    assert damaged | {"damage": None} == whole


def test_a_damaged_file_or_value_costs_only_its_own_episodes(tmp_path):
    run = mixed_run(tmp_path / "run")
    run.episode_file(3, 1).write_bytes(b"PAR1")
    table = pq.read_table(path := run.episode_file(2, 0))
    pq.write_table(pa.Table.from_pylist([row | {"prompt": "{"} for row in table.to_pylist()], table.schema), path)

    assert len(find_group(run, Tokens(run), 3, 6)["episodes"]) == 2
    with pytest.raises(InputError, match="step-000002"):
        find_group(run, Tokens(run), 2, 4)
    assert len(page(run, Filter(text="go."))["faults"]) == 2
    result = here("view", run.path, "--export", tmp_path / "run.html", "--json").json()
    assert (result["groups"], result["skipped"]) == (4, [run.episode_file(3, 1).name, path.name])


def test_a_damaged_value_in_one_evaluation_is_named_and_the_other_is_exported(tmp_path):
    run = evaluated_run(tmp_path / "run")
    table = pq.read_table(path := run.evaluation_file(4))
    pq.write_table(pa.Table.from_pylist([row | {"prompt": "{"} for row in table.to_pylist()], table.schema), path)
    result = here("view", run.path, "--export", tmp_path / "run.html", "--json").json()
    assert (result["held_out"], result["skipped"]) == (5, ["evaluations/step-000004.parquet"])


def test_an_export_that_fills_the_disk_leaves_no_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = mixed_run(tmp_path / "run")
    monkeypatch.setattr("os.fsync", full)
    result = here("view", run.path, "--export", tmp_path / "run.html")
    assert result.code == 2
    assert "No space left" in " ".join(result.err.split())
    assert list(tmp_path.iterdir()) == [run.path]


def raised(error):
    try:
        raise error
    except Exception as caught:
        return caught


@pytest.mark.parametrize(
    ("error", "last"),
    [
        (ValueError("bad"), "ValueError: bad"),
        (ValueError("two faults\n  a\n  b"), "ValueError: two faults\n  a\n  b"),
        (ExceptionGroup("tasks", [raised(KeyError("x"))]), "KeyError: 'x'"),
    ],
)
def test_a_tracebacks_headline_is_its_exception(error, last):
    assert headline("".join(traceback.format_exception(raised(error)))) == last
