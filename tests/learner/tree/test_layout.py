"""What real families ask of attention reaches the tree and the KV cache, or is refused."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, masking_utils

from counterturn.actors.inference.hf import kv_cache
from counterturn.learner.model.backbone import last_hidden
from counterturn.learner.tree.layout import IMPLEMENTATION, AttentionSettings, UnsupportedAttention
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.models import write_family
from support.parity import FAMILIES, flat_results

TEXTS = [TokenSequence.of(range(10, 40), [5, 6]), TokenSequence.of([*range(10, 30), *range(50, 70)], [7, 8, 9])]
PROBES = [TokenSequence.of([*range(10, 35), 3, 4], [5, 6])]


def load(path, implementation):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation=implementation).eval()


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    """They are loaded without the product's start-up check, whose flat path would hide a fault of the tree."""
    path = write_family(tmp_path_factory.mktemp("model"), request.param, **FAMILIES[request.param])
    return load(path, IMPLEMENTATION), load(path, "eager")


def on_tree(model, layout):
    hidden = layout.with_earlier(last_hidden(model, layout.tokens[None], layout.rotary[None], {}, layout)[0])
    return model.lm_head(hidden).log_softmax(-1)[layout.rows, layout.targets][layout.inverse]


def test_the_tree_has_the_logprobs_probes_and_gradients_of_eager_attention(pair):
    model, plain = pair
    train_pass = TrainPass(TEXTS, PROBES)
    logprobs = on_tree(model, train_pass)
    with torch.no_grad():
        answers = on_tree(model, train_pass.take_probes())
    logprobs.sum().backward()
    found = torch.cat([logprobs, answers]), torch.cat([weight.grad.flatten() for weight in model.parameters()])
    torch.testing.assert_close(found, flat_results(plain, TEXTS, PROBES), atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_the_kv_cache_has_the_logprobs_of_eager_attention(pair):
    model, plain = pair
    texts = [text.ids.tolist() for text in TEXTS]
    rows = kv_cache.Rows(kv_cache.prefill(model, [text[:20] for text in texts], {}), 2, 30, {})
    rows.feed(model, [text[19:-2] for text in texts])
    rows = kv_cache.Rows([rows.prefix(row, text[:-2]) for row, text in enumerate(texts)], 2, 1, {})
    logprobs = rows.feed(model, [text[-2:-1] for text in texts]).log_softmax(-1)
    expected = torch.stack([flat_logprobs(plain, text)[-1] for text in TEXTS])
    torch.testing.assert_close(logprobs[[0, 1], [text[-1] for text in texts]], expected, atol=5e-5, rtol=0)


def settings_for(mask=None, keys=3, module=None, **keywords):
    """Calls attention as a model's layer does, and returns the settings that reach the layout."""
    seen = []
    layout = SimpleNamespace(attend=lambda layer, q, k, v, settings: seen.append(settings) or q)
    q, k = torch.zeros(1, 2, 3, 16), torch.zeros(1, 2, keys, 16)
    module = SimpleNamespace(**{"layer_idx": 0} | (module or {}))
    AttentionInterface()[IMPLEMENTATION](module, q, k, k, mask, **{"layout": layout} | keywords)
    return seen[0]


def mask_of(kind, **keywords):
    config = SimpleNamespace(_attn_implementation=IMPLEMENTATION, sliding_window=5, attention_chunk_size=7)
    inputs = {"inputs_embeds": torch.zeros(1, 3, 8), "attention_mask": None, "past_key_values": None}
    return getattr(masking_utils, f"create_{kind}_mask")(config=config, **inputs, **keywords)


def test_arguments_that_change_nothing_are_accepted():
    idle = {"dropout": 0.0, "is_causal": True, "position_bias": None, "use_cache": False, "position_ids": torch.ones(3)}
    assert settings_for(mask_of("causal"), **idle) == AttentionSettings(0.25)
    assert settings_for(mask_of("sliding_window_causal"), scaling=2.0, softcap=3.0) == AttentionSettings(2.0, 5, 3.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": torch.zeros(1, 1, 3, 3)}, "mask of its own"),
        ({"mask": mask_of("causal", or_mask_function=lambda *indices: indices[3] < 2)}, "mask of its own"),
        ({"mask": mask_of("chunked_causal")}, "chunks"),
        ({"mask": mask_of("bidirectional")}, "not causal"),
        ({"mask": mask_of("bidirectional_sliding_window")}, "not causal"),
        ({"is_causal": False}, "not causal"),
        ({"module": {"is_causal": False}}, "not causal"),
        ({"dropout": 0.1}, "dropout"),
        ({"position_bias": torch.zeros(3, 3)}, "takes position_bias"),
        ({"new_switch": False}, "takes new_switch"),
        ({"sliding_window": 5}, "differs from its mask"),
        ({"mask": mask_of("sliding_window_causal"), "sliding_window": 6}, "differs from its mask"),
        ({"keys": 4}, "other keys"),
        ({"s_aux": torch.zeros(2, 2)}, "other sinks"),
        ({"layout": None}, "keyword arguments"),
        ({"module": {"layer_idx": None}}, "layer's index"),
    ],
)
def test_arguments_that_would_be_dropped_are_refused(arguments, message):
    with pytest.raises(UnsupportedAttention, match=message):
        settings_for(**arguments)


def test_a_layer_that_attends_twice_is_refused_where_its_keys_are_cached():
    train_pass = TrainPass(TEXTS, PROBES)
    arguments = (0, *torch.zeros(3, 1, 2, len(train_pass.nodes), 8), AttentionSettings(1.0))
    train_pass.attend(*arguments)
    with pytest.raises(UnsupportedAttention, match="more than once"):
        train_pass.attend(*arguments)


@torch.no_grad()
def test_padding_stays_within_a_table_of_learned_positions(tmp_path):
    path = write_family(tmp_path, "gpt2", n_positions=24)
    model, texts = load(path, IMPLEMENTATION), [list(range(10, 33)), list(range(10, 20))]
    rows = kv_cache.Rows(kv_cache.prefill(model, [texts[0], texts[1][:2]], {}), 2, 9, {})
    logits = rows.feed(model, [texts[0][-1:], texts[1][1:]])
    expected = [load(path, "eager")(torch.tensor([text])).logits[0, -1] for text in texts]
    torch.testing.assert_close(logits, torch.stack(expected), atol=5e-5, rtol=0)
