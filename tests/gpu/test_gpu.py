"""What only a GPU runs. On a bare image: pytest --noconftest tests/gpu

The cases on a CPU keep these tests themselves in working order.
"""

import importlib.util

import pytest
import torch
import torch.distributed as dist

import support.checkout  # noqa: F401

# isort: split
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.sharding import PolicyOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.tree import kernels, passes

from support.learning import infopo, load_chat, make_learner, random_group
from support.models import ARCHITECTURES, plain_model, write_model
from support.parity import flat_results, relative_errors, tree_results

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FLASH_ATTN = pytest.mark.skipif(not importlib.util.find_spec("flash_attn_2_cuda"), reason="needs flash-attn")
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        ("cpu", kernels.MASKS),
        pytest.param("cuda", kernels.TORCH_FLASH, marks=GPU),
        pytest.param("cuda", kernels.FLASH_ATTN, marks=[*GPU, FLASH_ATTN]),
    ],
)
def test_the_tree_is_as_close_to_float32_as_flat_bfloat16_is(tmp_path, monkeypatch, architecture, device, kernel):
    if (architecture, device) == ("qwen3.5", "cpu") and importlib.util.find_spec("fla"):
        pytest.skip("transformers would give the flat side a GPU's kernel")
    monkeypatch.setattr(passes, "uses_blocks", lambda _: False)
    monkeypatch.setattr(kernels, "kernel_for", lambda *_: kernel)
    path = write_model(tmp_path, **ARCHITECTURES[architecture])
    chat, flat = load_chat(path), plain_model(path).to(device)
    batch = GroupBatch(random_group(chat, 5, episodes=6), chat, infopo())
    policy = Policy.load(path, device, torch.bfloat16, PolicyOptions(activation_checkpointing=True))

    exact = flat_results(flat, batch.sequences, batch.probes)
    ours = relative_errors(tree_results(policy, batch.sequences, batch.probes), exact)
    theirs = relative_errors(flat_results(flat, batch.sequences, batch.probes, torch.bfloat16), exact)
    assert all(error_of_tree < 2 * error_of_flat for error_of_tree, error_of_flat in zip(ours, theirs, strict=True)), (
        ours,
        theirs,
    )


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
