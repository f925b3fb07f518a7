"""Saves and loads the weights and the optimiser, from any number of ranks, as safetensors.

Each rank writes its rows of every tensor to one file, straight from where they lie, and reads only the rows that it
holds. The files have the names and the metadata that `torch.distributed.checkpoint` gives them.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.tensor import DTensor

from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.learner.model.weights.lazy import LazyTensor, local_rows
from counterturn.learner.model.weights.pieces import file_pieces, open_tensors, write_pieces
from counterturn.learner.training.distributed import current_rank, gather, rank_count
from counterturn.learner.training.optimizer import Optimizer

FROZEN = "frozen"
"""The frozen snapshot's folder in a checkpoint."""
CHECKSUM_SUFFIX = ".sha256"
"""A file that was written in the background is complete once its checksum lies beside it, under this suffix."""
OFFSETS = "DCP_SHARDING_INFO"
"""The key of a file's metadata that says where each of its tensors begins in the whole one."""

Shard = dict[str, tuple[Tensor, int]]
"""A rank's rows of each tensor, with the index of the first."""


class BackgroundSaver:
    """Writes a rank's part of a checkpoint on a thread, while the rank goes on with its work.

    Nothing is copied, so a save needs no memory. Instead the optimiser's next update waits until the files are written.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        optimizer.adam.register_step_pre_hook(self._wait)

    def begin(self, folder: Path, frozen: Mapping[str, Tensor]) -> list[str]:
        """Starts to write the optimiser's tensors and any frozen snapshot, which must not be changed in place.

        Returns the paths, within the folder, of the files that all ranks together are to write.
        """
        shards = {"": _shard(_tensors(self._optimizer))}
        if frozen:
            (folder / FROZEN).mkdir(exist_ok=True)
            shards[f"{FROZEN}/"] = _shard(frozen)
        stream = None
        if any(parameter.is_cuda for parameter in self._optimizer.parameters.values()):
            torch.cuda.synchronize()
            stream = torch.cuda.Stream()  # On the default one, each copy would queue behind the training's kernels.
        files = {folder / f"{prefix}{_file_name(current_rank())}": shard for prefix, shard in shards.items()}
        self._write = self._thread.submit(_write_with_checksums, files, stream)
        return [f"{prefix}{_file_name(rank)}" for prefix in shards for rank in range(rank_count())]

    def finish(self) -> None:
        """Waits until this rank's files are on the disk. Raises `RunError` if they could not be written."""
        write, self._write = self._write, None
        if write:
            write.result()

    def _wait(self, *_: object) -> None:
        """Waits without raising, since a rank that failed alone in an update would leave the others waiting."""
        if self._write:
            wait([self._write])


def save_checkpoint(optimizer: Optimizer, folder: Path) -> None:
    """Writes this rank's shards of the trained weights and of the optimiser's state. Every rank must call it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _write(_shard(_tensors(optimizer)), folder / _file_name(current_rank()))
    finally:
        gather(None)  # No rank returns before all have written.


def load_checkpoint(optimizer: Optimizer, folder: Path) -> None:
    """Loads the trained weights and the optimiser's state in place, whatever number of ranks saved them."""
    load_tensors(_tensors(optimizer), folder)


def load_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Fills this rank's shards of the tensors from the files of all ranks in a folder."""
    for name, saved in saved_tensors(tensors, folder).items():
        saved.copy_into(tensors[name])


def saved_tensors(like: Mapping[str, Tensor], folder: Path) -> dict[str, LazyTensor]:
    """Returns the saved tensors of these names, unread. Raises `InputError` unless they are whole and of that shape."""
    parts = defaultdict(list)
    try:
        for file in sorted(folder.glob("*.safetensors")):
            tensors, metadata = open_tensors(file)
            offsets = json.loads(metadata.get(OFFSETS, "{}"))
            for name in tensors.keys() & like.keys():
                if tensors[name].rows:
                    parts[name].append((offsets[name]["saved_offsets"][0] if offsets else 0, tensors[name]))
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the checkpoint {folder}: {error}.") from None
    for name, tensor in like.items():
        parts[name].sort(key=lambda part: part[0])
        require(
            _tile(parts[name], tensor.shape),
            f"Cannot read the checkpoint {folder}: it does not hold {name} in the shape {tuple(tensor.shape)}.",
        )
    return {
        name: LazyTensor(tensor.shape, parts[name][0][1].dtype, partial(_read_joined, parts[name]))
        for name, tensor in like.items()
    }


def _tile(parts: Sequence[tuple[int, LazyTensor]], shape: torch.Size) -> bool:
    """Says whether the parts, each with its first row, make up a tensor of this shape with no gap or overlap."""
    ends = [0, *(first + part.rows for first, part in parts)]
    return ends == [*(first for first, _ in parts), shape[0]] and all(part.shape[1:] == shape[1:] for _, part in parts)


def _read_joined(parts: Sequence[tuple[int, LazyTensor]], start: int, stop: int) -> Tensor:
    spans = ((part, max(start - first, 0), min(stop - first, part.rows)) for first, part in parts)
    rows = [part.read(begin, end) for part, begin, end in spans if begin < end]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    """Returns the weights and Adam's state by name. It creates any missing state, so that it can be saved or filled."""
    tensors = {}
    for name, parameter in optimizer.parameters.items():
        state = optimizer.adam.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        tensors[f"weight/{name}"] = parameter.detach()
        tensors |= {f"{key}/{name}": value.view(1) if key == "step" else value for key, value in state.items()}
    return tensors


def _shard(tensors: Mapping[str, Tensor]) -> Shard:
    """Returns what this rank writes. A tensor that is not sharded is the same on every rank, and rank 0 writes it."""
    rows = {
        name: local_rows(tensor)
        for name, tensor in tensors.items()
        if isinstance(tensor, DTensor) or current_rank() == 0
    }
    return {name: (local, first) for name, (local, first) in rows.items() if len(local)}


def _file_name(rank: int) -> str:
    return f"shard-{rank + 1:05d}-model-00001-of-00001.safetensors"


def _write(shard: Shard, path: Path) -> str:
    """Writes one file, and returns its SHA-256."""
    offsets = {name: {"saved_offsets": [first, *[0] * (local.dim() - 1)]} for name, (local, first) in shard.items()}
    tensors = {name: LazyTensor.of(local) for name, (local, _) in shard.items()}
    digest = hashlib.sha256()
    try:
        write_pieces(file_pieces(tensors, {OFFSETS: json.dumps(offsets), "DCP_VERSION": "1.0"}), path, digest.update)
    except RunError:
        path.unlink(missing_ok=True)  # If the disk is full, the step under way needs the room for its episodes.
        raise
    return digest.hexdigest()


def _write_with_checksums(files: Mapping[Path, Shard], stream: torch.cuda.Stream | None) -> None:
    for path, shard in files.items():
        with torch.cuda.stream(stream) if stream is not None else nullcontext():
            checksum = _write(shard, path)
        try:
            (draft := path.with_suffix(".draft")).write_text(checksum)
            draft.rename(f"{path}{CHECKSUM_SUFFIX}")
        except OSError as error:
            raise RunError(f"Cannot write {path}{CHECKSUM_SUFFIX}: {error.strerror}.") from None
