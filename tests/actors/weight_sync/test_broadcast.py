"""The channel over real gloo and over a stand-in for NCCL, with each member on a thread of its own."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from counterturn.actors.weight_sync import broadcast, nccl
from counterturn.actors.weight_sync.broadcast import BroadcastAborted, Channel, Rendezvous, checksum
from counterturn.cluster.runtime.local_ray import loopback_only
from counterturn.envs.core.errors import InputError

from support import fake_nccl

SHAPES = {"a.weight": (64, 32), "norm.weight": (8,), "b.weight": (4, 16, 32), "b.bias": (8,), "c.weight": (64, 32)}
SHAPES |= {f"{name}.weight": (64, 32) for name in "de"}
MANIFEST = list(SHAPES.items())
WEIGHTS = {name: torch.randn(shape, generator=torch.Generator().manual_seed(len(name))) for name, shape in MANIFEST}
EITHER = pytest.mark.parametrize("transport", ["gloo", "nccl"])


@pytest.fixture
def threads(monkeypatch, tmp_path):
    fake_nccl.use(monkeypatch, tmp_path / "nccl")
    for name, value in loopback_only().items():
        monkeypatch.setenv(name, value)
    for name, value in {"ALONE_BYTES": 1000, "IN_FLIGHT_BYTES": 0, "TICK_SECONDS": 0.02}.items():
        monkeypatch.setattr(broadcast, name, value)
    with ThreadPoolExecutor(3) as pool:
        yield pool


def form(threads, rendezvous, transport):
    return list(threads.map(lambda rank: Channel(rendezvous, rank, transport, torch.float32), range(rendezvous.size)))


def assert_weights_arrive(threads, sender, *receivers):
    receiving = [threads.submit(dict, receiver.receive(MANIFEST)) for receiver in receivers]
    assert sender.send(MANIFEST, iter(WEIGHTS.items())) == checksum(WEIGHTS.values())
    for future in receiving:
        torch.testing.assert_close(future.result(), WEIGHTS, atol=0, rtol=0)
    return list(future.result())


@EITHER
def test_weights_arrive_and_a_bias_follows_its_large_weight(threads, tmp_path, transport):
    channels = form(threads, Rendezvous(str(tmp_path / "group"), 3, 300), transport)
    for _ in range(2):
        order = assert_weights_arrive(threads, *channels)
    assert order == ["a.weight", "b.weight", "norm.weight", "b.bias", "c.weight", "d.weight", "e.weight"]


@pytest.mark.parametrize("size", [10_000, 20_000, 2**20])
def test_weights_arrive_in_rounds_of_several_buckets(threads, tmp_path, monkeypatch, size):
    monkeypatch.setattr(broadcast, "IN_FLIGHT_BYTES", size)
    assert_weights_arrive(threads, *form(threads, Rendezvous(str(tmp_path / "group"), 3, 300), "gloo"))


@EITHER
def test_an_abort_frees_those_that_wait_for_a_frozen_member_and_they_form_a_new_group(threads, tmp_path, transport):
    rendezvous = Rendezvous(str(tmp_path / "group"), 3, 300)
    sender, survivor, frozen = form(threads, rendezvous, transport)
    places = {name: torch.zeros(shape) for name, shape in MANIFEST}
    sending = threads.submit(sender.send, MANIFEST, iter(WEIGHTS.items()))
    receiving = threads.submit(dict, survivor.receive(MANIFEST, places))
    next(rest := frozen.receive(MANIFEST))
    with pytest.raises(TimeoutError):
        sending.result(0.2)
    rendezvous.abort()
    assert [type(future.exception(300)) for future in (sending, receiving)] == [BroadcastAborted] * 2
    rest.close()
    frozen.close()
    assert_weights_arrive(threads, *form(threads, Rendezvous(str(tmp_path / "next"), 2, 300), transport))


def test_over_nccl_an_update_ends_for_nobody_unless_it_has_for_all(threads, tmp_path):
    rendezvous = Rendezvous(str(tmp_path / "group"), 2, 300)
    sender, receiver = form(threads, rendezvous, "nccl")
    sending = threads.submit(sender.send, MANIFEST, iter(WEIGHTS.items()))
    assert len(list(itertools.islice(receiver.receive(MANIFEST), len(MANIFEST)))) == len(MANIFEST)
    rendezvous.abort()
    assert isinstance(sending.exception(300), BroadcastAborted)


def test_a_sender_that_wakes_after_an_abort_cannot_write_into_the_weights(threads, tmp_path):
    rendezvous = Rendezvous(str(tmp_path / "group"), 2, 300)
    sender, receiver = form(threads, rendezvous, "gloo")
    places, woken = {"a.weight": torch.zeros(64, 32)}, threading.Event()

    def weights():
        woken.wait(300)
        yield "a.weight", WEIGHTS["a.weight"]

    def start_and_abort(bucket, start=receiver.broadcast):
        rendezvous.abort()
        return start(bucket)

    def receive():
        with pytest.raises(BroadcastAborted):
            dict(receiver.receive(MANIFEST[:1], places))
        woken.set()

    sender._rendezvous = replace(rendezvous, path=str(tmp_path / "unaware"))
    receiver.broadcast = start_and_abort
    lent = places["a.weight"].view(-1)
    receiving = threads.submit(receive)
    sender.send(MANIFEST[:1], weights())
    receiving.result()
    assert lent.data_ptr() != places["a.weight"].data_ptr()
    assert not places["a.weight"].any()


def test_an_abort_frees_the_members_of_a_group_that_is_being_formed_over_nccl(threads, tmp_path):
    """In one group a replica never comes, and in the other the learner."""
    for ranks in ((0, 1), (1, 2)):
        rendezvous = Rendezvous(str(tmp_path / f"group-{ranks[0]}"), 3, 300)
        joining = [threads.submit(Channel, rendezvous, rank, "nccl", torch.float32) for rank in ranks]
        with pytest.raises(TimeoutError):
            joining[0].result(0.1)
        rendezvous.abort()
        assert [type(future.exception(300)) for future in joining] == [BroadcastAborted] * 2
    assert not [member for member in fake_nccl.MEMBERS.values() if tmp_path in member.folder.parents]


def test_a_member_may_be_late_for_an_update_but_not_stall_in_it(threads, tmp_path):
    rendezvous = Rendezvous(str(tmp_path / "group"), 2, 300)
    sender, receiver = form(threads, rendezvous, "nccl")
    sender._rendezvous = replace(rendezvous, stall=0.04)
    sending = threads.submit(sender.send, MANIFEST, iter(WEIGHTS.items()))
    with pytest.raises(TimeoutError):
        sending.exception(0.2)
    receiver._barrier(300).wait()
    assert "have not answered in 0.04 s" in str(sending.exception(300))


def test_an_error_of_nccl_is_raised_and_the_communicator_aborted(threads, tmp_path):
    sender, _ = form(threads, Rendezvous(str(tmp_path / "group"), 2, 300), "nccl")
    (folder,) = (tmp_path / "nccl").iterdir()
    (folder / "cut").touch()
    with pytest.raises(RuntimeError, match="NCCL failed: remote error"):
        sender.send(MANIFEST, iter(WEIGHTS.items()))
    assert [member.rank for member in fake_nccl.MEMBERS.values() if member.folder == folder] == [1]


def test_the_learner_needs_no_vllm_and_the_replicas_wait_for_its_id(threads, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    rendezvous = Rendezvous(str(tmp_path / "group"), 2, 300, meeting=0.01)
    joining = threads.submit(Channel, rendezvous, 1, "nccl", torch.float32)
    with pytest.raises(TimeoutError):
        joining.exception(0.2)
    assert_weights_arrive(threads, Channel(rendezvous, 0, "nccl", torch.float32), joining.result())


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(nccl, "LIBRARY", "libmissing.so.2")
    with pytest.raises(InputError, match=r"needs NCCL.*libmissing"):
        nccl._library.__wrapped__()
