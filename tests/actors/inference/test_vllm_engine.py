"""Real vLLM against plain transformers. An engine is slow to start, so the tests of one model share it."""

import asyncio
import json
from dataclasses import replace

import jsonschema
import pytest
import torch
from transformers import LlamaConfig, Qwen3Config

from counterturn.actors.weight_sync.broadcast import checksum
from counterturn.envs import Constraint
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.flat import masked_logits
from counterturn.learner.tree.token_masks import compressed

from support.real_templates import real_chat
from support.real_vllm import END_TOKENS, PROMPT, REQUEST, SHAPE, TOLERANCE, manifest, running

pytestmark = pytest.mark.vllm

CONFIGS = {
    "tied-llama": LlamaConfig(**SHAPE, num_hidden_layers=4, tie_word_embeddings=True),
    "untied-qwen3": Qwen3Config(**SHAPE, num_hidden_layers=2, num_key_value_heads=2),
}


@pytest.fixture(scope="module", params=CONFIGS)
def started(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    real_chat("qwen3").tokenizer.save_pretrained(folder)  # It has fewer tokens than the model, as real ones do.
    with running(folder, CONFIGS[request.param], grammars=True) as replica:
        yield replica


@pytest.fixture
def replica(started):
    """With the learner's weights as version 0, whatever the last test left."""
    sent, held = started.run(started.update(dict(started.model.named_parameters()), 0))
    assert sent == held
    return started


def test_weights_from_disk_give_the_learners_logprobs(started):
    assert started.first_gap < TOLERANCE
    assert (started.first_reply.first_version, started.first_reply.last_version) == (0, 0)


def test_each_sampling_setting_gives_the_learners_logprobs(replica):
    settings = [{}, {"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.3}, {"temperature": 0.5, "top_k": 2}]
    requests = [replace(REQUEST, **setting) for setting in settings]
    for request, reply in zip(requests, replica.generate(*requests), strict=True):
        assert replica.gap(request, reply) < TOLERANCE, request


def test_a_grammar_gives_the_learners_masked_logprobs_beside_a_free_request(replica):
    chat = real_chat("qwen3")
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 1, "maxItems": 2}
    grammar = chat.grammars.of(Constraint(schema=schema), [])
    constrained = replace(REQUEST, grammar=grammar, stops=chat.stops, max_tokens=40, temperature=0.7, top_logprobs=8)
    requests = [replace(constrained, seed=seed) for seed in range(8)]
    free, *replies = replica.generate(REQUEST, *requests)
    assert replica.gap(REQUEST, free) < TOLERANCE
    for reply in replies:
        masks = list(map(compressed, chat.grammars.matchers.replay(grammar, reply.ids)))
        expected = (masked_logits(replica.logits(constrained, reply), masks) / 0.7).log_softmax(1)
        assert reply.logprobs == pytest.approx(expected[range(len(masks)), reply.ids].tolist(), abs=TOLERANCE)
        assert torch.allclose(torch.tensor(reply.top_logprobs).exp(), expected.topk(8).values.exp(), atol=TOLERANCE)
    answers = [chat.message(reply.ids)["content"] for reply in replies if reply.ids[-1] in chat.stops]
    assert answers
    for answer in answers:
        jsonschema.validate(json.loads(answer.rpartition("</think>")[2]), schema)
    with pytest.raises(RunError, match="cannot score given tokens under a grammar"):
        replica.generate(replace(constrained, forced=replies[0].ids))


def test_temperature_zero_takes_the_likeliest_token(replica):
    [reply] = replica.generate(replace(REQUEST, temperature=0))
    assert reply.ids == replica.logits(REQUEST, reply).argmax(-1).tolist()
    assert reply.logprobs == [0.0] * REQUEST.max_tokens


def test_the_models_generation_config_does_not_leak(replica):
    [reply] = replica.generate(REQUEST)
    assert set(reply.ids[:-1]) & set(END_TOKENS)
    assert len(reply.ids) == REQUEST.max_tokens
    assert replica.gap(REQUEST, reply) < TOLERANCE


def test_a_stop_ends_the_reply_and_is_kept(replica):
    [whole] = replica.generate(REQUEST)
    stops = (whole.ids[20], whole.ids[10])
    length = min(map(whole.ids.index, stops)) + 1
    [reply] = replica.generate(replace(REQUEST, stops=stops))
    assert reply.ids == whole.ids[:length]
    assert reply.logprobs == pytest.approx(whole.logprobs[:length], abs=TOLERANCE)


def test_the_seed_alone_decides_the_reply(replica):
    [alone] = replica.generate(REQUEST)
    other, again = replica.generate(replace(REQUEST, seed=1), REQUEST)
    assert again.ids == alone.ids != other.ids


def test_prompts_that_vllm_computes_in_parts_are_answered(replica):
    requests = [replace(REQUEST, prompt=[first, *PROMPT * 10], max_tokens=2) for first in range(4)]
    for request, reply in zip(requests, replica.generate(*requests), strict=True):
        assert replica.gap(request, reply) < TOLERANCE


def test_a_reply_can_fill_the_context(replica):
    request = replace(REQUEST, prompt=(PROMPT * 14)[:4094], max_tokens=2)
    [reply] = replica.generate(request)
    assert len(reply.ids) == 2
    assert replica.gap(request, reply) < TOLERANCE


@pytest.mark.parametrize("version", [1, 0], ids=["next version", "same version"])
def test_an_update_reaches_a_cached_prompt(replica, version):
    [before] = replica.generate(REQUEST)
    sent, held = replica.run(replica.update(replica.train(), version))
    [after] = replica.generate(REQUEST)
    assert sent == held
    assert replica.gap(REQUEST, after) < TOLERANCE < replica.gap(REQUEST, before)
    assert (after.first_version, after.last_version) == (version, version)


def test_requests_survive_an_update(replica):
    long = replace(REQUEST, max_tokens=300)

    async def scenario():
        weights = replica.train()
        in_flight = asyncio.create_task(replica.engine.generate([long]))
        # vLLM admits requests in order, so the long one has begun when this later one ends.
        await asyncio.sleep(0)
        [short] = await replica.engine.generate([replace(REQUEST, max_tokens=2)])
        receiving = asyncio.create_task(replica.engine.receive(manifest(weights), 1))
        arriving = asyncio.create_task(replica.engine.generate([REQUEST]))
        assert await replica.send(weights) == await receiving
        return short, *await in_flight, *await arriving

    short, in_flight, arriving = replica.run(scenario())
    assert len(in_flight.ids) == len(in_flight.logprobs) == long.max_tokens
    assert in_flight.logprobs[:2] == pytest.approx(short.logprobs, abs=TOLERANCE)
    assert (in_flight.first_version, in_flight.last_version) == (0, 1)
    assert (arriving.first_version, arriving.last_version) == (1, 1)
    assert replica.gap(REQUEST, arriving) < TOLERANCE


@pytest.mark.parametrize("name", ["embed_tokens", "layers.1.input_layernorm"])
def test_a_weight_left_out_changes_the_checksum(replica, name):
    weights = replica.train()
    whole = checksum(weights.values())
    del weights[f"model.{name}.weight"]
    sent, held = replica.run(replica.update(weights, 1))
    assert isinstance(held, int)
    assert held not in (sent, whole)


def test_a_part_of_a_fused_weight_left_out_is_an_error(replica):
    weights = replica.train()
    del weights["model.layers.0.self_attn.k_proj.weight"]
    _, error = replica.run(replica.update(weights, 1))
    assert "part of model.layers.0.self_attn.qkv_proj" in str(error)


def test_a_weight_that_vllm_ignores_changes_the_checksum(replica):
    # vLLM skips an unknown name that ends in `.bias` without a word.
    weights = {name.replace("model.norm.weight", "model.norm.bias"): value for name, value in replica.train().items()}
    sent, held = replica.run(replica.update(weights, 1))
    assert isinstance(held, int)
    assert held != sent


def test_an_unknown_name_is_an_error_and_the_next_update_mends_it(replica):
    weights = replica.train()
    renamed = {name.replace("1.mlp.down_proj", "1.mlp.out_proj"): value for name, value in weights.items()}
    _, error = replica.run(replica.update(renamed, 1))
    assert "out_proj" in str(error)

    async def scenario():
        waiting = asyncio.create_task(replica.engine.generate([REQUEST]))
        sent, held = await replica.update(weights, 2)
        assert sent == held
        return await waiting

    [reply] = replica.run(scenario())
    assert reply.first_version == 2
    assert replica.gap(REQUEST, reply) < TOLERANCE
