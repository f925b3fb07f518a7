"""Holds the learner's kernels to plain formulas in float64 on the CPU: tree attention, and the experts' products."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from counterturn.learner.doctor.report import Figures, require_within
from counterturn.learner.doctor.workload import compute_dtype, random_sequences, relative_error
from counterturn.learner.model.experts import grouped_product
from counterturn.learner.tree import kernels, passes
from counterturn.learner.tree.layout import AttentionSettings
from counterturn.learner.tree.passes import TrainPass

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
"""For the relative error of one kernel's output or gradient. Rounding to bfloat16 alone gives about 2e-3."""
HEAD_SIZES = {"cpu": (64,), "cuda": (64, 128, 256)}
"""FlashAttention has a kernel for each. They are those of gpt-oss, Qwen3 and Gemma."""
QUERY_HEADS, KEY_HEADS = 4, 2
VARIANTS = {
    "Causal attention": (None, None, False),
    "Attention with a window": (100, None, False),
    "Attention with a soft cap": (None, 2.0, False),
    "Attention with sinks": (None, None, True),
    "Attention with a window and sinks": (100, None, True),
}
"""Each variant's window, its soft cap, and whether it has sinks. All are strong enough to show if they are dropped."""
GROUP_SIZES = (300, 0, 1, 77, 128, 0)
"""The number of tokens that each expert gets."""
EXPERT_SHAPES = ((256, 384), (256, 4), (4, 256))
"""The inputs and outputs of an expert's matrix, and of the two factors of a narrow adapter."""


def check_attention(device: str) -> Figures:
    """Holds attention over a prefix tree, by the kernels that the learner chooses here, to a masked softmax."""
    dtype, tree_pass = compute_dtype(device), TrainPass(random_sequences(0, prompt=300, reply=40))
    torch.manual_seed(0)
    errors, used = [], []
    for size in HEAD_SIZES[device]:
        q, k, v = (torch.randn(1, heads, len(tree_pass.tokens), size) for heads in (QUERY_HEADS, KEY_HEADS, KEY_HEADS))
        for variant, (window, softcap, has_sinks) in VARIANTS.items():
            settings = AttentionSettings(1.5 * size**-0.5, window, softcap)
            inputs = [q, k, v, *[torch.linspace(4, 7, QUERY_HEADS)] * has_sinks]
            ours, plain = (partial(attend, tree_pass, settings) for attend in (_tree_attention, _plain_attention))
            by_blocks = passes.uses_blocks(torch.device(device)) and not (window or softcap)
            kernel = kernels.kernel_for(torch.device(device), dtype, size, bool(softcap))
            used.append("torch's CPU kernel" if by_blocks else kernel.name)
            what = f"{variant}, at head size {size} by {used[-1]},"
            errors.append(_compare(ours, plain, inputs, device, dtype, what))
    values: dict[str, float | str] = {"error": max(errors), "kernels": " and ".join(dict.fromkeys(used))}
    return Figures("{kernels}: within {error:.1e}, also with windows, sinks and soft caps", values)


def check_experts(device: str) -> Figures:
    """Holds the grouped products of a mixture of experts to one product for each expert. Some experts get no token."""
    ends = torch.tensor(GROUP_SIZES).cumsum(0).to(device, torch.int32)

    def grouped(rows: Tensor, stack: Tensor, transposed: bool) -> Tensor:
        return grouped_product(rows, stack.mT if transposed else stack, ends)

    def plain(rows: Tensor, stack: Tensor, transposed: bool) -> Tensor:
        pairs = zip(rows.split(list(GROUP_SIZES)), stack.mT if transposed else stack, strict=True)
        return torch.cat([group @ matrix for group, matrix in pairs])

    torch.manual_seed(0)
    errors = []
    for width, outputs in EXPERT_SHAPES:
        for transposed in (False, True):  # Families store their experts either way.
            shape = (outputs, width) if transposed else (width, outputs)
            inputs = [torch.randn(sum(GROUP_SIZES), width), torch.randn(len(GROUP_SIZES), *shape)]
            ours, theirs = (partial(product, transposed=transposed) for product in (grouped, plain))
            what = f"A grouped product of {width} inputs and {outputs} outputs"
            errors.append(_compare(ours, theirs, inputs, device, compute_dtype(device), what))
    return Figures("grouped products within {error:.1e}", {"error": max(errors)})


def _compare(
    ours: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    device: str,
    dtype: torch.dtype,
    what: str,
) -> float:
    """Returns the largest relative error of an output and its gradients, or raises `Failed` if it is too large."""
    # Both sides get the same rounded numbers, so that the error is the kernel's alone.
    exact_inputs = [tensor.to(dtype).double().requires_grad_() for tensor in inputs]
    our_inputs = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact_inputs]
    exact, found = plain(*exact_inputs), ours(*our_inputs)
    require_within(forward := relative_error([found], [exact]), TOLERANCES[dtype], what)
    # A part along the output gives each sink's gradient one sign at every token, so that rounding cannot outweigh it.
    slope = (torch.randn_like(exact) + exact.detach() / exact.detach().std()).to(dtype)
    gradients = torch.autograd.grad(found, our_inputs, slope.to(device))
    backward = relative_error(gradients, torch.autograd.grad(exact, exact_inputs, slope.double()))
    require_within(backward, TOLERANCES[dtype], f"The gradient of {what[0].lower()}{what[1:]}")
    return max(forward, backward)


def _tree_attention(
    tree_pass: TrainPass, settings: AttentionSettings, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> Tensor:
    return tree_pass.attend(0, q, k, v, settings._replace(sinks=sinks))


def _plain_attention(
    tree_pass: TrainPass, settings: AttentionSettings, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Attends with all the scores at once. Tensors are [1, heads, nodes, head size], and `sinks` is [heads]."""
    nodes = q.shape[2]
    visible = torch.zeros(nodes, nodes, dtype=torch.bool)
    for path in map(torch.from_numpy, tree_pass.paths):
        causal = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        visible[path[:, None], path] = causal.triu(1 - (settings.window or len(path)))
    k, v = (tensor.repeat_interleave(QUERY_HEADS // KEY_HEADS, 1) for tensor in (k, v))
    scores = q @ k.mT * settings.scale
    if settings.softcap:
        scores = settings.softcap * (scores / settings.softcap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(1, -1, nodes, 1)], 3)
    return scores.softmax(3)[..., :nodes] @ v
