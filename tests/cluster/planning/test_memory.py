"""The estimate of a rank's memory, held to the peak of the real step on fake tensors."""

import pytest
import torch
from torch.profiler import profile
from transformers import AutoConfig

from counterturn.cluster.planning.memory import rank_memory, replica_memory
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.cluster.planning.rank_work import RankWork
from counterturn.learner.options.learner import LearnerOptions

from support.fake_tensors import fake_memory
from support.models import write_family
from support.real_sizes import write_config
from support.tracing import estimated_and_traced, gpu_recipes


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_recipes())
def test_a_gpu_recipe_steps_at_its_real_size_and_within_its_estimate(name):
    estimated, traced = estimated_and_traced(name)
    assert 1.0 <= estimated / traced <= 1.3


WIDE = {"hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16, "vocab_size": 131_072}
DENSE = WIDE | {"intermediate_size": 8192, "num_key_value_heads": 4, "head_dim": 128}
LATENT = WIDE | {"num_key_value_heads": 16, "n_routed_experts": 64, "num_experts_per_tok": 6, "q_lora_rank": None}
LATENT |= {"moe_intermediate_size": 1408, "intermediate_size": 10_944, "first_k_dense_replace": 1}
UNCHECKPOINTED = "learner.activation_checkpointing=false"
FIXED = ("learner.activation_checkpointing=true", "learner.token_budget=32768")
OTHERS = {
    "no checkpointing": ("qwen3", DENSE, UNCHECKPOINTED),
    "one rank": ("llama", DENSE, "learner.ranks=1 loss.kl=0.1"),
    "one rank, no checkpointing": ("qwen3", DENSE, f"learner.ranks=1 {UNCHECKPOINTED}"),
    "LoRA, no checkpointing": ("llama", DENSE, f"learner.lora_rank=16 loss.kl=0.1 {UNCHECKPOINTED}"),
    "a long episode": ("gemma3_text", DENSE, "learner.token_budget=4096 rollout.max_context=32768"),
    "context parallel": ("qwen3", DENSE, "learner.ranks=8 learner.context_parallel=8 learner.token_budget=131072"),
    "a small budget": ("qwen3", DENSE, "learner.token_budget=2048 rollout.max_context=1024"),
    "sinks and experts": ("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 32}, ""),
    "latent attention": ("deepseek_v3", LATENT, UNCHECKPOINTED),
    "gpt2": ("gpt2", WIDE | {"max_position_embeddings": 8192}, UNCHECKPOINTED),
    "flat, eager": ("bloom", WIDE, "rollout.max_context=4096 learner.token_budget=8192 credit.method=grpo"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS)
def test_the_estimate_holds_for_other_families_and_settings(tmp_path, case):
    """With four layers, the terms that do not grow with depth count for more than in any real model."""
    architecture, settings, keys = OTHERS[case]
    AutoConfig.for_model(architecture, **settings).save_pretrained(tmp_path)
    estimated, traced = estimated_and_traced("infopo-akinator-8gpu", [f"model.path={tmp_path}", *FIXED, *keys.split()])
    assert 1.0 <= estimated / traced <= 1.3


def test_fake_tensors_peak_where_the_allocator_does():
    def train():
        layers = [torch.nn.Linear(64, 256), torch.nn.SiLU(), torch.nn.Linear(256, 64)]
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            model(torch.ones(512, 64)).square().sum().backward()
            optimizer.step()

    with profile(profile_memory=True) as profiler:
        train()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    with fake_memory() as memory:
        train()
    assert memory.peak == pytest.approx(int(torch.tensor(changes).cumsum(0).max()), rel=0.01)


def test_a_storage_counts_while_a_view_of_it_lives_and_not_once_it_is_emptied():
    with fake_memory() as memory:
        row = torch.zeros(2**15, 2**15)[0]
        assert memory.held == 2**32
        row.untyped_storage().resize_(0)
        assert memory.held == 0
        row.untyped_storage().resize_(2**32)
        del row
    assert (memory.held, memory.peak) == (0, 2**32)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen/Qwen3-1.7B", 1.72),
        ("Qwen/Qwen3-4B", 4.02),
        ("Qwen/Qwen3-8B", 8.19),
        ("Qwen/Qwen3-30B-A3B", 30.53),
        ("Qwen/Qwen3-VL-8B-Instruct", 8.77),
        ("Qwen/Qwen3.5-4B", 4.21),
    ],
)
def test_the_traced_models_have_their_published_numbers_of_weights(tmp_path, name, billions):
    model = ModelSizes.of(write_config(name, tmp_path))
    assert (model.weights + model.encoder) / 1e9 == pytest.approx(billions, abs=0.005)


@pytest.mark.parametrize("family", ["gpt2", "falcon", "mamba", "deepseek_v3", "gpt_oss", "gemma3", "qwen3_next"])
def test_any_family_is_sized_by_its_shapes(tmp_path, family):
    model = ModelSizes.of(write_family(tmp_path, family))
    work = RankWork(options=LearnerOptions(ranks=2), device="cuda", dtype=torch.bfloat16, longest=64)
    assert rank_memory(model, work).state == 8 * model.weights + 4 * model.encoder
    assert rank_memory(model, work).working > 0
    assert any(layer.routed for layer in model.layers) == (family in ("deepseek_v3", "gpt_oss", "qwen3_next"))
    assert any(layer.recurrent for layer in model.layers) == (family in ("mamba", "qwen3_next"))
    assert (replica_memory(model, torch.bfloat16, 1, 64)[1] > 0) == (family != "mamba")


def test_sizes_that_vary_by_layer_are_read_for_each(tmp_path):
    AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    assert len({layer.queries for layer in ModelSizes.of(str(tmp_path)).layers}) == 2


def test_only_attention_layers_have_a_kv_cache_and_no_gpu_holds_less_than_one_head_of_it(tmp_path):
    hybrid = ModelSizes.of(write_config("Qwen/Qwen3.5-4B", tmp_path))
    of_one_head = 8 * 2 * 256 * 2  # 8 of its 32 layers attend.
    assert [replica_memory(hybrid, torch.bfloat16, gpus, 1)[1] / of_one_head for gpus in (1, 4, 8)] == [4, 1, 1]
