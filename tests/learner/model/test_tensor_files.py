import pytest
import torch

from counterturn.envs.core.errors import InputError, RunError
from counterturn.learner.model.tensor_files import read_tensors, write_tensors

TENSORS = {"turned": torch.arange(6.0).view(2, 3).T}


def test_whoever_can_read_a_runs_other_files_can_read_its_tensors(tmp_path):
    write_tensors(TENSORS, tmp_path / "tensors")
    (tmp_path / "other").touch()
    assert (tmp_path / "tensors").stat().st_mode == (tmp_path / "other").stat().st_mode
    torch.testing.assert_close(read_tensors(tmp_path / "tensors"), TENSORS, atol=0, rtol=0)


def test_a_file_that_is_missing_cut_short_or_cannot_be_written_is_named(tmp_path):
    write_tensors(TENSORS, path := tmp_path / "cut")
    path.write_bytes(path.read_bytes()[:-1])
    for name in ("cut", "missing"):
        with pytest.raises(InputError, match=f"Cannot read .*{name}"):
            read_tensors(tmp_path / name)
    with pytest.raises(RunError, match=r"Cannot write .*missing"):
        write_tensors(TENSORS, tmp_path / "missing" / "tensors")
