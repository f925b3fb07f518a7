"""A stand-in for libnccl and for CUDA's streams, whose members talk through files in the folder FAKE_NCCL.

It is called through C function pointers with the types of nccl.h. As in NCCL, a member whose peer has died or stopped
waits for ever and gets no error, a kernel reaches its stream only some time after its call has returned, and an aborted
kernel leaves garbage. What NCCL forbids is an error: a blocking communicator, which could not be aborted safely, a call
before the last has been launched, and any use after an abort.
"""

import ctypes
import itertools
import os
import threading
import uuid
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from counterturn.actors.weight_sync import nccl

SUCCESS, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 3, 4, 5, 6, 7
ERRORS = {
    number: ctypes.create_string_buffer(text)
    for number, text in {3: b"internal error", 4: b"invalid argument", 5: b"invalid usage", 6: b"remote error"}.items()
}
ELEMENT_BYTES = {0: 1, 1: 1, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 8: 8, 9: 2}
MEMBERS, STREAMS, HANDLES, THREAD = {}, {}, itertools.count(2**40), threading.local()
FUNCTIONS = {}


class UniqueId(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 128),)


class Config(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


@dataclass
class Member:
    folder: Path
    rank: int
    size: int
    numbers: itertools.count = field(default_factory=itertools.count)
    unlaunched: "Kernel | None" = None
    joined: bool = False

    def all_reached(self, point):
        (self.folder / f"{point}.{self.rank}").touch()
        return all((self.folder / f"{point}.{rank}").exists() for rank in range(self.size))


@dataclass
class Kernel:
    member: Member
    stream: "Stream"
    number: int
    address: int
    length: int
    root: int | None
    """None for an all-reduce, which moves nothing here."""
    polls: int = 0

    def ended(self):
        data = self.member.folder / f"{self.number}.data"
        if self.root == self.member.rank and not data.exists():
            data.write_bytes(ctypes.string_at(self.address, self.length))
        if not self.member.all_reached(self.number):
            return False
        if self.root is not None:
            assert data.stat().st_size == self.length
            ctypes.memmove(self.address, data.read_bytes(), self.length)
        return True


class Stream:
    def __init__(self):
        self.cuda_stream = next(HANDLES)
        self.kernels = []
        STREAMS[self.cuda_stream] = self

    def query(self):
        while self.kernels and self.kernels[0].ended():
            self.kernels.pop(0)
        return not self.kernels


def current_stream():
    return vars(THREAD).get("stream") or vars(THREAD).setdefault("stream", Stream())


def exported(*types, result=c_int):
    def export(function):
        def guarded(*arguments):
            with suppress(Exception):  # ctypes would print it, and return anything.
                return function(*arguments)
            return INTERNAL_ERROR

        FUNCTIONS[function.__name__] = CFUNCTYPE(result, *types)(guarded)

    return export


@exported(c_int, result=c_void_p)
def ncclGetErrorString(result):
    return ctypes.addressof(ERRORS[result])


@exported(POINTER(UniqueId))
def ncclGetUniqueId(identity):
    identity.contents.name = (name := uuid.uuid4().hex).encode()
    Path(os.environ["FAKE_NCCL"], name).mkdir(parents=True)
    return SUCCESS


@exported(POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config))
def ncclCommInitRankConfig(handle, size, identity, rank, config):
    config = config.contents
    if config.magic != 0xCAFEBEEF or config.size != ctypes.sizeof(Config) or not 0 <= rank < size:
        return INVALID_ARGUMENT
    if config.blocking or not 21400 <= config.version < 21700:  # Earlier it is not read, and later more fields are.
        return INVALID_USAGE
    handle[0] = next(HANDLES)
    MEMBERS[handle[0]] = Member(Path(os.environ["FAKE_NCCL"], identity.name.decode()), rank, size)
    return IN_PROGRESS


@exported(c_void_p, POINTER(c_int))
def ncclCommGetAsyncError(handle, state):
    if not (member := MEMBERS.get(handle)):
        return INVALID_ARGUMENT
    member.joined = member.joined or member.all_reached("joined")
    if kernel := member.unlaunched:
        kernel.polls += 1
        if kernel.polls > 1:
            kernel.stream.kernels.append(kernel)
            member.unlaunched = None
    busy = member.unlaunched or not member.joined
    state[0] = REMOTE_ERROR if (member.folder / "cut").exists() else IN_PROGRESS if busy else SUCCESS
    return SUCCESS


def enqueue(address, count, kind, root, handle, stream):
    if not (member := MEMBERS.get(handle)) or member.unlaunched or not member.joined:
        return INVALID_ARGUMENT
    member.unlaunched = Kernel(
        member, STREAMS[stream], next(member.numbers), address, count * ELEMENT_BYTES[kind], root
    )
    return IN_PROGRESS


@exported(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclAllReduce(source, target, count, kind, operation, handle, stream):
    return enqueue(target, count, kind, None, handle, stream)


@exported(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclBroadcast(source, target, count, kind, root, handle, stream):
    return enqueue(target, count, kind, root, handle, stream) if source == target else INVALID_ARGUMENT


@exported(c_void_p)
def ncclCommAbort(handle):
    member = MEMBERS.pop(handle)
    for stream in list(STREAMS.values()):
        for kernel in [kernel for kernel in stream.kernels if kernel.member is member]:
            stream.kernels.remove(kernel)
            if kernel.root not in (None, member.rank):
                ctypes.memset(kernel.address, 0xFF, kernel.length)
    return SUCCESS


def load(name):
    """New pointers to the functions, which know nothing of their types, as those from `ctypes.CDLL`."""
    assert name == "libnccl.so.2"
    untyped = type("Function", (ctypes._CFuncPtr,), {"_flags_": ctypes._FUNCFLAG_CDECL, "_restype_": c_int})
    return SimpleNamespace(**{name: untyped(ctypes.cast(each, c_void_p).value) for name, each in FUNCTIONS.items()})


def install(set_attribute):
    set_attribute(nccl, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
    set_attribute(nccl, "_stream", current_stream)
    set_attribute(nccl.Communicator, "device", "cpu")


def variables(folder):
    """With these, every warm Python has the stand-in."""
    here = Path(__file__).parent
    return {"FAKE_NCCL": str(folder), "PYTHONPATH": f"{here.parent}{os.pathsep}{here / 'with_fake_nccl'}"}


def use(monkeypatch, folder):
    """Gives the stand-in to this process, and to the warm Pythons that it starts."""
    install(monkeypatch.setattr)
    for name, value in variables(folder).items():
        monkeypatch.setenv(name, value)
