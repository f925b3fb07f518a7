"""The GPU's attention path, on stand-ins for its kernels."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from counterturn.learner.tree import kernels
from counterturn.learner.tree.kernels import FLASH_ATTN, MASKS, TORCH_FLASH, Ragged, Scoring
from counterturn.learner.tree.passes import FILLER, TrainPass

from support.flash import KernelMisuse, as_on_gpu
from support.flat import flat_backward
from support.learning import infopo, make_learner, random_group, tree_step
from support.models import ARCHITECTURES, plain_model, write_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """One layer has a sliding window, and the other has none."""
    return write_model(tmp_path_factory.mktemp("model"), **ARCHITECTURES["qwen2-window"], initializer_range=0.05)


@pytest.mark.parametrize(("kernel", "checkpointing"), [("torch", True), ("flash-attn", False)])
def test_a_bfloat16_step_has_the_credit_and_the_gradient_of_flat_float32(path, kernel, checkpointing):
    learner = make_learner(path, dtype=torch.bfloat16, token_budget=400, activation_checkpointing=checkpointing)
    groups = [random_group(learner.chat, seed, seed, episodes=3) for seed in range(2)]
    with as_on_gpu(flash_attn=kernel == "flash-attn") as calls:
        outcome, gradient = tree_step(learner, groups)
    assert set(calls) == {f"{kernel} forward", f"{kernel} backward"}

    model = plain_model(path)
    for identity, credit in flat_backward(model, groups, learner.chat, infopo(), learner.loss).items():
        gains = (either.parts["gain"] for either in (outcome.credits[identity], credit))
        torch.testing.assert_close(*gains, atol=0.005, rtol=0, equal_nan=True)
    errors = {
        name: ((gradient[name] - weight.grad).norm() / weight.grad.norm()).item()
        for name, weight in model.named_parameters()
    }
    assert all(error < 0.05 for error in errors.values()), errors


class Collectives(TorchDispatchMode):
    """Notes the dtypes of FSDP's collectives, and answers them as if every rank held what this one does."""

    def __init__(self):
        super().__init__()
        self.gathered, self.reduced = set(), set()
        self.order = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is torch.ops.c10d._allgather_base_.default:
            self.gathered.add(arguments[1].dtype)
            self.order.append("gather")
            arguments[0].view(8, -1).copy_(arguments[1].flatten().clone())
        elif function is torch.ops.c10d._reduce_scatter_base_.default:
            self.reduced.add(arguments[1].dtype)
            self.order.append("reduce")
            arguments[0].copy_(arguments[1].view(8, -1)[0])
        return result


@pytest.fixture
def first_of_eight_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_one_of_eight_ranks_computes_in_bfloat16_and_trains_its_shards_in_float32(
    path, first_of_eight_ranks, lora_rank
):
    """The other ranks do not exist, so this shows shapes and dtypes. Two real ranks show the numbers elsewhere."""
    options = {"lora_rank": lora_rank, "activation_checkpointing": True, "lr": 1e-2}
    learner = make_learner(path, ranks=8, dtype=torch.bfloat16, **options)
    weights = dict(learner.policy.named_parameters())
    before = {name: weight.to_local().detach().clone() for name, weight in weights.items()}
    with as_on_gpu() as calls, Collectives() as collectives:
        for step in (1, 2):  # Half of an adapter has no gradient until the other half has moved.
            assert learner.step([random_group(learner.chat, 5, episodes=3)], step, 10).grad_norm > 0

    assert set(calls) == {"torch forward", "torch backward"}
    assert collectives.gathered == {torch.bfloat16}
    assert collectives.reduced == {torch.float32}
    assert any(not weight.requires_grad for weight in weights.values()) == bool(lora_rank)
    for name, weight in weights.items():
        assert len(weight.to_local()) == -(-len(weight) // 8), name
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16), name
        assert weight.to_local().equal(before[name]) != weight.requires_grad, name


def test_every_backward_pass_of_a_walk_gathers_the_next_layer_while_one_runs(path, first_of_eight_ranks):
    policy = make_learner(path, ranks=8).policy
    with Collectives() as collectives:
        first, second = (policy(TrainPass([FILLER])).logprobs.sum() for _ in range(2))
        second.backward()
        collectives.order.clear()
        first.backward()
    assert collectives.order == ["gather"] * 3 + ["reduce"] * 3  # The embeddings and two layers.


def heads(tokens, count, size=8, dtype=torch.bfloat16):
    return torch.zeros(tokens, count, size, dtype=dtype)


