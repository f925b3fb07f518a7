"""The FLOPs that `mfu` counts, against torch's count of the products that a plain model runs."""

from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from counterturn.learner.model.experts import use_grouped_products
from counterturn.learner.model.lora import Lora
from counterturn.learner.training import peak
from counterturn.learner.training.flops import FlopCounts

from support.models import family_config

LENGTH = 16
"""It is within every window, since plain attention multiplies all pairs and only then masks them."""


def build(family, rank=0, **settings):
    config = family_config(family, vocab_size=96, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    use_grouped_products(model)
    if rank:
        Lora(rank, rank).attach(model)
    return model


def grouped_flops(first, second, *_, out_shape, **__):
    """The groups divide the rows, or in a weight's gradient the dimension that is summed over."""
    return 2 * first[0] * first[1] * second[-1]


def counted(model, length, scored, backward):
    inputs = torch.zeros(1, length, model.config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped_flops}) as counter:
        logits = model(inputs_embeds=inputs, use_cache=False, logits_to_keep=scored).logits
        if backward:
            logits.sum().backward()
    return counter.get_total_flops()


def sums(length, scored, probe=0):
    """Of one trained sequence, and of a probe that shares nothing with it and is scored throughout."""
    totals = {"distinct_tokens": length + probe, "scored_tokens": scored}
    probes = {"probe_tokens": probe, "probe_scored_tokens": probe, "probe_attention_pairs": probe**2}
    return Counter(totals | probes | {"attention_pairs": length**2 + probe**2})


@pytest.mark.parametrize(
    ("family", "rank"),
    [("llama", 0), ("llama", 8), ("gpt2", 0), ("qwen3_moe", 0), ("qwen3_moe", 8), ("deepseek_v3", 0)],
)
def test_a_step_counts_what_a_plain_model_multiplies(family, rank):
    model = build(family, rank)
    counts = FlopCounts.of(model)
    trained, probe, reference = (
        counted(model, n, n, back) for n, back in ((LENGTH, True), (5, False), (LENGTH, False))
    )
    assert counts.of_step(sums(LENGTH, LENGTH)) == pytest.approx(trained, rel=1e-3)
    assert counts.of_step(sums(LENGTH, LENGTH, 5), True) == pytest.approx(trained + probe + reference, rel=1e-3)


def test_the_head_and_the_last_mlp_count_only_for_scored_tokens():
    model = build("llama")
    with FlopCounterMode(display=False) as unread:
        model.model.layers[-1].mlp(torch.zeros(LENGTH - 3, 64, requires_grad=True)).sum().backward()
    expected = counted(model, LENGTH, 3, backward=True) - unread.get_total_flops()
    assert FlopCounts.of(model).of_step(sums(LENGTH, 3)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "keys"), [("llama", 2000), ("mistral", 32), ("gemma3_text", 1016), ("qwen3_next", 1000)]
)
def test_attention_counts_only_the_layers_that_have_it_and_the_keys_in_their_window(family, keys):
    """Each model has two layers, of which none, both, one and none have a window of 16. The last has a recurrence."""
    counts = FlopCounts.of(build(family))
    attention = counts.of_step(Counter(distinct_tokens=1, attention_pairs=1000)) - counts.of_step(
        Counter(distinct_tokens=1)
    )
    assert attention == 3 * 2 * 2 * 64 * keys


@pytest.mark.parametrize(
    ("name", "teraflops"),
    {
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H200": 989,
        "NVIDIA H20": 148,
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA L40S": 362,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        "NVIDIA A10G": None,
        "NVIDIA RTX A1000": None,
    }.items(),
)
def test_a_gpu_has_a_published_peak_only_under_its_own_name_and_in_bfloat16(name, teraflops):
    assert peak.published_flops(name, torch.bfloat16) == (teraflops and 1e12 * teraflops)
    assert peak.published_flops(name, torch.float32) is None


def test_a_measured_peak_is_the_products_flops_over_their_time():
    with FlopCounterMode(display=False) as counter:
        assert peak._product_flops(torch.ones(64, 64), lambda: counter.get_total_flops() / 1e8) == pytest.approx(1e8)
