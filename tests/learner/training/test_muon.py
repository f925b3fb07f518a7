import pytest
import torch
from torch import nn

from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.training.muon import Muon, orthogonalized


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_singular_values_come_near_one_and_directions_stay(shape):
    matrix = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalized(matrix) @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert inner.diag().min() > 0.6 and inner.diag().max() < 1.25


def test_each_expert_moves_as_a_linear_layer_with_its_gradient_does():
    gradient = torch.randn(40, 16, 8, generator=torch.Generator().manual_seed(0)) * torch.arange(40)[:, None, None]
    module = nn.Module()
    module.down_proj = nn.Parameter(torch.zeros_like(gradient))
    module.o_proj = nn.Linear(8, 16, bias=False)
    nn.init.zeros_(module.o_proj.weight)
    module.down_proj.grad, module.o_proj.weight.grad = gradient, gradient[1].clone()
    Muon(module, OptimizerOptions(lr=0.1)).step(1, 1)
    assert module.o_proj.weight.any()
    torch.testing.assert_close(module.down_proj[1], module.o_proj.weight)
    assert not module.down_proj[0].any()
