"""The embedded engine, called by many episodes that each go at their own pace."""

import asyncio
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_logprobs
from support.models import plain_model, write_model

PROMPT = [5, 6, 7] * 10


class GatedEngine(EmbeddedEngine):
    """Records the episodes of each batch, and holds the batch until its gate is open."""

    def __init__(self, path):
        super().__init__(EngineOptions(path=path, device="cpu", dtype=torch.float32, max_context=512, threads=1))
        self.batches = []
        self.busy = threading.Event()
        self.gate = threading.Event()

    def _generate(self, requests):
        self.batches.append([request.episode for request in requests])
        self.busy.set()
        assert self.gate.wait(60)
        return super()._generate(requests)

    async def submit(self, *requests):
        """Starts one call, and returns its task once the call has reached the engine."""
        call = asyncio.create_task(self.generate(requests))
        await asyncio.sleep(0)
        return call

    async def occupy(self):
        """Starts a batch that lasts until the gate is opened."""
        call = await self.submit(request("first"))
        assert await asyncio.to_thread(self.busy.wait, 60)
        return call


def request(episode, prompt=PROMPT, **settings):
    defaults = {"max_tokens": 4, "stops": (), "seed": sum(episode.encode()), "mergeable": True}
    return GenerationRequest(episode=episode, prompt=prompt, **defaults | settings)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def assert_plain(model, asked, output):
    expected = flat_logprobs(model, TokenSequence.of(asked.prompt, output.ids), asked.temperature)
    assert output.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_requests_that_arrive_during_a_batch_make_one_batch_for_each_sampling_setting(tiny):
    engine = GatedEngine(tiny)
    asked = [request(str(index), PROMPT[index:], temperature=[1.0, 0.5][index % 2]) for index in range(6)]

    async def play():
        await engine.occupy()
        calls = [await engine.submit(one) for one in asked]
        engine.gate.set()
        return await asyncio.gather(*calls)

    outputs, model = run(play()), plain_model(tiny)
    assert engine.batches == [["first"], ["1", "3", "5"], ["0", "2", "4"]]
    for one, (output,) in zip(asked, outputs, strict=True):
        assert_plain(model, one, output)


def test_lists_that_are_not_mergeable_stay_batches_of_their_own(tiny):
    engine = GatedEngine(tiny)

    async def play():
        await engine.occupy()
        calls = [await engine.submit(*(request(name, mergeable=False) for name in names)) for names in ("ba", "c")]
        calls.append(await engine.submit(request("d")))
        engine.gate.set()
        await asyncio.gather(*calls)

    run(play())
    assert engine.batches == [["first"], ["b", "a"], ["c"], ["d"]]


def test_a_cancelled_call_is_not_computed_and_harms_no_other(tiny):
    engine = GatedEngine(tiny)

    async def play():
        running = await engine.occupy()
        waiting, kept = await engine.submit(request("waiting")), await engine.submit(request("kept"))
        running.cancel()
        waiting.cancel()
        engine.gate.set()
        return await kept

    (output,) = run(play())
    assert len(output.ids) == 4
    assert engine.batches == [["first"], ["kept"]]


def test_a_request_that_raises_fails_alone(tiny):
    engine = GatedEngine(tiny)
    engine.gate.set()
    asked = [request("a"), request("unknown token", [10**6, 1]), request("b")]

    async def play():
        return await asyncio.gather(*(engine.generate([one]) for one in asked), return_exceptions=True)

    (first,), error, (last,) = run(play())
    assert len(engine.batches[0]) == 3
    assert isinstance(error, IndexError)
    assert_plain(plain_model(tiny), asked[0], first)
    assert_plain(plain_model(tiny), asked[2], last)


def test_closing_the_engine_ends_the_calls_that_wait(tiny):
    engine = GatedEngine(tiny)

    async def play():
        await engine.occupy()
        waiting = await engine.submit(request("waiting"))
        await engine.close()
        engine.gate.set()
        with pytest.raises(RuntimeError, match="shutdown"):
            await waiting

    run(play())


def test_a_weight_update_goes_before_the_waiting_requests_which_report_its_version(tiny):
    engine, old, new = GatedEngine(tiny), plain_model(tiny), plain_model(tiny)
    weights = [(name, weight.data.mul_(1.2)) for name, weight in new.named_parameters()]
    engine._channel = SimpleNamespace(receive=lambda *_: weights)
    sibling = request("first/1")

    async def play():
        running = await engine.occupy()
        waiting = await engine.submit(sibling)
        update = asyncio.create_task(engine.receive([], 1))
        await asyncio.sleep(0)
        engine.gate.set()
        return await asyncio.gather(running, waiting, update)

    (before,), (after,), _ = run(play())
    assert (before.first_version, before.last_version) == (0, 0)
    assert (after.first_version, after.last_version, after.cached_tokens) == (1, 1, 0)
    assert_plain(old, request("first"), before)
    assert_plain(new, sibling, after)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5_text"])
def test_a_groups_episodes_share_its_prompt_across_batches(tmp_path, architecture):
    """Qwen3.5's recurrent state cannot be wound back from the end of a sibling's reply."""
    path = write_model(tmp_path, architecture)
    engine, model = GatedEngine(path), plain_model(path)
    engine.gate.set()

    def cached_tokens(asked):
        (output,) = run(engine.generate([asked]))
        assert_plain(model, asked, output)
        return output.cached_tokens

    (reply,) = run(engine.generate([request("group/0")]))
    assert cached_tokens(request("group/0", [*PROMPT, *reply.ids, 9])) == len(PROMPT) + 3
    assert cached_tokens(request("group/1")) == len(PROMPT) - 1
    assert cached_tokens(request("group/2")) == len(PROMPT) - 1
    assert engine._cache._prefixes["group/2"].stem is engine._cache._prefixes["group/0"].stem
    assert cached_tokens(replace(request("group/3"), mergeable=False)) == 0
    assert cached_tokens(request("group/4", [8, *PROMPT])) == 0