def offsets(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def all_of(size, dtype=torch.bfloat16):
    return {"q": heads(5, 4, size, dtype), "k": heads(9, 2, size, dtype), "v": heads(9, 2, size, dtype)}


MISUSES = [
    ("float16 or bfloat16", all_of(8, torch.float32)),
    ("one dtype", {"v": heads(9, 2, dtype=torch.float16)}),
    ("three dimensions", {"q": heads(5, 4)[None]}),
    ("last stride of 1", {"k": heads(9, 2, 16)[..., ::2]}),
    ("multiple of 8", all_of(12)),
    ("at most 256", all_of(264)),
    ("one head size", {"v": heads(9, 2, 16)}),
    ("divide the query heads", {"k": heads(9, 3), "v": heads(9, 3)}),
    ("aligned", {"q": heads(5, 4, 16)[..., 4:12]}),
    ("as many sequences", {"keys": offsets(0, 9)}),
    ("int32", {"queries": offsets(0, 2, 5, dtype=torch.int64)}),
    ("contiguous offsets", {"keys": offsets(0, 0, 3, 3, 9)[::2]}),
    ("at least one sequence", {"queries": offsets(0), "keys": offsets(0)}),
    ("from 0 to the number", {"keys": offsets(0, 3, 8)}),
    ("in order", {"queries": offsets(0, 6, 5)}),
    ("true maximum", {"most_queries": 2}),
    ("true maximum", {"most_keys": 9}),
    ("a key for each query", {"keys": offsets(0, 1, 9), "most_keys": 8}),
]
BACKWARD_MISUSES = [
    ("one dtype", {"grad": heads(5, 4, dtype=torch.float32)}),
    ("shape of the queries", {"out": heads(4, 4)}),
    ("float32 log-sum-exp", {"lse": torch.zeros(4, 5, dtype=torch.bfloat16)}),
    ("contiguous log-sum-exp", {"lse": torch.zeros(4, 10)[:, :5]}),
    ("contiguous log-sum-exp", {"lse": torch.zeros(5, 4)}),
]


def call(kernel, backward, changes):
    ragged = Ragged.of([2, 3], [3, 6], CPU)
    ragged = ragged._replace(**{name: changes[name] for name in changes.keys() & ragged._fields})
    tensors = all_of(8)
    if backward:
        tensors = {"grad": heads(5, 4), **tensors, "out": heads(5, 4), "lse": torch.zeros(4, 5)}
    inputs = (changes.get(name, tensor) for name, tensor in tensors.items())
    (kernel.backward if backward else kernel.forward)(*inputs, ragged, Scoring(0.3))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kernel", [TORCH_FLASH, FLASH_ATTN], ids=["torch", "flash-attn"])
def test_each_condition_of_the_stand_ins_can_fail(kernel, backward):
    with as_on_gpu(flash_attn=True):
        call(kernel, backward, {})
        for message, changes in MISUSES + BACKWARD_MISUSES * backward:
            with pytest.raises(KernelMisuse, match=message):
                call(kernel, backward, changes)


def test_each_condition_on_arguments_that_the_learner_never_varies_can_fail():
    q, k, v = all_of(8).values()
    lengths, lse, aten = Ragged.of([2, 3], [3, 6], CPU)[:4], torch.zeros(4, 5), torch.ops.aten
    with as_on_gpu(flash_attn=True):
        package = sys.modules["flash_attn.flash_attn_interface"]
        forward, backward = package._flash_attn_varlen_forward, package._flash_attn_varlen_backward
        rest = (0.0, 0.3, True, -1, -1, 0.0, None, False)
        for message, function, arguments in [
            ("no dropout", aten._flash_attention_forward, (q, k, v, *lengths, 0.1, True, False)),
            ("debug mask", aten._flash_attention_forward, (q, k, v, *lengths, 0.0, True, True)),
            ("random state", aten._flash_attention_backward, (q, q, k, v, q, lse, *lengths, 0.0, True, lse, lse)),
            ("numbers for its scale", forward, (q, k, v, *lengths, 0.0, None, True)),
            ("no ALiBi", forward, (q, k, v, *lengths, 0.0, 0.3, True, -1, -1, 0.0, torch.ones(4))),
            ("like the inputs", backward, (q, q, k, v, q, lse, q.float(), k, v, *lengths, *rest)),
        ]:
            with pytest.raises(KernelMisuse, match=message):
                function(*arguments)


def test_a_kernel_is_offered_only_for_what_it_computes():
    assert kernels.kernels_for(CPU, torch.bfloat16, 64) == [MASKS]
    with as_on_gpu(flash_attn=True):
        assert kernels.kernels_for(CPU, torch.bfloat16, 256) == [FLASH_ATTN, TORCH_FLASH, MASKS]
        assert kernels.kernels_for(CPU, torch.bfloat16, 64, softcap=True) == [FLASH_ATTN, MASKS]
        for dtype, size in ((torch.float32, 64), (torch.bfloat16, 12), (torch.bfloat16, 512)):
            assert kernels.kernels_for(CPU, dtype, size) == [MASKS]
        with pytest.raises(ValueError, match="no soft cap"):
            TORCH_FLASH.forward(*all_of(8).values(), Ragged.of([5], [9], CPU), Scoring(0.3, softcap=50.0))


@pytest.mark.parametrize("fault", ["2.6.3 is installed", "does not load"])
def test_a_flash_attn_that_is_too_old_or_broken_gives_way_to_torchs_kernel(fault):
    with as_on_gpu(flash_attn=True):
        if fault == "does not load":
            sys.modules["flash_attn.flash_attn_interface"] = None
        else:
            sys.modules["flash_attn"].__version__ = "2.6.3"
        with pytest.warns(UserWarning, match=fault):
            assert kernels.kernel_for(CPU, torch.bfloat16, 64) == TORCH_FLASH
