"""A game whose effects are known exactly, and a real worker that plays it with scripted policies and scorers."""

import asyncio
import math
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc import registry
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.envs import Environment, Start, Step
from counterturn.envs.core.episode import Group
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.options.model import ModelOptions

CURRENT, FROZEN = 0.6, 0.4
"""The chance that each policy reads the note."""
CAREFUL = {CURRENT: 0.7, FROZEN: 0.9}
"""The chance that it then gives the key that it has seen."""
KEYS = "1234"
LUCK = random.Random(0)


@dataclass
class Vault(Environment):
    """Read the note or the wall, think, and name the key, which is 3."""

    faults: float = 0.0
    """The share of branches that fail."""

    def task_count(self):
        return 100

    def reset(self, task, seed):
        self.turn = 0
        return Start([{"role": "user", "content": "Go."}])

    def step(self, action):
        self.turn += 1
        kind, _, text = action["content"].partition(" ")
        info = {"paraphrase": f"{kind}: {text}"}
        if self.turn == 3:
            return Step(reward=float(text == "3"), done=True, success=text == "3", info=info)
        if self.turn == 1:
            info |= {"evidence": [text], "other_evidence": ["Moss."]}
        shown = {"note": "Key=3", "wall": "Dust here"}.get(text, "Noted.")
        return Step([{"role": "user", "content": shown}], info=info)

    def snapshot(self):
        return self.turn

    def restore(self, snapshot):
        if self.faults and LUCK.random() < self.faults:
            raise OSError("The vault is out of reach.")
        self.turn = snapshot


def chances(text, turn, reads):
    """Returns the chance of each action, for the policy that has seen `text`."""
    if turn < 2:
        return {"READ note": reads, "READ wall": 1 - reads} if turn == 0 else {"THINK hard": 1.0}
    seen, careful = re.search(r"Key=(\d)", text), CAREFUL[reads]
    if not seen:
        return {f"FINAL {key}": 1 / len(KEYS) for key in KEYS}
    return {f"FINAL {seen[1]}": careful, "FINAL 0": 1 - careful}


def value(text, turn):
    """Returns the frozen policy's chance of success before a turn."""
    if turn == 0:
        return FROZEN * value("Key=3", 1) + (1 - FROZEN) * value("", 1)
    return chances(text, 2, FROZEN).get("FINAL 3", 0.0)


def _replica(chat, reads, script):
    def reply(request):
        text = chat.tokenizer.decode(request.prompt)
        options = script or chances(text, len(re.findall("READ|THINK", text)), reads)
        if request.forced:
            action = chat.tokenizer.decode(request.forced)
        else:
            (action,) = random.Random(request.seed).choices(list(options), options.values())
        ids = chat.encode(action)
        logprobs = [math.log(options[action])] + [0.0] * (len(ids) - 1)
        return GenerationOutput(ids=ids, logprobs=logprobs, first_version=0, last_version=0)

    async def generate(requests):
        return list(map(reply, requests))

    return SimpleNamespace(generate=generate)


def play(model, method, groups, scorers=None, *, lockstep=True, game=None, script=None, size=4, **keys):
    """Returns the groups and their statistics. `scorers` are functions of a pair, by their name.

    Another `game` needs a `script`: the chance of each action, at any turn.
    """

    async def score(queries):
        return [[scorers[name.partition(".")[2]](*pair) for pair in pairs] for name, pairs in queries]

    async def run():
        sandbox, worker, scorer = Sandbox(), Worker(), {"0": SimpleNamespace(score=score)}
        await sandbox.start(SandboxOptions({"": game or Plugin(f"{__file__}:Vault", keys)}))
        await worker.start(ModelOptions(path=model), lockstep, {"own": method})
        pools = {"sandboxes": {"0": sandbox}, "scorers": scorer, "learned_scorers": scorer}
        for pool, reads in [("replicas", CURRENT), ("frozen", FROZEN)]:
            pools[pool] = {"0": _replica(worker.chat, reads, script)}
        await worker.use(registry.Endpoints(1, pools))
        params = RolloutParams(max_tokens=20, max_turns=3, max_context=10**5, branch_tokens=10**6)
        played, group_stats = [], []
        for first in range(0, groups, 10):
            numbers = range(first, min(groups, first + 10))
            requests = [GroupRequest(id=number, task=0, seed=0, sampling_seed=number, size=size) for number in numbers]
            stats, *packed = await asyncio.wait_for(worker.play(requests, params, "first"), 300)
            played += map(Group.unpack, packed)
            group_stats += stats
        await sandbox.close()
        return played, group_stats

    def direct(member):
        return SimpleNamespace(call=lambda name, argument: getattr(member, name)(argument))

    with mock.patch.object(registry, "BatchedRpcClient", direct):
        return asyncio.run(run())
