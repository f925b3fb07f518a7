"""What only a GPU runs. On a bare image: pytest --noconftest tests/gpu

The cases on a CPU keep these tests themselves in working order.
"""

import importlib.util

import pytest
import torch
import torch.distributed as dist

import support.checkout  # noqa: F401

# isort: split
from counterturn.learner.model.blocks.checkpointing import MemoryUse, Recomputed
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.tree import attention_varlen, kernels, passes

from support.learning import infopo, load_chat, make_learner, random_group, tree_step
from support.models import ARCHITECTURES, plain_model, write_model
from support.parity import flat_results, relative_errors, tree_results
from support.plain_attention import CASES, ONE_TOKEN_PROBES, PROBES, attention_errors

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FLASH_ATTN = pytest.mark.skipif(not importlib.util.find_spec("flash_attn_2_cuda"), reason="needs flash-attn")
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
MODELS = {
    **ARCHITECTURES,
    "soft-cap": {"architecture": "gemma2", "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "sinks": {"architecture": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 9},
}
"""Every token goes to both experts. Otherwise rounding would send a few tokens to other experts on each side."""
KERNELS = [
    pytest.param("cpu", kernels.MASKS, id="cpu-masks"),
    pytest.param("cuda", kernels.MASKS, marks=GPU, id="cuda-masks"),
    pytest.param("cuda", kernels.TORCH_FLASH, marks=GPU, id="cuda-torch"),
    pytest.param("cuda", kernels.FLASH_ATTN, marks=[*GPU, FLASH_ATTN], id="cuda-flash-attn"),
]


def attend_with(monkeypatch, kernel):
    """Makes the learner use the kernel wherever it can: in bfloat16, and for torch's without a soft cap."""

    def kernel_for(device, dtype, head_size, softcap):
        able = dtype == torch.bfloat16 and not (softcap and kernel is kernels.TORCH_FLASH)
        return kernel if able else kernels.MASKS

    monkeypatch.setattr(passes, "uses_blocks", lambda _: False)
    monkeypatch.setattr(kernels, "kernel_for", kernel_for)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("device", "kernel"), KERNELS)
def test_each_setting_of_attention_is_off_by_rounding_only(monkeypatch, case, device, kernel):
    """Real kernels differ by head size, and have a path of their own for calls with one query in each sequence."""
    attend_with(monkeypatch, kernel)
    for size in (64, 128, 192, 256) if device == "cuda" else (16,):
        for copies, probes in ((4, PROBES), (0.5, ONE_TOKEN_PROBES)):
            monkeypatch.setattr(attention_varlen, "COPIES_PER_NODE", copies)
            settings = {"size": size, "value_size": size, "probes": probes} | CASES[case]
            errors = attention_errors(device, torch.bfloat16, **settings)
            assert all(error < 0.02 for error in errors.values()), (size, copies, errors)


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize(("device", "kernel"), KERNELS)
def test_the_tree_is_as_close_to_float32_as_flat_bfloat16_is(tmp_path, monkeypatch, architecture, device, kernel):
    if (architecture, device) == ("qwen3.5", "cpu") and importlib.util.find_spec("fla"):
        pytest.skip("transformers would give the flat side a GPU's kernel")
    path = write_model(tmp_path, **MODELS[architecture])
    chat, flat = load_chat(path), plain_model(path).to(device)
    batch = GroupBatch(random_group(chat, 5, episodes=6), chat, infopo())
    policy = Policy.load(path, device, torch.bfloat16, PolicyOptions(activation_checkpointing=True))
    assert not policy.flat
    attend_with(monkeypatch, kernel)

    exact = flat_results(flat, batch.sequences, batch.probes)
    ours = relative_errors(tree_results(policy, batch.sequences, batch.probes), exact)
    theirs = relative_errors(flat_results(flat, batch.sequences, batch.probes, torch.bfloat16), exact)
    assert all(error_of_tree < 2 * error_of_flat for error_of_tree, error_of_flat in zip(ours, theirs, strict=True)), (
        ours,
        theirs,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpointed_walk_has_the_gradient_of_one_plain_pass(tmp_path, device):
    """On a GPU the walk is fused, and its layers are computed again in autograd's own thread."""
    path, gradients = write_model(tmp_path, initializer_range=0.05), []
    for budget, fused in ((8192, False), (60, None)):
        learner = make_learner(path, device=device, dtype=torch.bfloat16, token_budget=budget, compile=fused)
        assert learner.policy.fusion.obstacle is None
        learner.policy.use_memory(MemoryUse(budget, budget, [(8192, Recomputed(2, 1))]))
        _, gradient = tree_step(learner, [random_group(learner.chat, 5, episodes=3)])
        gradients.append(torch.cat([each.flatten() for each in gradient.values()]))
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_offloading_leaves_a_step_as_it_is(tmp_path, monkeypatch, device, lora_rank):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    path, backend = write_model(tmp_path), "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        weights = []
        for offload in (False, True):
            learner = make_learner(path, device=device, lr=1e-3, lora_rank=lora_rank, cpu_offload=offload)
            assert learner.step([random_group(learner.chat, 5, episodes=4)], 1, 1).grad_norm > 0
            weights.append({name: weight.cpu() for name, weight in learner.policy.full_weights()})
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)
