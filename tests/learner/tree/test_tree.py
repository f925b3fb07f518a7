from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterturn.learner.model.loading import load_model
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.routes import visiting_pass
from counterturn.learner.tree import attention_varlen, kernels, passes
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence, Tree, count_nodes
from counterturn.learner.tree.walk import walk

from support.flat import flat_distributions, flat_logprobs
from support.models import ARCHITECTURES, plain_model, write_model
from support.walking import assert_walk_equals_flat


@st.composite
def forests(draw, most=8):
    """Texts that leave each other at any depth, repeat each other, or share nothing."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    sequences = [np.empty(0, np.int64)]
    for _ in range(draw(st.integers(2, most))):
        parent = draw(st.sampled_from(sequences))
        kept = parent[: draw(st.integers(0, len(parent)))] if draw(st.booleans()) else parent
        added = max(2 - len(kept), draw(st.sampled_from([0, 1, 3, 20, 90])))
        sequences.append(np.concatenate([kept, rng.integers(0, 3, added) * 130]))
    return [TokenSequence(ids, np.unique(rng.integers(1, len(ids), 6))) for ids in sequences[1:]]


def prefixes(texts):
    return {tuple(text.ids[:end]) for text in texts for end in range(1, len(text.ids))}


@given(forests())
def test_each_distinct_prefix_is_one_node(texts):
    tree = Tree([text.ids[:-1] for text in texts])
    assert len(tree.tokens) == count_nodes(texts) == len(prefixes(texts))
    for text, path in zip(texts, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == text.ids[:-1].tolist()
        assert tree.positions[path].tolist() == list(range(len(path)))


@given(forests(), st.integers(1, 200), st.booleans())
def test_a_walk_computes_and_scores_each_token_once_and_holds_one_path(texts, budget, training):
    computed, scored, path, held = [], [[] for _ in texts], [], []
    longest = max(len(text.ids) - 1 for text in texts)
    texts = [replace(text, scored=np.union1d(text.scored, [len(text.ids) - 1])) for text in texts]
    for visit in walk(texts, budget, training):
        assert visit.depth == len(path) == len(held)
        tree_pass = visiting_pass(texts, visit, path)
        computed += [tuple(tree_pass._tree.tokens[tree_pass._tree.path_to(node)]) for node in tree_pass.nodes]
        for (index, _), text in zip(visit.spans, tree_pass.sequences, strict=False):
            scored[index] += text.scored.tolist()
        held.append(len(tree_pass.tokens))
        assert held[-1] <= budget
        assert sum(held) <= (max(budget, longest + max(1, budget // 4)) if training else longest + budget)
        assert sum(held) <= tree_pass.alive
        del held[visit.still_open :]
    assert not path
    assert sorted(computed) == sorted(prefixes(texts))
    assert scored == [text.scored.tolist() for text in texts]


@pytest.mark.parametrize("training", [False, True])
def test_a_walk_over_long_episodes_with_a_branch_at_every_turn_fills_its_passes(training):
    episodes = np.random.default_rng(0).integers(0, 999, (4, 4000))
    episodes[:, :200] = 0
    texts = [TokenSequence.of(ids[:end], [1000] * 20) for ids in episodes for end in range(200, 4001, 40)]
    assert len(walk(texts, 1000, training)) <= 2.5 * count_nodes(texts) / 1000


@pytest.fixture(scope="module", params=ARCHITECTURES)
def pair(request, tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("model"), **ARCHITECTURES[request.param])
    return Policy(load_model(path, torch.float32), "cpu", torch.float32), plain_model(path)


def on_tree(policy, trained, probes, temperature, as_on, copies):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "uses_blocks", lambda _: as_on == "cpu")
        patch.setattr(attention_varlen, "COPIES_PER_NODE", copies)
        patch.setattr(kernels, "QUERIES_PER_MASK", 32)
        train_pass = TrainPass(trained, probes)
        scores = policy(train_pass, temperature)
        with torch.no_grad():
            answers = policy(train_pass.take_probes()).logprobs
        return (scores.logprobs, scores.untempered, answers), gradient_of(scores.logprobs, policy)


def gradient_of(logprobs, model):
    weights = torch.linspace(-1, 2, len(logprobs)) / len(logprobs)
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(logprobs @ weights, list(model.parameters()))])


@given(texts=forests(), temperature=st.sampled_from([1.0, 0.7]), copies=st.sampled_from([0, 1, 4]))
def test_tree_and_flat_agree_on_logprobs_probes_and_gradients(pair, texts, temperature, copies):
    policy, flat = pair
    trained, probes = texts[::2], texts[1::2]
    whole = torch.cat([flat_distributions(flat, text) for text in trained])
    targets = (range(len(whole)), np.concatenate([text.ids[text.scored] for text in trained]))
    logprobs = (whole / temperature).log_softmax(-1)[targets]
    with torch.no_grad():
        expected = logprobs, whole[targets], torch.cat([flat_logprobs(flat, text) for text in probes])
    gradient = gradient_of(logprobs, flat)
    # Qwen3.5's norms of small states give gradients of 10 and more.
    scale = max(1, gradient.abs().max().item()) if flat.config.model_type == "qwen3_5_text" else 1

    for as_on in ("cpu", "gpu"):
        scores, found = on_tree(policy, trained, probes, temperature, as_on, copies)
        torch.testing.assert_close({as_on: scores}, {as_on: expected}, atol=1e-5, rtol=0)
        torch.testing.assert_close({as_on: found}, {as_on: gradient}, atol=1e-5 * scale, rtol=0)


@pytest.mark.parametrize("as_on", ["cpu", "gpu"])
def test_a_walk_gives_the_flat_logprobs_and_gradient(pair, as_on, monkeypatch):
    monkeypatch.setattr(passes, "uses_blocks", lambda _: as_on == "cpu")
    assert_walk_equals_flat(*pair)


def test_probes_that_add_no_node_to_the_tree_are_scored(pair):
    text, probe = TokenSequence.of([5, 6], [7, 8, 9]), TokenSequence.of([5, 6, 7], [4])
    train_pass = TrainPass([text], [probe])
    pair[0](train_pass)
    with torch.no_grad():
        torch.testing.assert_close(pair[0](train_pass.take_probes()).logprobs, flat_logprobs(pair[1], probe))


def test_a_probe_computes_only_its_own_tokens(pair):
    """A recurrent layer too goes on from the state that the training pass left."""
    history = list(range(200))
    train_pass = TrainPass([TokenSequence.of(history, [1, 2])], [TokenSequence.of([*history[:150], 9, 9], [1, 2])])
    pair[0](train_pass)
    seen = []
    linear = (module for module in pair[0].model.model.layers[0].modules() if isinstance(module, torch.nn.Linear))
    hooks = [module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1])) for module in linear]
    with torch.no_grad():
        pair[0](train_pass.take_probes())
    for hook in hooks:
        hook.remove()
    assert set(seen) == {3}


def test_a_changed_neighbour_in_the_pack_changes_nothing(pair):
    sequence = TokenSequence.of([5, 6, 7], [8, 9, 10])
    first, second = (
        pair[0](TrainPass([sequence, TokenSequence.of([5, 6], other)])).logprobs[:3] for other in ([1, 2, 3], [9] * 40)
    )
    torch.testing.assert_close(first, second, atol=2e-6, rtol=0)
