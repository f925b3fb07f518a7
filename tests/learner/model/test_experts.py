import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from counterturn.learner.model.experts import experts_in, run_experts
from counterturn.learner.model.lora import Lora
from counterturn.learner.model.miniature import random_model

from support.models import family_config

CHOSEN = torch.tensor([[0, 1], [3, 1], [1, 0], [0, 3], [3, 0]])
"""The third expert gets no token."""


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(5, size, generator=generator).requires_grad_() for size in (64, 2)]


def first_experts(model):
    return next(experts_in(model))[1]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", {}), ("qwen3_moe", {"moe_intermediate_size": 5}), ("gpt_oss", {}), ("nemotron_h", {})],
)
def test_grouped_products_give_the_output_and_gradients_of_the_loop_over_experts(family, settings):
    experts = first_experts(random_model(family_config(family, **settings), 0))
    experts.config._experts_implementation = "eager"
    hidden, weights = inputs()
    results = []
    for out in (run_experts(experts, hidden, CHOSEN, weights), experts(hidden, CHOSEN, weights)):
        results.append([out, *torch.autograd.grad(out.square().sum(), [hidden, weights, *experts.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

    nothing = run_experts(experts, hidden[:0], CHOSEN[:0], weights[:0])
    assert not any(gradient.any() for gradient in torch.autograd.grad(nothing.sum(), list(experts.parameters())))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.product_types, self.made = [], []

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        out = operator(*arguments, **keywords or {})
        if operator is torch.ops.aten._grouped_mm.default:
            self.product_types.append(arguments[1].dtype)
        if isinstance(out, torch.Tensor) and not operator.is_view:
            self.made.append(out.numel())
        return out


def test_float32_weights_compute_in_the_type_of_autocast():
    experts = first_experts(random_model(family_config("qwen3_moe"), 0))
    hidden, weights = inputs()
    with Operators() as seen:
        with torch.autocast("cpu", torch.bfloat16):
            out = run_experts(experts, hidden, CHOSEN, weights)
        out.sum().backward()
    assert seen.product_types == [torch.bfloat16] * 6
    assert experts.down_proj.grad.dtype == torch.float32
    expected = experts(hidden, CHOSEN, weights)
    assert (out - expected).norm() < 0.02 * expected.norm()


def test_an_adapter_makes_nothing_of_the_experts_size_and_meets_the_conditions_of_the_gpu_kernel():
    """On fake tensors the operator checks the types and strides that CUDA's does, and no value can be read."""
    model = random_model(family_config("qwen3_moe"), 0).bfloat16()
    Lora(3, 6).attach(model)
    experts = first_experts(model)
    with FakeTensorMode(allow_non_fake_inputs=True), Operators() as seen:
        hidden, weights = (torch.empty(5, size, dtype=torch.bfloat16, requires_grad=True) for size in (64, 2))
        out = experts(hidden, CHOSEN, weights)
        torch.autograd.grad(out.sum(), [hidden, *experts.lora_A.values(), *experts.lora_B.values()])
    assert len(seen.product_types) == 16
    assert max(seen.made) < experts.down_proj.numel()
