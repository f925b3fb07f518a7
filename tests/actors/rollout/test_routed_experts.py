"""The experts that an engine reports, on their way from its replies to the learner's passes."""

import asyncio

import pytest

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.credit.core.records import Guidance
from counterturn.envs import Episode, Group
from counterturn.envs.core.errors import RunError
from counterturn.envs.core.window import Window
from counterturn.envs.data.store import read_episodes, write_episodes
from counterturn.learner.training.group_batch import GroupBatch, attach_routes
from counterturn.learner.training.routes import replaying_pass

from support.experts import grpo, planted_routes
from support.learning import load_chat, user


def played(chat, spare_rows=0, parent="", trained=False, **limits):
    """Returns a group of one episode of four turns, and how many tokens' experts the engine reported."""
    reported = []

    async def generate(request):
        ids, routes = [70, 71, 70 + len(reported), chat.stops[0]], None
        if request.routes_from is not None:
            routes = planted_routes(request.prompt + ids)[request.routes_from : -1 - spare_rows]
            reported.append(len(routes))
        return GenerationOutput(ids=ids, logprobs=[-1.0] * 4, first_version=0, last_version=0, routed_experts=routes)

    async def run_in_thread(function, *arguments, short):
        return function(*arguments)

    params = RolloutParams(max_tokens=4, max_turns=4, max_context=1000, **{"routes": True} | limits)
    names = {"name": "", "parent": parent, "trained": trained, "seed": 0, "seconds": []}
    agent = PolicyAgent(
        chat=chat, params=params, rerender=False, generate=generate, run_in_thread=run_in_thread, **names
    )
    episode = Episode(prompt=[user("hello world")])
    for _ in range(4):
        episode.turns.append(asyncio.run(agent(episode)))
        episode.turns[-1].observation = [user("No.")]
    return Group(episodes=[episode]), sum(reported)


@pytest.mark.parametrize("limits", [{}, {"guidance": Guidance(cue="Yes.", then="hello")}, {"window": Window(turns=1)}])
def test_each_token_reaches_the_learner_with_its_experts(tiny, limits):
    chat = load_chat(tiny)
    group, reported = played(chat, **limits)
    batch = GroupBatch(Group.unpack(group.pack()), chat, grpo())
    attach_routes([batch])
    assert (len(batch.sequences) > 1) == ("window" in limits)
    for sequence in batch.sequences:
        assert (replaying_pass([sequence]).routes == planted_routes(sequence.ids)[:-1]).all()
    assert reported < batch.size + len(batch.sequences)  # Only a token at which the context forks comes twice.
    assert sum(len(turn.routes) for turn in batch.turns) <= reported * 4 + 128 * 4  # A byte an expert, and headers.


def test_untrained_branches_and_stored_episodes_have_no_routes_and_a_short_record_is_refused(tiny, tmp_path):
    chat = load_chat(tiny)
    assert played(chat, parent="0/1")[1] == 0
    assert played(chat, parent="0/1", trained=True)[1] == played(chat)[1]
    assert played(chat, routes=False)[1] == 0
    group = played(chat)[0]
    group.episodes[0].branches = played(chat)[0].episodes
    write_episodes(tmp_path / "step.parquet", 1, [(group, [[]])])
    ((stored, _),) = read_episodes(tmp_path / "step.parquet")
    for episode in (stored.episodes[0], stored.episodes[0].branches[0]):
        assert [turn.routes for turn in episode.turns] == [b""] * 4
    with pytest.raises(RunError, match="The engine reported the experts of"):
        played(chat, spare_rows=1)
