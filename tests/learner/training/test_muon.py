import pytest
import torch

from counterturn.learner.training.muon import orthogonalized


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_singular_values_come_near_one_and_directions_stay(shape):
    matrix = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalized(matrix) @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert inner.diag().min() > 0.6 and inner.diag().max() < 1.25
