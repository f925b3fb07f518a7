"""Every path of the tree's attention, with every setting, against one full matrix of scores."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from counterturn.learner.tree import attention_varlen, kernels, masked, passes
from counterturn.learner.tree.attention_varlen import VarlenAttention
from counterturn.learner.tree.cache import KeysValues
from counterturn.learner.tree.layout import AttentionSettings
from counterturn.learner.tree.prefix_tree import Tree

from support.flash import as_on_gpu
from support.plain_attention import CASES, attention_errors, plain_attention


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", ["cpu", "masks", "masks-as-on-a-gpu"])
def test_float32_is_exact_on_all_heads_and_on_some(monkeypatch, path, case):
    monkeypatch.setattr(passes, "uses_blocks", lambda _: path == "cpu")
    monkeypatch.setattr(kernels, "QUERIES_PER_MASK", 32)
    monkeypatch.setattr(attention_varlen, "COPIES_PER_NODE", 0.5)
    if path == "masks-as-on-a-gpu":
        monkeypatch.setattr(masked, "_has_fused_kernel", lambda *_: False)
    for heads in (slice(0, 4), slice(2, 4), slice(1, 2)):
        errors = attention_errors("cpu", torch.float32, heads=heads, **CASES[case])
        assert all(error < 1e-5 for error in errors.values()), errors


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("copies", [0.5, 4])
@pytest.mark.parametrize("path", ["cpu", "torch", "flash-attn"])
def test_bfloat16_is_off_by_its_rounding_only(monkeypatch, path, copies, case):
    monkeypatch.setattr(attention_varlen, "COPIES_PER_NODE", copies)
    with nullcontext({}) if path == "cpu" else as_on_gpu(flash_attn=path == "flash-attn") as calls:
        errors = attention_errors("cpu", torch.bfloat16, **CASES[case])
    assert all(error < 0.01 for error in errors.values()), errors
    without_flash = path == "cpu" or (path == "torch" and "softcap" in CASES[case])
    assert set(calls) == (set() if without_flash else {f"{path} forward", f"{path} backward"})


def test_a_small_pass_at_the_end_of_a_long_path_runs_backward_on_two_copies_of_it_at_a_time():
    tree = Tree([np.array([0] * 100 + [branch] * 2) for branch in (1, 2, 3)])
    rows, keys = np.arange(len(tree.tokens)), {"forward": [], "backward": []}
    kernel = kernels.Kernel(
        "noting",
        lambda *inputs: keys["forward"].append(len(inputs[1])) or kernels.MASKS.forward(*inputs),
        lambda *inputs: keys["backward"].append(len(inputs[2])) or kernels.MASKS.backward(*inputs),
    )
    q, k, v = torch.ones(3, 1, 1, 6, 8, requires_grad=True)
    path = KeysValues(*torch.ones(2, 1, 1, 100, 8))
    attention = VarlenAttention(tree, rows[100:], rows, None, q.device)
    attention.attend(q, k, v, AttentionSettings(0.1), kernel, [path]).sum().backward()
    assert keys == {"forward": [306], "backward": [204, 102]}


def test_the_gradients_of_a_shared_prefix_are_summed_in_float32(monkeypatch):
    """400 branches add about 0.2 each to a prompt's values. In bfloat16 the sum would stop growing at 64.

    Each branch gets its own call, since a CPU, unlike a GPU, sums the shares of one call in float32 anyway.
    """
    monkeypatch.setattr(attention_varlen, "COPIES_PER_NODE", 0)
    tree = Tree([np.array([0, 0, 0, 0, branch]) for branch in range(400)])
    nodes, settings = np.arange(len(tree.tokens)), AttentionSettings(0.1)
    q, k, v = torch.randn(3, 1, 1, len(nodes), 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = v.double().requires_grad_()
    plain_attention(tree, q.double(), k.double(), exact, settings).sum().backward()
    with as_on_gpu():
        attention = VarlenAttention(tree, nodes, nodes, None, q.device)
        attention.attend(q, k, v.requires_grad_(), settings).sum().backward()
    torch.testing.assert_close(v.grad[:, :, :4].double(), exact.grad[:, :, :4], rtol=2**-7, atol=0)
