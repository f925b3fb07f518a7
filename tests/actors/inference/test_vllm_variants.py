"""vLLM with adapters, with tensor parallelism and with other architectures."""

import asyncio
import runpy
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForImageTextToText, MistralConfig, Qwen2Config, Qwen3_5Config

from counterturn.actors.weight_sync.broadcast import BroadcastAborted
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
        # An error in both workers must leave no answer behind, which vLLM would take for that to its next call.
        assert isinstance(replica.run(replica.aborted_update(replica.train(), 2))[1], BroadcastAborted)
        replica.run(replica.join())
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
