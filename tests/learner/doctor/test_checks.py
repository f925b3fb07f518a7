"""Plants a fault in what each of the learner's checks tries. The checks run in this process."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from counterturn.learner.doctor import kernels as kernel_checks
from counterturn.learner.doctor import machine
from counterturn.learner.doctor.kernels import check_attention, check_experts
from counterturn.learner.doctor.report import Failed, Skipped
from counterturn.learner.doctor.training import check_bfloat16, check_fsdp, check_learner
from counterturn.learner.doctor.workload import random_model
from counterturn.learner.model import comparison, lm_head
from counterturn.learner.model.loading import load_model
from counterturn.learner.training.optimizer import Optimizer
from counterturn.learner.tree import kernels
from counterturn.learner.tree.passes import TrainPass

from support.flash import as_on_gpu


@pytest.fixture(scope="module", autouse=True)
def loaded_once():
    """A model's first loading tries the tree, and must not meet a planted fault."""
    load_model(random_model(), torch.float32)


def with_gradient_times(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


@pytest.fixture
def host(tmp_path, monkeypatch):
    """An empty machine with torch's CPU build, whose device files, PCI bus and PATH are in the folder."""
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def add_card(host, driver, kind="0x030200"):
    (card := host / "0000:17:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text(f"{kind}\n")
    if driver:
        (card / "driver").symlink_to(f"../drivers/{driver}")


def add_nvidia_smi(host):
    (host / "nvidia-smi").write_text("#!/bin/sh\necho '0, NVIDIA H100, 81559 MiB, 0 MiB, 570.86, Default'")
    (host / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("furnish", "on_cluster", "outcome", "message"),
    [
        (lambda host: None, False, Skipped, "no NVIDIA GPU"),
        (lambda host: add_card(host, None, kind="0x068000"), False, Skipped, "no NVIDIA GPU"),
        (add_nvidia_smi, False, Failed, "built without CUDA"),
        (lambda host: (host / "nvidia3").touch(), True, Failed, "built without CUDA"),
        (lambda host: add_card(host, None), True, Failed, "driver does not run it"),
        (lambda host: add_card(host, "nouveau"), False, Failed, "driver does not run it"),
        (lambda host: add_card(host, "nvidia"), False, Failed, "this container has no device file"),
        (lambda host: add_card(host, "nvidia"), True, Skipped, "no NVIDIA GPU"),
    ],
)
def test_a_gpu_that_torch_cannot_use_fails_and_only_none_is_skipped(host, furnish, on_cluster, outcome, message):
    furnish(host)
    with pytest.raises(outcome, match=message):
        machine.check_gpu("cpu", on_cluster)


def test_a_driver_that_is_too_old_gives_torchs_reason_unless_the_gpus_are_hidden(host, monkeypatch):
    def refuse():
        raise RuntimeError("The driver is too old.")

    add_nvidia_smi(host)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", refuse)
    assert machine.describe("cpu")["gpus"][0]["driver_version"] == "570.86"
    with pytest.raises(RuntimeError, match="too old"):
        machine.check_gpu("cpu", False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Skipped, match="hides every GPU"):
        machine.check_gpu("cpu", False)


def test_products_that_keep_too_few_bits_fail_bfloat16(monkeypatch):
    tiles = lm_head._tiles

    def coarse(hidden, weight, *others):
        return tiles(hidden, (weight.view(torch.int16) & -128).view(weight.dtype), *others)

    monkeypatch.setattr(lm_head, "_tiles", coarse)
    with pytest.raises(Failed, match="The forward pass is off by"):
        check_bfloat16("cpu")


def test_a_model_that_falls_back_to_the_flat_path_fails_bfloat16(monkeypatch):
    def broken(*_):
        raise RuntimeError("This torch lacks the kernel.")

    monkeypatch.setattr(TrainPass, "attend", broken)
    monkeypatch.setattr(comparison, "_choose", comparison._choose.__wrapped__)
    with pytest.raises(Failed, match="does not take the prefix tree here"):
        check_bfloat16("cpu")


def test_a_wrong_backward_product_fails_bfloat16(monkeypatch):
    monkeypatch.setattr(lm_head, "_add_product", lambda total, left, right: total.add_(left[:, 64:] @ right[64:]))
    with pytest.raises(Failed, match="The gradient is off by"):
        check_bfloat16("cpu")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda k, settings: (k, settings._replace(window=settings.window and 101)), "^Attention with a window,"),
        (lambda k, settings: (k, settings._replace(softcap=None)), "^Attention with a soft cap,"),
        (lambda k, settings: (k, settings._replace(sinks=None)), "^Attention with sinks,"),
        (lambda k, settings: (k * torch.nan, settings), "^Causal attention, .* off by nan"),
        (lambda k, settings: (with_gradient_times(k, 0.9), settings), "^The gradient of causal attention"),
    ],
)
def test_a_kernel_that_drops_a_setting_or_a_gradient_fails_attention_in_bfloat16(monkeypatch, fault, message):
    attend = TrainPass.attend

    def faulty(tree_pass, layer, q, k, v, settings):
        k, settings = fault(k, settings)
        return attend(tree_pass, layer, q, k, v, settings)

    monkeypatch.setattr(TrainPass, "attend", faulty)
    monkeypatch.setattr(kernel_checks, "compute_dtype", lambda _: torch.bfloat16)
    with as_on_gpu(), pytest.raises(Failed, match=message):
        check_attention("cpu")


