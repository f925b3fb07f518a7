"""Fake CPU tensors, which have shapes and take no memory, and the peak of the memory that they would take.

torch's own `FakeTensorMode` takes ten times as long over a learner step, and its tensors cannot be read as a step reads
its scores. Here every fake tensor is a plain CPU tensor on one mapping of zeros that is never written, so autograd,
autocast, DTensor and FSDP treat it as any other. An operator's outputs get the shapes that its meta kernel gives, and
nothing is computed. Only indices that come from real indices are computed, such as the offsets of the attention.
"""

import mmap
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from torch._guards import active_fake_mode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.roofline import Work, work_of

ADDRESSES = 2**36
"""The size of the mapping, and so the most bytes of one tensor. A mapping that is only read reserves no memory."""
LARGEST_REAL = 2**22
"""The most elements of a tensor of indices that is computed."""
aten = torch.ops.aten


@dataclass
class Alias:
    """An output that is an operator's input, or a view of that with this size, stride and offset."""

    index: int
    view: tuple


@dataclass
class Shape:
    """An output with a storage of its own."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Allocation:
    """Counts a storage's bytes for as long as the storage, whose attribute it is, lives."""

    def __init__(self, memory, nbytes):
        self.memory, self.nbytes = memory, 0
        self.resize(nbytes)

    def resize(self, nbytes):
        self.memory.held += nbytes - self.nbytes
        self.memory.peak = max(self.memory.peak, self.memory.held)
        self.nbytes = nbytes

    def __del__(self):
        self.memory.held -= self.nbytes


class FakeMemory(TorchDispatchMode):
    """Makes every new floating-point tensor fake. `held` and `peak` are the bytes of their storages."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self._zeros = memoryview(mmap.mmap(-1, ADDRESSES, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))
        with warnings.catch_warnings(action="ignore"):  # torch warns once that the mapping cannot be written.
            self._start = torch.frombuffer(self._zeros, dtype=torch.uint8).data_ptr()
        self._count = 0
        self._shapes = {}
        self.work = Work()
        """What the operators have done, if `counts_work`."""
        self.counts_work = False

    @classmethod
    def ignore_compile_internals(cls):
        """Without this, `torch.compile` would compile nothing under this mode."""
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if DTensor in types:  # It comes back here with the operators on its shard.
            return NotImplemented
        if operator.is_view or active_fake_mode():  # DTensor finds shapes on fake tensors of torch's.
            return operator(*arguments, **keywords)
        if operator.namespace == "c10d":  # The fake process group would copy, and its callers want only the handle.
            return operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), arguments), **keywords)
        tensors = []
        key = (operator, _key(arguments, tensors), _key(tuple(keywords.items()), tensors))
        if key not in self._shapes:
            self._shapes[key] = _shapes_of(operator, arguments, keywords, tensors)
        shapes, indices = self._shapes[key]
        if shapes is NotImplemented or (indices and not any(map(self._is_fake, tensors))):
            return operator(*arguments, **keywords)
        outputs = self._outputs(shapes, tensors)
        Allocation(self, _workspace(operator, arguments))
        if self.counts_work:
            self.work += work_of(operator, arguments, keywords, outputs)
        return outputs

    def _is_fake(self, tensor):
        return 0 <= tensor.data_ptr() - self._start < ADDRESSES

    def _outputs(self, shapes, tensors):
        if isinstance(shapes, Shape):
            return self._new(shapes)
        if isinstance(shapes, list | tuple):
            return type(shapes)(self._outputs(shape, tensors) for shape in shapes)
        if not isinstance(shapes, Alias):
            return shapes
        given = tensors[shapes.index]
        return given.as_strided(*shapes.view[:2], given.storage_offset() + shapes.view[2]) if shapes.view else given

    def _new(self, shape):
        if not shape.nbytes:
            return torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype)
        self._count += 1  # Tensors at one address would be taken for tied.
        count = shape.nbytes // shape.dtype.itemsize
        tensor = torch.frombuffer(self._zeros, dtype=shape.dtype, count=count, offset=64 * self._count)
        tensor.untyped_storage().allocation = Allocation(self, shape.nbytes)
        return tensor.as_strided_(shape.size, shape.stride)


def _key(values, tensors):
    """Returns what decides an operator's shapes, and appends the tensors among `values` to `tensors`."""
    parts = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype, value.is_meta))
        elif isinstance(value, list | tuple):
            parts.append(_key(value, tensors))
        else:
            parts.append(None if isinstance(value, torch.ScriptObject) else (type(value), value))
    return tuple(parts)


def _shapes_of(operator, arguments, keywords, tensors):
    """Returns the outputs' shapes, or `NotImplemented` to run the operator, and whether all of them are indices."""
    on_meta = str(keywords.get("device") or (tensors and tensors[0].device)) == "meta"
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    if operator is aten.index.Tensor:
        reads = any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if on_meta or reads or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
        return NotImplemented, False
    metas = []

    def meta(tensor):
        metas.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
        return metas[-1]

    def shape(tensor):
        for index, given in enumerate(metas):
            if tensor.untyped_storage() is given.untyped_storage():
                return Alias(index, () if tensor is given else (tensor.shape, tensor.stride(), tensor.storage_offset()))
        return Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    arguments, keywords = tree_map_only(torch.Tensor, meta, (arguments, keywords))
    if any(argument.name == "device" for argument in operator._schema.arguments):
        keywords["device"] = torch.device("meta")
    outputs = operator(*arguments, **keywords)
    made = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
    indices = made and all(not output.is_floating_point() and output.numel() <= LARGEST_REAL for output in made)
    return tree_map_only(torch.Tensor, shape, outputs), indices


def _workspace(operator, arguments):
    """Returns the bytes that a GPU kernel takes for itself while it runs, where they are many.

    FlashAttention-2 sums the queries' gradient in float32, and first gives each query head gradients of its own keys
    and values.
    """
    if operator is not aten._flash_attention_backward.default:
        return 0
    _, q, k, *_ = arguments
    shared = q.shape[1] // k.shape[1]
    return 4 * q.numel() + (shared > 1) * 2 * shared * k.nbytes


@contextmanager
def fake_memory():
    """Yields the `FakeMemory` of the block. It also follows the storages that FSDP empties and fills by resizing."""
    resize, size = torch.UntypedStorage.resize_, torch.UntypedStorage.size

    def fake_resize(storage, nbytes):
        return storage.allocation.resize(nbytes) if hasattr(storage, "allocation") else resize(storage, nbytes)

    def fake_size(storage):
        return storage.allocation.nbytes if hasattr(storage, "allocation") else size(storage)

    with pytest.MonkeyPatch.context() as patch, FakeMemory() as memory:
        patch.setattr(torch.UntypedStorage, "resize_", fake_resize)
        patch.setattr(torch.UntypedStorage, "size", fake_size)
        yield memory
