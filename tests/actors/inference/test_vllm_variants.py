"""vLLM with adapters, with tensor parallelism and with other architectures, and the calls that only a GPU can make."""

import asyncio
import runpy
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from transformers import AutoModelForImageTextToText, MistralConfig, Qwen2Config, Qwen3_5Config

from counterturn.actors.weight_sync.broadcast import Rendezvous
from counterturn.actors.weight_sync.vllm_nccl import NcclSender, nccl_membership, nccl_update
from counterturn.learner.model.lora import Lora

from support.real_vllm import REQUEST, SHAPE, TOLERANCE, running

pytestmark = pytest.mark.vllm

SMALL = SHAPE | {"num_hidden_layers": 2, "num_key_value_heads": 1}


def assert_an_update_arrives(replica, version, tolerance=TOLERANCE):
    [before] = replica.generate(REQUEST)
    sent, held = replica.run(replica.update(replica.train(), version))
    [after] = replica.generate(REQUEST)
    assert sent == held
    assert replica.gap(REQUEST, after) < tolerance < replica.gap(REQUEST, before)
    assert after.first_version == version


def test_two_tensor_parallel_workers_take_an_update(tmp_path):
    """They share the one key head, and Qwen2 has biases."""
    with running(tmp_path, Qwen2Config(**SMALL, tie_word_embeddings=True), forked=False, tensor_parallel=2) as replica:
        assert_an_update_arrives(replica, 1)
        weights = replica.train()
        del weights["model.norm.weight"]
        sent, held = replica.run(replica.update(weights, 2))
        assert isinstance(held, int) and held != sent
        # Workers that do not stop when asked are killed, and closing the engine must outlast them.
        workers = [child for child in psutil.Process().children(recursive=True) if "VLLM::Worker" in child.name()]
        assert len(workers) == 2
        for worker in workers:
            worker.suspend()


def test_the_language_model_of_qwen3_5_takes_an_update(tmp_path, monkeypatch):
    """On a CPU, vLLM computes its recurrent layers in bfloat16 only."""
    stand_ins = Path(__file__).parents[2] / "support" / "no_torchvision"
    monkeypatch.setenv("PYTHONPATH", str(stand_ins), prepend=":")
    runpy.run_path(str(stand_ins / "sitecustomize.py"))
    text = SMALL | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = Qwen3_5Config(text_config=text, vision_config=vision)
    with running(tmp_path, config, AutoModelForImageTextToText, dtype=torch.bfloat16) as replica:
        assert_an_update_arrives(replica, 1, tolerance=0.1)


def test_adapters_arrive_or_change_the_checksum(tmp_path):
    with running(tmp_path, MistralConfig(**SMALL, sliding_window=100), lora=Lora(4, 12), max_lag=2) as replica:
        for version in (1, 1, 2):  # A resumed run can give one version twice.
            assert_an_update_arrives(replica, version)

        async def under_way():
            long = []
            for version in (3, 4):
                long.append(asyncio.create_task(replica.engine.generate([replace(REQUEST, max_tokens=400)])))
                await replica.engine.generate([replace(REQUEST, max_tokens=2)])
                sent, held = await replica.update(
                    {name: weight * version for name, weight in replica.trained.items()}, version
                )
                assert sent == held
            assert not any(task.done() for task in long)
            return await asyncio.gather(*long)

        [reply], _ = replica.run(under_way())
        assert (reply.first_version, reply.last_version) == (2, 2)
        assert replica.gap(REQUEST, reply) < TOLERANCE

        misplaced = {name.replace("layers.1.", "layers.7."): weight for name, weight in replica.train().items()}
        sent, held = replica.run(replica.update(misplaced, 6))
        assert isinstance(held, int) and held != sent


def test_vllms_nccl_engine_accepts_what_is_sent_to_it(tmp_path):
    """NCCL and CUDA are mocked, so this shows only that the calls and their arguments fit the installed vLLM."""
    from vllm.distributed.device_communicators import pynccl_wrapper
    from vllm.distributed.weight_transfer import nccl_common, packed_tensor
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine as Engine

    rendezvous, unique_id = Rendezvous(str(tmp_path / "rendezvous"), 3, 10), pynccl_wrapper.ncclUniqueId()
    unique_id.internal[5] = -7
    with (
        mock.patch.object(pynccl_wrapper, "NCCLLibrary") as library,
        mock.patch.object(nccl_common, "uid_init_process_group", autospec=True) as joined,
        mock.patch.object(packed_tensor, "packed_nccl_broadcast_producer", autospec=True) as producer,
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, synchronize=lambda: None),
    ):
        library().ncclGetUniqueId.return_value = unique_id
        sender = NcclSender(rendezvous, torch.bfloat16)
        sender.send([], iter(()))
    membership = Engine.init_info_cls(**nccl_membership(rendezvous, 1))
    assert joined.call_args.args == (membership.nccl_unique_id_bytes, 0, membership.world_size, 0)
    assert membership.packed and membership.packed_buffer_size_bytes == producer.call_args.kwargs["buffer_size_bytes"]
    assert Engine.update_info_cls(**nccl_update([("a", (2, 3))], torch.bfloat16)).dtype_names == ["bfloat16"]