@pytest.mark.parametrize("flash_attn", [False, True])
def test_the_check_of_attention_meets_the_conditions_of_the_gpus_kernels(monkeypatch, flash_attn):
    monkeypatch.setattr(kernel_checks, "compute_dtype", lambda _: torch.bfloat16)
    monkeypatch.setitem(kernel_checks.HEAD_SIZES, "cpu", kernel_checks.HEAD_SIZES["cuda"][flash_attn:][:1])
    with as_on_gpu(flash_attn):
        figures = check_attention("cpu").values
    used = [kernels.FLASH_ATTN] if flash_attn else [kernels.TORCH_FLASH, kernels.MASKS]
    assert figures["kernels"] == " and ".join(kernel.name for kernel in used)
    assert figures["error"] < kernel_checks.TOLERANCES[torch.bfloat16] / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_row_that_goes_to_the_wrong_expert_fails_experts(monkeypatch, dtype, shift):
    product = torch.nn.functional.grouped_mm

    def shifted(rows, stack, offs):
        return product(rows, stack, offs=torch.cat([offs[:1] - shift, offs[1:]]))

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", shifted)
    monkeypatch.setattr(kernel_checks, "compute_dtype", lambda _: dtype)
    with pytest.raises(Failed, match=r"^A grouped product") if shift else nullcontext():
        assert check_experts("cpu").values["error"] < kernel_checks.TOLERANCES[dtype] / 2


def test_an_optimiser_that_changes_nothing_fails_the_learner(monkeypatch):
    monkeypatch.setattr(Optimizer, "_update", lambda optimizer, _: optimizer.adam.zero_grad())
    with pytest.raises(Failed, match="3 steps on all weights favoured the rewarded actions by 0 nats"):
        check_learner("cpu")


def test_a_gradient_that_is_not_finite_fails_the_learner(monkeypatch):
    monkeypatch.setattr(lm_head, "_add_product", lambda total, *_: total.fill_(torch.nan))
    with pytest.raises(Failed, match="step 1 is not finite"):
        check_learner("cpu")


@pytest.mark.parametrize("corrupts", [False, True])
def test_one_device_runs_fsdp_offloaded_and_a_link_that_corrupts_a_number_fails_it(tmp_path, monkeypatch, corrupts):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
    if corrupts:
        monkeypatch.setattr(dist, "all_reduce", lambda values: values[1234].add_(2**-10))
    try:
        with pytest.raises(Failed, match="got 1 of 2,097,152 sums wrong") if corrupts else nullcontext():
            assert check_fsdp("cpu", 0, 1, str(tmp_path / "store"), 300).text.startswith("1 offloaded rank on gloo")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
