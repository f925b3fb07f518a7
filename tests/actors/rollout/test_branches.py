"""A real worker and sandbox, with a scripted policy whose chances are known."""

import asyncio
import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc import registry
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.credit.combine import CreditPipeline
from counterturn.envs.core.episode import Group
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.options.model import ModelOptions

from support import locks

LOCKS = Path(locks.__file__)
CHANCE = 0.7
"""The chance that the policy sets a pin to 1."""


def pin(request):
    return "01"[random.Random(request.seed).random() < CHANCE]


@pytest.fixture
def play(tiny, monkeypatch):
    def direct(member):
        return SimpleNamespace(call=lambda method, argument: getattr(member, method)(argument))

    monkeypatch.setattr(registry, "BatchedRpcClient", direct)

    def play(kind, method, budget=10**6, groups=1, lockstep=False, before=None, script=None):
        """Returns the groups and their statistics."""

        async def run():
            sandbox, worker = Sandbox(), Worker()
            await sandbox.start(SandboxOptions({"": Plugin(f"{LOCKS}:{kind}")}))
            await worker.start(ModelOptions(path=tiny), lockstep, {"own": method})

            async def generate(requests):
                if before:
                    await before(requests)
                replies = map(worker.chat.encode, map(script or pin, requests))
                return [
                    GenerationOutput(ids=ids, logprobs=[-1.0] * len(ids), first_version=0, last_version=0)
                    for ids in replies
                ]

            pools = {"replicas": {"0": SimpleNamespace(generate=generate)}, "sandboxes": {"0": sandbox}}
            await worker.use(registry.Endpoints(1, pools))
            requests = [
                GroupRequest(id=number, task=0, seed=0, sampling_seed=number, size=4) for number in range(groups)
            ]
            guidance = worker.methods.guidance
            params = RolloutParams(max_tokens=1, max_turns=5, max_context=2000, branch_tokens=budget, guidance=guidance)
            group_stats, *packed = await asyncio.wait_for(worker.play(requests, params, "first"), 300)
            assert not sandbox._playing
            return list(map(Group.unpack, packed)), group_stats

        return asyncio.run(run())

    return play


def exact_value(pins):
    if len(pins) == 3:
        return float(locks.opens(pins))
    return CHANCE * exact_value([*pins, 1]) + (1 - CHANCE) * exact_value([*pins, 0])


def credit_of(group, method):
    methods = CreditPipeline.build({"own": method})
    return methods.credit(group, methods.probes(group), (), ())


@pytest.mark.slow
def test_fork_converges_to_the_exact_values(play):
    errors = []
    for replays in (4, 400):
        (group,), _ = play("Copied", method := Plugin("fork", {"replays": replays}))
        pins = [[int(turn.message["content"]) for turn in episode.turns] for episode in group.episodes]
        exact = np.array([[exact_value(row[:turn]) for turn in range(4)] for row in pins])
        found = credit_of(group, method)
        errors.append(np.abs(found.advantage - np.diff(exact).ravel()).max())
    assert len(np.unique(exact)) > 3
    assert np.abs(found.parts["value"] - exact[:, :-1].ravel()).max() < 3 * 0.5 / 400**0.5
    assert errors[1] < 0.08 < errors[0]


def test_a_replay_a_snapshot_and_lockstep_give_the_same_branches(play):
    first, *others = (
        play(kind, Plugin("fork"), groups=2, lockstep=lockstep)[0]
        for kind, lockstep in itertools.product(("Replayed", "Copied"), (False, True))
    )
    assert all(len(episode.branches) == 12 for group in first for episode in group.episodes)
    assert others == [first] * 3


def test_a_branch_has_its_action_or_its_observation_replaced(play):
    prompts = []

    async def note(requests):
        prompts.extend(request.prompt for request in requests if request.parent)

    (group,), (stats,) = play("Replayed", Plugin(f"{LOCKS}:Meddler"), before=note)
    episode = group.episodes[0]
    acted, shown = episode.branches
    pin = episode.turns[0].message["content"]
    assert acted.turns[0].observation[0]["content"] == f"Pins: [{pin}, 1]" and acted.reward == int(pin)
    assert shown.turns[0].action == episode.turns[0].action and shown.turns[0].observation[0]["content"] == "Nothing."
    assert shown.turns[1].suffix != episode.turns[1].suffix and len(shown.turns) == 3
    # Kept turns are not sampled again, and the others are sampled in the context that the branch records.
    acted.turns.insert(0, episode.turns[0])
    assert sorted(prompts) == sorted([*acted.contexts()][2:] + [*shown.contexts()][1:])
    assert (stats.counts["branches"], stats.counts["branch_tokens"]) == (2, 3)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("Drifting", "differs from the record in the observation of turn 1"), ("Lock", "it is not replayed")],
)
def test_a_replay_that_differs_or_is_not_safe_is_reported_and_not_used(play, kind, cause):
    (group,), (stats,) = play(kind, method := Plugin("fork", {"replays": 1}))
    assert stats.branch_causes.total() == 8 and all(cause in text for text in stats.branch_causes)
    found = credit_of(group, method)
    for episode in group.episodes:
        episode.branches = [branch for branch in episode.branches if branch.origin["turn"] == 0]
    assert (found.advantage == credit_of(group, method).advantage).all()


def test_a_budget_stops_new_branches_and_cuts_none(play):
    (group,), (stats,) = play("Replayed", Plugin("fork"), budget=20)
    assert 20 <= stats.counts["branch_tokens"] < 20 + 4 * 3
    assert stats.counts["branches"] < stats.counts["asked_branches"] == 48
    assert {branch.end for episode in group.episodes for branch in episode.branches} == {"finished"}
    assert [[branch.origin["turn"] for branch in episode.branches] for episode in group.episodes] == [[1, 2, 0]] * 4


def test_a_label_goes_from_the_sampler_to_the_advantage_and_never_to_the_environment(play):
    def script(request):
        """Only the first episode praises itself."""
        guiding = request.max_tokens == 30
        return f"Progress: {'positive' if '/0/' in request.episode else 'neutral'}" if guiding else "0"

    method = Plugin("self_guide", {"max_tokens": 30, "bounded": False})
    (group,), _ = play("Replayed", method, budget=0, script=script)
    assert {turn.message["content"] for episode in group.episodes for turn in episode.turns} == {"0"}
    (methods := CreditPipeline.build({"own": method})).begin(60, 100)
    found = methods.credit(group, methods.probes(group), (), ())
    assert found.advantage == pytest.approx(np.repeat([1.5, -0.5, -0.5, -0.5], 3), abs=1e-3)


def test_one_groups_branches_hold_up_no_other_group(play):
    sampled, others_done = [], asyncio.Event()

    async def stall(requests):
        (request,) = requests
        if request.episode.startswith("1/"):
            sampled.append(request)
            if len(sampled) == 4 * 3 + 4 * (3 + 2 + 1):
                others_done.set()
        elif request.parent:
            await others_done.wait()

    _, group_stats = play("Replayed", Plugin("fork", {"replays": 1}), groups=2, before=stall)
    assert [stats.counts["branches"] for stats in group_stats] == [12, 12]
