"""Calls NCCL through a non-blocking communicator, which can be aborted at any moment without ending the process.

NCCL waits for ever for a peer that has died. It allows an abort only if the communicator is non-blocking, and no thread
is inside one of its calls. vLLM's wrapper of NCCL is blocking, and torch's has a watchdog that ends the process when a
peer fails. So this module calls the library that torch has loaded by itself.
"""

import ctypes
import functools
import threading
import weakref
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import torch
from torch import Tensor

from counterturn.envs.core.errors import InputError

LIBRARY = "libnccl.so.2"
ABORT_SECONDS = 10
"""How long an abort is waited for. It stops the kernels first, and may then take its time to free connections."""

# These are from nccl.h.
SUCCESS = 0
IN_PROGRESS = 7
UINT8 = 1
SUM = 0
MAGIC = 0xCAFEBEEF
CONFIG_VERSION = 21400
"""NCCL 2.14 defined the fields of `_Config`. A later release gives the fields that it has added their defaults."""


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class _Config(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)]


_ARGUMENTS: dict[str, list[Any]] = {
    "ncclGetErrorString": [c_int],
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRankConfig": [POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)],
    "ncclCommGetAsyncError": [c_void_p, POINTER(c_int)],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
}


def unique_id() -> bytes:
    """Returns a new id, by which the members of one communicator find this process."""
    identity = _UniqueId()
    _check(_library().ncclGetUniqueId(identity))
    return bytes(identity)


class Communicator:
    """One member's end of an NCCL communicator, on the current GPU and stream. It is aborted when it is dropped.

    No call waits for the other members. After each, the constructor included, poll `idle` until it is true.
    """

    device = "cuda"

    def __init__(self, identity: bytes, rank: int, size: int) -> None:
        self._flag = torch.zeros(1, dtype=torch.uint8, device=self.device)  # It also gives this thread its context.
        self._handle = c_void_p()
        # This runs in whichever thread drops the last reference, and NCCL needs no clean-up at the process's exit.
        self.abort = weakref.finalize(self, _abort, _library(), self._handle)
        self.abort.atexit = False
        config = _Config(ctypes.sizeof(_Config), MAGIC, CONFIG_VERSION, blocking=0)
        _check(
            _library().ncclCommInitRankConfig(self._handle, size, _UniqueId.from_buffer_copy(identity), rank, config)
        )

    def barrier(self) -> None:
        """Starts a collective that ends once every member has started it."""
        flag = self._flag.data_ptr()
        _check(_library().ncclAllReduce(flag, flag, 1, UINT8, SUM, self._handle, _stream().cuda_stream))

    def broadcast(self, tensor: Tensor) -> None:
        """Starts to broadcast a contiguous tensor from rank 0, in place."""
        data = tensor.data_ptr()
        _check(_library().ncclBroadcast(data, data, tensor.nbytes, UINT8, 0, self._handle, _stream().cuda_stream))

    def idle(self) -> bool:
        """Returns whether all that was started has ended, or raises the error that NCCL has met."""
        state = c_int()
        _check(_library().ncclCommGetAsyncError(self._handle, state))
        # NCCL's own thread puts a kernel on the stream, which until then would seem to have finished.
        return _check(state.value) == SUCCESS and bool(_stream().query())


@functools.cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise InputError(f"The weight sync between GPUs needs NCCL, which torch's CUDA build brings: {error}") from None
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.ncclGetErrorString.restype = c_char_p
    return library


def _stream() -> Any:
    return torch.cuda.current_stream()


def _check(result: int) -> int:
    if result not in (SUCCESS, IN_PROGRESS):
        reason = _library().ncclGetErrorString(result).decode()
        raise RuntimeError(f"NCCL failed: {reason}. With NCCL_DEBUG=WARN it prints more.")
    return result


def _abort(library: Any, handle: c_void_p) -> None:
    thread = threading.Thread(target=library.ncclCommAbort, args=(handle,), daemon=True)
    thread.start()
    thread.join(ABORT_SECONDS)
