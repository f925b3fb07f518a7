"""One conversation through each API, from an agent's own process to the tokens that an episode records."""

import asyncio
from pathlib import Path

import pytest

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.episode import play_episode
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.actors.rpc.callers import call_directly
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.scratch import fit_tokenizer

from support import conversations
from support.agent_hosting import hosted
from support.conversations import TURNS
from support.models import CORPUS
from support.templates import CALLING

pytestmark = pytest.mark.slow

NAMES = ["chat", "previous", "messages"]
TEXTS = ['<think>Hm.</think> <tool_call>{"name":"look_up",  "arguments":{"word":"cat"}}</tool_call>', " Done. ", "Yes."]
"""They are not spaced as the template would, so a context that is rendered afresh differs."""


async def episode_of(task, sandbox, chat, turns):
    texts = iter(TEXTS)

    async def generate(request):
        ids = [*chat.encode(next(texts)), chat.stops[0]]
        return GenerationOutput(ids=ids, logprobs=[0.0] * len(ids), first_version=0, last_version=0)

    async def aside(function, *arguments, short):
        return function(*arguments)

    params = RolloutParams(max_tokens=500, max_turns=turns, max_context=9000)
    player = PolicyAgent(
        chat=chat, params=params, rerender=False, name="", seed=0, generate=generate, run_in_thread=aside, seconds=[]
    )
    return await play_episode(
        "", task, 0, EpisodeContext(), player, lambda call: call_directly(sandbox.run, call), turns
    )


def test_every_api_records_the_same_tokens_and_a_limit_truncates_its_episode(tmp_path):
    tokenizer = fit_tokenizer(CORPUS, 320)
    tokenizer.chat_template = CALLING
    chat = Chat(tokenizer)
    tasks = [{"name": name} for name in NAMES]

    async def run():
        async with hosted(tmp_path, tasks, function=Path(f"{conversations.__file__}:converse")) as play:
            return [
                [await episode_of(task, play.sandbox, chat, turns) for task in range(len(tasks))]
                for turns in (TURNS, 1)
            ]

    whole, limited = asyncio.run(run())
    assert [episode.end for episode in whole + limited] == ["finished"] * len(NAMES) + ["truncated"] * len(NAMES)
    first, *others = (list(episode.contexts()) for episode in whole)
    assert all(contexts == first for contexts in others)
    assert f"{TEXTS[0]}<|end|>\n<|tool|>\ntac<|end|>\n<|assistant|>\n{TEXTS[1]}" in tokenizer.decode(first[-1])
