"""Which path each family takes, and that the learner and the embedded engine are exact on it."""

import functools

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from counterturn.credit.core.records import Head
from counterturn.learner.model import comparison, families
from counterturn.learner.model.comparison import choose_path
from counterturn.learner.model.families import Family
from counterturn.learner.model.flat import split_flat
from counterturn.learner.model.loading import forward_path, load_model, trained_weights
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.exactness import STEM, TRAINED, assert_exact, generate, request
from support.flat import flat_distributions, flat_logprobs
from support.models import family_config, plain_model, write_family

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
WIDE_FULL_LAYERS = {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
CASES = [
    ("gemma2", {}, True),  # Soft caps on the scores and on the logits.
    ("gemma4_text", WIDE_FULL_LAYERS, True),  # Later layers use the keys and values of earlier ones.
    ("granite", {}, True),  # A scale on the logits.
    ("phi", {}, True),  # A bias in the head.
    ("gpt2", {}, True),  # Learned positions, and other names for everything.
    ("deepseek_v3", {"v_head_dim": 8}, True),
    ("qwen3_next", {}, True),
    ("mistral3", {}, True),  # Not among transformers' causal language models.
    ("llama", DYNAMIC, True),  # It changes only beyond the model's last position.
    ("llama4_text", {}, False),
    ("lfm2", {}, False),
    ("mamba", {}, False),
]


@pytest.fixture
def undecided():
    comparison._choose.cache_clear()
    yield
    comparison._choose.cache_clear()


@pytest.mark.parametrize(("family", "settings", "tree"), CASES, ids=[family for family, *_ in CASES])
def test_the_learner_and_the_engine_equal_plain_transformers(tmp_path, family, settings, tree):
    path = write_family(tmp_path, family, **settings)
    assert forward_path(path).tree == tree
    assert_exact(path, activation_checkpointing=True)


@pytest.mark.parametrize(
    ("family", "settings", "tree"),
    [
        ("llama4_text", {"num_hidden_layers": 2}, False),  # Its chunks are 8,192 tokens long.
        ("gemma3n_text", {}, True),  # Its 35 layers amplify rounding.
        ("lfm2", {"num_hidden_layers": 8, "full_attn_idxs": list(range(7))}, False),  # Only the last layer leaks.
    ],
)
def test_a_model_of_real_size_is_judged_by_its_miniature(family, settings, tree):
    assert choose_path(AutoConfig.for_model(family, **settings)).tree == tree


def test_experts_of_any_width_take_the_tree():
    assert choose_path(family_config("qwen2_moe", moe_intermediate_size=10)).tree


def test_a_wrong_entry_in_the_registry_costs_the_tree_and_not_exactness(tmp_path, monkeypatch, undecided):
    monkeypatch.setitem(families.FAMILIES, "gemma2", Family(logit_cap="no_such_key"))
    path = write_family(tmp_path, "gemma2")
    chosen = forward_path(path)
    assert not chosen.tree
    assert "log-probabilities differ" in chosen.reason
    assert chosen.attention == "eager"  # Since sdpa would drop the soft cap.
    assert_exact(path)


def test_the_comparison_neither_feels_nor_disturbs_its_caller(undecided):
    config = family_config("qwen3")
    before = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        chosen = choose_path(config)
    assert chosen.tree
    assert chosen.skips_unread
    assert torch.equal(torch.get_rng_state(), before)


def test_an_installed_gpu_kernel_does_not_cost_a_recurrent_model_the_tree(monkeypatch, undecided):
    @functools.wraps(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    def kernel(*_, **__):
        raise ValueError("It takes only tensors on a GPU.")

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    assert choose_path(family_config("qwen3_5_text")).tree
    assert modeling_qwen3_5.torch_chunk_gated_delta_rule is kernel


@torch.no_grad()
def test_with_longrope_each_token_is_scored_as_it_was_sampled(tmp_path):
    rope = LONG_ROPE | {"original_max_position_embeddings": 16}
    path = write_family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    plain, prompt = plain_model(path), STEM[:13]
    (reply,) = generate(path, [request(prompt, max_tokens=8)])
    singly = [TokenSequence.of(prompt + reply.ids[:index], [token]) for index, token in enumerate(reply.ids)]
    expected = torch.cat([flat_logprobs(plain, sequence) for sequence in singly])
    whole = TokenSequence.of(prompt, reply.ids)
    assert (flat_logprobs(plain, whole) - expected).abs().max() > 0.01

    learned = Policy(load_model(path, torch.float32), "cpu", torch.float32)(TrainPass([whole])).logprobs
    torch.testing.assert_close((learned, torch.tensor(reply.logprobs)), (expected, expected), atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("bloom"), "bloom")


@torch.no_grad()
def test_the_flat_path_scores_other_tokens_and_auxiliary_heads(bloom):
    plain = plain_model(bloom)
    policy = Policy(load_model(bloom, torch.float32), "cpu", torch.float32, heads={"head": Head(classes=(3,))})
    assert policy.flat
    policy.heads.weights[0].copy_(torch.linspace(-1, 1, 3 * 65).view(3, 65))
    every = torch.cat([flat_distributions(plain, sequence) for sequence in TRAINED])
    top = every.topk(2)
    scores = policy(TrainPass(TRAINED), 0.5, top.indices)
    hidden = [plain.transformer(torch.from_numpy(text.ids[None]))[0][0, text.scored - 1] for text in TRAINED]
    torch.testing.assert_close(scores.others, (every / 0.5).log_softmax(1).gather(1, top.indices))
    torch.testing.assert_close(scores.untempered, torch.cat([flat_logprobs(plain, text) for text in TRAINED]))
    torch.testing.assert_close(scores.heads, policy.heads(torch.cat(hidden)), atol=1e-4, rtol=0)


def test_the_flat_engine_stops_and_follows_forced_tokens(bloom):
    (free,) = generate(bloom, [request(STEM[:5], top_logprobs=2, temperature=1.0)])
    stopped, forced = generate(
        bloom, [request(STEM[:5], stops=(free.ids[1],))], [request(STEM[:5], forced=free.ids, seed=1)]
    )
    assert stopped.ids == free.ids[:2]
    assert (forced.ids, forced.logprobs) == (free.ids, free.logprobs)
    with torch.no_grad():
        top = flat_distributions(plain_model(bloom), TokenSequence.of(STEM[:5], free.ids)).topk(2)
    assert free.top_ids == top.indices.tolist()


def test_the_engine_expects_only_the_weights_that_the_learner_trains(tmp_path):
    path = write_family(tmp_path, "ernie4_5_moe")
    learner = Policy.load(path, "cpu", torch.float32, PolicyOptions()).model
    assert len(trained_weights(learner)) < len(list(learner.parameters()))
    assert trained_weights(load_model(path, torch.float32)).keys() == trained_weights(learner).keys()


def test_a_flat_budget_counts_shared_tokens_each_time():
    sequences = [TokenSequence.of([1] * length, [2]) for length in (4, 4, 4, 20, 1)]
    assert split_flat(sequences, 8) == [[0, 1], [2], [3], [4]]
