import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.inference.hf import engine as embedded_engine
from counterturn.actors.inference.hf import kv_cache, weight_layout
from counterturn.actors.inference.hf.decoding import sample
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.weight_sync import broadcast
from counterturn.actors.weight_sync.broadcast import Channel, Rendezvous
from counterturn.cluster.runtime.local_ray import environment, loopback_only
from counterturn.learner.model.lm_head import score_tokens
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.models import ARCHITECTURES, plain_model, write_model


@pytest.fixture(autouse=True)
def every_matrix_by_column(monkeypatch):
    monkeypatch.setattr(weight_layout, "LEAST_ELEMENTS", 0)


def make_engine(path):
    return EmbeddedEngine(EngineOptions(path=path, device="cpu", dtype=torch.float32, max_context=512, threads=1))


def request(prompt, episode="e", **settings):
    return GenerationRequest(episode=episode, prompt=prompt, **{"max_tokens": 12, "stops": (), "seed": 0} | settings)


def assert_plain(model, asked, reply):
    expected = flat_logprobs(model, TokenSequence.of(asked.prompt, reply.ids), asked.temperature)
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, -0.4402), ({"temperature": 0.5}, -0.1451), ({"top_k": 2}, -0.3133)]
)
def test_the_sampler_and_the_learner_give_the_same_logprob(settings, expected):
    logits = torch.tensor([[2.0, 1, 0, -1]])
    tokens, logprobs = sample(logits, request([], **settings), [0.0])
    assert (tokens, logprobs[0, 0].item()) == ([0], pytest.approx(expected, abs=1e-4))
    if "top_k" not in settings:  # A recipe may have it for evaluation only.
        scores = score_tokens(logits, torch.eye(4), torch.tensor([0]), settings.get("temperature", 1.0))
        assert scores.logprobs.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "counts"), [({}, [10, 60, 30]), ({"top_p": 0.7}, [0, 67, 33]), ({"temperature": 0}, [0, 100, 0])]
)
def test_tokens_are_drawn_as_often_as_they_should_be(settings, counts):
    logits = torch.tensor([[0.1, 0.6, 0.3]] * 100).log()
    tokens, logprobs = sample(logits, request([], **settings), [(index + 0.5) / 100 for index in range(100)])
    assert (100 * logprobs[0].exp()).round().tolist() == counts
    assert [tokens.count(token) for token in range(3)] == counts


@pytest.mark.parametrize(("architecture", "cache"), [("qwen2", 30_000), *((name, 2**29) for name in ARCHITECTURES)])
def test_ragged_turns_from_the_cache_equal_plain_transformers(tmp_path, monkeypatch, architecture, cache):
    """It also shows that the model's own generation settings do not leak in."""
    monkeypatch.setattr(embedded_engine, "CACHE_BYTES", cache)
    monkeypatch.setattr(kv_cache, "MAX_CHUNK_TOKENS", 8)
    path = write_model(tmp_path, **ARCHITECTURES[architecture])
    Path(path, "generation_config.json").write_text(
        json.dumps({"repetition_penalty": 5, "do_sample": True, "top_k": 1})
    )
    engine, model, stops = make_engine(path), plain_model(path), tuple(range(0, 300, 7))
    prompts = [[5] * 20 + [index % 2] * index for index in range(6)] + [[9]] + [[6, 7] * 9] * 4
    for turn in range(3):
        asked = [
            request(prompt, str(i), seed=10 * turn + i, stops=stops, temperature=0.7)
            for i, prompt in enumerate(prompts)
        ]
        replies = asyncio.run(engine.generate(asked))
        for index, (sent, reply) in enumerate(zip(asked, replies, strict=True)):
            assert_plain(model, sent, reply)
            assert not set(reply.ids[:-1]) & set(stops) and (reply.ids[-1] in stops or len(reply.ids) == 12)
            # Some histories grow, and some are rewritten in the middle.
            prompts[index] = (sent.prompt + reply.ids if index % 3 else sent.prompt[:10]) + [4] * (1 + 3 * index)
        assert engine._cache.nbytes <= cache


def test_a_group_keeps_its_turns_and_one_batch_in_a_cache_that_holds_its_long_prompt_twice(tiny, monkeypatch):
    engine, model, prompts = make_engine(tiny), plain_model(tiny), [[5, 6, 7] * 100] * 8
    monkeypatch.setattr(embedded_engine, "CACHE_BYTES", 600 * engine._bytes_per_token)
    monkeypatch.setattr(kv_cache, "MAX_SCORES", 8000)
    held = 0
    for turn in range(3):
        asked = [request(prompt, str(i), seed=10 * turn + i, max_tokens=4) for i, prompt in enumerate(prompts)]
        assert list(engine._batches(asked)) == [asked]
        replies = asyncio.run(engine.generate(asked))
        assert [reply.cached_tokens for reply in replies] == [held] * 8
        assert_plain(model, asked[-1], replies[-1])
        held = len(prompts[0]) + 3
        assert engine._cache.nbytes == (299 + 8 * (held - 299)) * engine._bytes_per_token
        prompts = [prompt + reply.ids + [4] * 7 for prompt, reply in zip(prompts, replies, strict=True)]
    asyncio.run(engine.sleep())  # The episodes now share no stem.
    assert [len(batch) for batch in engine._batches(asked)] == [1] * 8


