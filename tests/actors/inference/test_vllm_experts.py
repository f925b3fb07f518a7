"""Real vLLM on a tiny Qwen3-MoE, whose weights come over a stand-in for NCCL."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig

from counterturn.actors.inference.vllm.launch import start_llm
from counterturn.actors.weight_sync.broadcast import CHECKSUMS, BroadcastAborted, checksum
from counterturn.envs.core.errors import InputError
from counterturn.learner.model.lora import Lora

from support import fake_nccl
from support.models import plain_model
from support.real_vllm import REQUEST, SHAPE, TOLERANCE, running

pytestmark = pytest.mark.vllm

# Each stack of experts is a bucket by itself, and vLLM pads their width to 160.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 144, "norm_topk_prob": True}
CONFIG = Qwen3MoeConfig(**SHAPE, **EXPERTS, num_hidden_layers=3, num_key_value_heads=2, mlp_only_layers=[1])


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen3-moe")
    with pytest.MonkeyPatch.context() as patch:
        fake_nccl.use(patch, tmp_path_factory.mktemp("nccl"))
        with running(path, CONFIG, transport="nccl") as replica:
            yield replica


@pytest.fixture
def replica(started):
    """With the learner's weights as version 0, whatever the last test left."""
    sent, held = started.run(started.update(dict(started.trained), 0))
    assert sent == held
    return started


@pytest.mark.parametrize("part", ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"])
def test_an_update_of_the_experts_or_the_routers_alone_arrives(replica, part):
    [before] = replica.generate(REQUEST)
    for name, weight in replica.trained.items():
        if name.endswith(part):
            weight.add_(0.05 * torch.randn_like(weight))
    sent, held = replica.run(replica.update(dict(replica.trained), 1))
    [after] = replica.generate(REQUEST)
    assert sent == held
    assert max(replica.first_gap, replica.gap(REQUEST, after)) < TOLERANCE < replica.gap(REQUEST, before)


def test_experts_or_a_router_left_out_are_found(replica):
    def without(*names):
        weights = {name: weight for name, weight in replica.train().items() if not name.endswith(names)}
        return replica.run(replica.update(weights, 1))

    for names in (["2.mlp.gate.weight"], ["2.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"]):
        sent, held = without(*names)
        assert isinstance(held, int)
        assert held not in (sent, checksum(replica.trained.values()))
    assert "part of model.layers.2.mlp.experts" in str(without("2.mlp.experts.down_proj")[1])


def test_after_an_aborted_broadcast_nothing_is_served_until_a_whole_update_arrives(replica):
    long = replace(REQUEST, max_tokens=300)

    async def scenario():
        in_flight = asyncio.create_task(replica.engine.generate([long]))
        await asyncio.sleep(0)
        await replica.engine.generate([replace(REQUEST, max_tokens=2)])
        _, error = await replica.aborted_update(replica.train(), 1)
        assert isinstance(error, BroadcastAborted)
        arriving = asyncio.create_task(replica.engine.generate([REQUEST]))
        await replica.join()
        assert await replica.engine._llm.is_paused()
        assert not (in_flight.done() or arriving.done())
        sent, held = await replica.update(replica.train(), 2)
        assert sent == held
        return *await in_flight, *await arriving

    in_flight, arriving = replica.run(scenario())
    assert (in_flight.first_version, in_flight.last_version, arriving.first_version) == (0, 2, 2)
    assert np.isfinite(in_flight.logprobs).all()
    assert replica.gap(REQUEST, arriving) < TOLERANCE


def test_routes_are_asked_for_from_the_requests_position_and_passed_on(replica, monkeypatch):
    """vLLM reports routes only on a GPU, so here each token's position is put in their place."""

    async def generate(prompt, sampling, *arguments, real=replica.engine._llm.generate, **keywords):
        async for output in real(prompt, sampling, *arguments, **keywords):
            end = len(output.prompt_token_ids) + len(output.outputs[0].token_ids) - 1
            output.outputs[0].routed_experts = np.arange(sampling.routed_experts_prompt_start, end)
            yield output

    asked = replace(REQUEST, max_tokens=3, routes_from=298)
    assert replica.generate(asked)[0].routed_experts is None
    monkeypatch.setattr(replica.engine._llm, "generate", generate)
    drawn, forced, unasked = replica.generate(asked, replace(asked, forced=[1, 2, 3]), replace(asked, routes_from=None))
    assert drawn.routed_experts.tolist() == forced.routed_experts.tolist() == [298, 299, 300, 301]
    assert unasked.routed_experts is None


def test_routing_is_turned_on_where_vllm_allows_it_and_never_keeps_it_from_starting(started, monkeypatch):
    """The configurations are vLLM's own, for the model runner of a GPU. No engine is started from them."""
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM

    tried = []

    def start(config, **_):
        tried.append(config.aux_output_config.enable_return_routed_experts)
        if tried[-1]:
            raise RuntimeError("Engine core initialization failed.")

    monkeypatch.setattr(AsyncLLM, "from_vllm_config", start)
    monkeypatch.setattr(VllmConfig, "use_v2_model_runner", True)
    monkeypatch.setattr(VllmConfig, "_validate_v2_model_runner", lambda _: None)  # It asks for Triton.
    options = started.options
    start_llm(options, options.path, None, False)
    start_llm(replace(options, routed_experts=False), options.path, None, False)
    assert tried == [True, False, False]
    with pytest.raises(InputError, match="no CPU kernel for LoRA"):
        start_llm(replace(options, lora=Lora(4, 8)), options.path, None, False)


def test_the_checksum_of_an_adapter_counts_each_experts_factors_once(started, tmp_path):
    """vLLM's LoRA kernel for experts needs a GPU, so only its reading and regrouping of the adapter are run."""
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    from counterturn.actors.inference.vllm.reloading import held_down_projections

    lora, model = Lora(4, 8), plain_model(started.options.path)
    lora.attach(model)
    weights = {name: torch.randn_like(weight) for name, weight in model.named_parameters() if weight.requires_grad}
    lora.save(weights, started.options.path, tmp_path)
    modules = {name.partition(".lora_")[0] for name in weights}
    adapter = LoRAModel.from_local_checkpoint(
        str(tmp_path),
        {name.rpartition(".")[2] for name in modules},
        PEFTHelper.from_local_dir(str(tmp_path), 4096),
        device="cpu",
        dtype=torch.float32,
    )
    sizes = {"local_num_experts": 4, "global_num_experts": 4, "ep_rank": 0}
    layer = object.__new__(type("Layer", (FusedMoEWithLoRA,), sizes))
    layers = {name: layer if name.endswith(".experts") else None for name in modules}
    manager = SimpleNamespace(model=model, _get_lora_layer_weights=LoRAModel.get_lora)
    for name in (name for name in layers if layers[name] is layer):
        LoRAModelManager._convert_3d_to_2d_moe_lora(manager, adapter, layer, name)
    up = checksum(weight for name, weight in weights.items() if ".lora_B." in name)
    assert (checksum(held_down_projections(adapter, layers)) + up) % CHECKSUMS == checksum(weights.values())
    expected = weights["model.layers.0.mlp.experts.lora_B.down_proj"]
    torch.testing.assert_close(adapter.loras["model.layers.0.mlp.experts"].lora_b[1], expected)
