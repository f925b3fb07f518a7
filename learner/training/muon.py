"""Implements the Muon optimiser, for models that start from random weights.

It leaves their plateaus in far fewer steps than Adam does. torch's own Muon computes in bfloat16, which on a CPU takes
several times as long as the rest of a step.
"""

import torch
from torch import Tensor, nn

from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.training.optimizer import Optimizer

MOMENTUM = 0.9
NEWTON_SCHULZ = [(3.4445, -4.775, 2.0315)] * 5
ADAM_RMS = 0.2
"""The size of a typical element of Adam's update. Matching it lets one learning rate serve both."""


class Muon(Optimizer):
    """An optimiser for one rank that orthogonalises the momentum of each linear layer and of each expert.

    Adam updates embeddings, norms and routers.
    """

    def __init__(self, module: nn.Module, options: OptimizerOptions) -> None:
        super().__init__(module, options)
        self._momenta = {
            weight: torch.zeros_like(weight)
            for name, weight in self.parameters.items()
            if name.endswith(("_proj.weight", "_proj"))  # A stack of experts is a parameter without a layer.
        }
        for weight, momentum in self._momenta.items():  # A checkpoint saves and fills whatever is in Adam's state.
            self.adam.state[weight]["momentum"] = momentum

    @torch.no_grad()
    def _update(self, rate: float) -> None:
        for weight, momentum in self._momenta.items():
            assert weight.grad is not None
            direction = orthogonalized(weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM))
            weight.mul_(1 - rate * self.options.weight_decay)
            weight.sub_(direction, alpha=rate * ADAM_RMS * max(weight.shape[-2:]) ** 0.5)
            weight.grad = None  # So that Adam skips this weight.
        super()._update(rate)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Returns the matrix [rows, columns] with every singular value brought near 1, by Newton-Schulz iteration.

    In a stack [experts, rows, columns], each matrix is treated by itself.
    """
    if matrix.ndim == 3:
        return torch.stack([orthogonalized(each) for each in matrix])
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-9)
    for linear, cubic, quintic in NEWTON_SCHULZ:
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
