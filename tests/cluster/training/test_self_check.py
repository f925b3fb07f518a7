"""The self-check's decisions and the alarms, on made-up replies and metrics whose noise is known."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.cluster.monitoring.alarms import Alarms
from counterturn.cluster.training.self_check import REPEATS, SelfCheck
from counterturn.envs import RunError

LOGPROBS = [-3.0, -1.0, -6.0]
"""The learner's, of the token that is sampled and of the first and the last of the likeliest."""


def reply(gap, cached, scale):
    return GenerationOutput(
        ids=[0] * 8,
        logprobs=list(np.broadcast_to(gap, 8) + LOGPROBS[0]),
        top_ids=[[1, 2]] * 8,
        top_logprobs=[[scale * own for own in LOGPROBS[1:]]] * 8,
        first_version=0,
        last_version=0,
        cached_tokens=cached,
    )


def run_checks(gaps, versions=2, temperature=1.0, cached=lambda version: 0, scale=1.0, has_experts=False):
    """Checks two replicas, of which the second is off by `gaps(version, request)`. Returns each version's prompts."""
    check, prompts = SelfCheck(100, 16, temperature, torch.bfloat16, has_experts=has_experts), []

    async def score(texts):
        return [[LOGPROBS[text.ids[-1]]] for text in texts]

    async def sample(requests):
        version = len(prompts) - 1
        prompts[-1] += [tuple(request.prompt) for request in requests]

        healthy = [reply(0.0, 0, 1.0) for _ in requests]
        return [healthy, [reply(gaps(version, own), cached(version), scale) for own in requests]]

    async def run():
        for version in range(versions):
            prompts.append([])
            await check.run(version, ["Replica 0", "Replica 1"], sample, score)

    asyncio.run(run())
    return prompts


def test_one_token_that_rounding_moved_far_neither_stops_a_run_nor_costs_a_repeat():
    prompts = run_checks(lambda *_: [0.05] * 7 + [4.26], versions=3)
    assert list(map(len, prompts)) == [1 + REPEATS, 1, 1]


def test_a_prompt_after_which_every_token_is_far_off_is_outvoted_by_other_prompts():
    [[fixed, *_]] = run_checks(lambda *_: 0.05, versions=1)
    prompts = run_checks(lambda _, request: 4.0 if tuple(request.prompt) == fixed else 0.05, versions=3)
    assert [len(set(own)) for own in prompts] == [REPEATS] * 3
    assert set(prompts[1]) & set(prompts[2]) == {fixed}


def test_heavy_tailed_noise_stops_no_run_although_it_often_causes_a_repeat():
    rng = np.random.default_rng(0)
    prompts = run_checks(lambda *_: rng.normal(0, 0.07, 8) * (30 if rng.random() < 0.02 else 1), versions=1000)
    assert sum(len(own) > 1 for own in prompts) > 10


@pytest.mark.parametrize("gap", [0.3, float("nan")])
def test_a_gap_after_every_prompt_stops_the_run_and_names_the_replica(gap):
    with pytest.raises(RunError, match="Replica 1 and the learner disagree at version 1"):
        run_checks(lambda version, _: gap if version else 0.05)


def test_a_gap_from_the_start_is_not_taken_for_noise():
    with pytest.raises(RunError, match="disagree at version 0"):
        run_checks(lambda *_: 0.5)


def test_a_low_temperature_widens_the_tolerance_as_it_widens_the_rounding():
    assert len(run_checks(lambda version, _: 0.3 if version else 0.05, temperature=0.5)[1]) == 1


def test_experts_whose_routing_is_not_replayed_widen_the_tolerance_but_not_without_bound():
    assert len(run_checks(lambda *_: 0.6, has_experts=True)[1]) == 1
    with pytest.raises(RunError, match="disagree at version 0"):
        run_checks(lambda *_: 1.3, has_experts=True)


@pytest.mark.parametrize("gap", [0.05, 0.6])
def test_routing_that_the_engine_reports_is_replayed_under_a_dense_models_tolerance(gap):
    async def sample(requests):
        """Each token's one expert is its position."""
        positions = (np.arange(request.routes_from, len(request.prompt) + 7) for request in requests)
        return [[replace(reply(gap, 0, 1.0), routed_experts=rows.reshape(-1, 1, 1)) for rows in positions]]

    async def score(texts):
        for text in texts:
            assert text.table[text.rows].flatten().tolist() == list(range(len(text.ids) - 1))
        return [[LOGPROBS[text.ids[-1]]] for text in texts]

    check = SelfCheck(100, 16, 1.0, torch.bfloat16, has_experts=True)
    with pytest.raises(RunError, match=r"the tolerance is 0\.4\.") if gap > 0.4 else nullcontext():
        assert asyncio.run(check.run(0, ["Replica 0"], sample, score)).replayed


@pytest.mark.parametrize("temperature", [0.8, 1.25])
def test_a_wrong_temperature_is_caught_even_where_the_sampled_tokens_do_not_show_it(temperature):
    with pytest.raises(RunError, match=r"Replica 1 .* different scales"):
        run_checks(lambda *_: 0.0, scale=1 / temperature)


def test_a_stale_cache_is_caught_even_where_the_update_was_smaller_than_the_rounding():
    with pytest.raises(RunError, match=r"Replica 1 .* at version 1: its prefix cache is stale"):
        run_checks(lambda *_: 0.0, cached=lambda version: 7 * version)


@pytest.mark.parametrize("spread", [0.2, 0.5])
def test_noisy_entropy_sounds_no_alarm_until_it_really_rises(spread):
    rng = np.random.default_rng(0)
    for _ in range(10):
        alarms = Alarms()
        assert not any(alarms.observe({"entropy": value}) for value in rng.lognormal(-1, spread, 49))
        assert any(alarms.observe({"entropy": value}) for value in rng.lognormal(-1 + 6 * spread, spread, 9))


def test_entropy_that_jumps_between_two_levels_sounds_no_alarm():
    """A small batch has such jumps, as one of its replies does or does not ramble."""
    rng, alarms = np.random.default_rng(0), Alarms()
    levels = [0.6] * 5 + [2.4, 2.4, 0.6] + [2.4] * 6 + list(rng.choice([0.6, 2.4], 200))
    assert not any(alarms.observe({"entropy": level * rng.lognormal(0, 0.05)}) for level in levels)