@pytest.mark.parametrize("mergeable", [False, True])
def test_episodes_that_overfill_the_cache_lose_only_the_part_that_does_not_fit(tiny, monkeypatch, mergeable):
    engine, model = make_engine(tiny), plain_model(tiny)
    monkeypatch.setattr(embedded_engine, "CACHE_BYTES", 450 * engine._bytes_per_token)
    for game in "ab":  # The episodes of the first have ended, and must make room.
        prompts = [[5 + i] * 100 for i in range(6)]
        for turn in range(3):
            asked = [request(each, f"{game}{i}", max_tokens=1, mergeable=mergeable) for i, each in enumerate(prompts)]
            replies = asyncio.run(engine.generate(asked))
            assert sum(reply.cached_tokens > 0 for reply in replies) == (4 if turn else 0)
            assert engine._cache.nbytes <= embedded_engine.CACHE_BYTES
            prompts = [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]
        assert_plain(model, asked[-1], replies[-1])
    assert not engine._cache._waiting


def test_one_long_observation_does_not_pad_the_other_episodes_to_its_length(tiny, monkeypatch):
    monkeypatch.setattr(kv_cache, "MAX_CHUNK_TOKENS", 8)
    engine, model, fed = make_engine(tiny), plain_model(tiny), []
    asyncio.run(engine.generate([request([5, 6, 7], str(i), max_tokens=1) for i in range(4)]))
    engine._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    asked = [request([5, 6, 7] + [8 + i] * new, str(i), max_tokens=1) for i, new in enumerate([2, 16, 80, 5])]
    for sent, reply in zip(asked, asyncio.run(engine.generate(asked)), strict=True):
        assert_plain(model, sent, reply)
    assert sum(fed) == 8 + 16 + 80 + 8


def test_requests_that_share_rows_get_the_replies_that_they_would_get_alone(tiny):
    """At this temperature they agree for a while, and then part."""
    asked = [request([5, 6, 7], str(i), seed=i, temperature=0.1, max_tokens=6 + i) for i in range(12)]
    replies = asyncio.run(make_engine(tiny).generate(asked))
    assert len({reply.ids[0] for reply in replies}) < len({tuple(reply.ids[:6]) for reply in replies})
    for sent, reply in zip(asked, replies, strict=True):
        assert reply.ids == asyncio.run(make_engine(tiny).generate([sent]))[0].ids


def test_large_keys_in_bfloat16_give_the_logprobs_of_plain_transformers(tmp_path):
    model = plain_model(write_model(tmp_path, "qwen2"))
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.fill_(100)
    model.bfloat16().save_pretrained(tmp_path)
    options = EngineOptions(path=str(tmp_path), device="cpu", dtype=torch.bfloat16, max_context=512, threads=1)
    asked = request(list(range(40)), max_tokens=60)
    (reply,) = asyncio.run(EmbeddedEngine(options).generate([asked]))
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (
        flat_logprobs(plain, TokenSequence.of(asked.prompt, reply.ids)) - torch.tensor(reply.logprobs)
    ).abs().mean() < 0.04


def test_after_a_weight_sync_new_requests_see_new_weights_and_those_in_flight_finish(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(broadcast, "BUCKET_BYTES", 10_000)
    monkeypatch.setattr(broadcast, "ALONE_BYTES", 5_000)
    old, new, engine, asked = plain_model(tiny), plain_model(tiny), make_engine(tiny), request([5, 6, 7] * 10)
    weights = [(name, weight.data.mul_(1.2)) for name, weight in new.named_parameters()]
    manifest = [(name, tuple(weight.shape)) for name, weight in weights]
    rendezvous = Rendezvous(str(tmp_path / "rendezvous"), 2, 60)

    async def run():
        joining = asyncio.to_thread(Channel, rendezvous, 0, "gloo", torch.float32)
        channel, _ = await asyncio.gather(joining, engine.join(rendezvous, 1))
        sending = asyncio.to_thread(channel.send, manifest, iter(weights))
        (during,), held, sent = await asyncio.gather(engine.generate([asked]), engine.receive(manifest, 1), sending)
        assert held == sent != broadcast.checksum(old.parameters())
        return during, *await engine.generate([asked])

    with environment(loopback_only()):
        during, later = asyncio.run(run())
    assert (len(during.ids), during.first_version, later.first_version) == (12, 0, 1)
    assert_plain(old, asked, during)
    assert_plain(new, asked, later)


def test_no_request_runs_on_weights_that_arrived_in_part(tiny):
    new, engine, asked = plain_model(tiny), make_engine(tiny), request([5, 6, 7] * 10)
    weights = [(name, weight.data.mul_(1.2)) for name, weight in new.named_parameters()]
    manifest = [(name, tuple(weight.shape)) for name, weight in weights]

    def half(*_):
        yield from weights[:5]
        raise ConnectionError

    async def run():
        await engine.generate([asked])
        assert not any(weight.is_contiguous() for weight in engine._matrices)
        engine._channel = SimpleNamespace(receive=half)
        with pytest.raises(ConnectionError):
            await engine.receive(manifest, 1)
        waiting = asyncio.create_task(engine.generate([asked]))
        assert (await asyncio.wait([waiting], timeout=0.5))[1] == {waiting}
        engine._channel = SimpleNamespace(receive=lambda *_: weights)
        await engine.receive(manifest, 1)
        return await waiting

    (reply,) = asyncio.run(run())
    assert reply.first_version == 1
    assert_plain(new, asked, reply)
