"""Sends the learner's weights to the replicas, and checks that they then compute what the learner does."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from counterturn.actors.broadcast import Manifest
from counterturn.actors.engine import Reply, Request
from counterturn.cluster.plan import Plan
from counterturn.cluster.pools import Pools
from counterturn.cluster.ranks import Ranks
from counterturn.cluster.runtime import Runtime
from counterturn.envs.errors import RunError
from counterturn.learner.losses import token_kl
from counterturn.learner.tree import Text

# The prompt is random tokens, after which a policy is unsure, so that its log-probabilities follow its weights.
# It is longer than a block of vLLM's prefix cache and always the same, so that a stale cache would be hit.
PROMPT_TOKENS, REPLY_TOKENS = 160, 8
TOLERANCES = {torch.float32: (2e-4, 1e-2), torch.bfloat16: (0.25, 1.0)}
"""The least and the greatest tolerance. Between them, it is `NOISE_FACTOR` times the gap before the first step."""
NOISE_FACTOR = 10


@dataclass(frozen=True)
class Agreement:
    gap: float
    """The largest difference between a replica's and the learner's log-probabilities."""
    kl_sum: float
    tokens: int
    sync_seconds: float
    check_seconds: float


class Publisher:
    def __init__(self, plan: Plan, runtime: Runtime, ranks: Ranks, pools: Pools, manifest: Manifest) -> None:
        self._plan, self._runtime, self._manifest = plan, runtime, manifest
        self._ranks, self._replicas = ranks, pools.replicas
        self._least, self._tolerance = TOLERANCES[plan.recipe.model.compute_dtype(plan.placement.device)]
        length = min(PROMPT_TOKENS, plan.max_context // 2)
        self._prompt: list[int] = np.random.default_rng(0).integers(plan.vocabulary, size=length).tolist()

    async def connect(self, version: int) -> Agreement:
        """Forms the broadcast group, publishes the first weights and calibrates the tolerance."""
        placement = self._plan.placement
        rendezvous = self._ranks.rendezvous(1 + len(self._replicas) * placement.receivers)
        joins = [own.join.remote(rendezvous, 1 + i * placement.receivers) for i, own in enumerate(self._replicas)]
        joins.append(self._ranks.actors[0].join.remote(rendezvous, placement.transport))
        await self._runtime.wait("Forming the weight broadcast", joins)
        agreement = await self.publish(version)
        self._tolerance = min(self._tolerance, max(self._least, NOISE_FACTOR * agreement.gap))
        return agreement

    async def publish(self, version: int) -> Agreement:
        began = time.perf_counter()
        receives = (replica.receive.remote(self._manifest, version) for replica in self._replicas)
        sent, *held = await self._runtime.wait("Sending weights", [self._ranks.call("send", self._manifest), *receives])
        for replica, checksum in enumerate(held):
            if checksum != sent:
                raise RunError(
                    f"Replica {replica} does not hold the weights of version {version}: their checksum is {checksum}, "
                    f"and the learner's is {sent}. Its engine skipped or changed some, as happens with tied, renamed "
                    "or fused weights."
                )
        synced = time.perf_counter()
        learner, sampler = await self._compare(version)
        kl = float(token_kl(learner, sampler).sum())
        gap = float((learner - sampler).abs().max())
        return Agreement(gap, kl, len(learner), synced - began, time.perf_counter() - synced)

    async def _compare(self, version: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each replica samples as it does for an episode, and the learner scores the same tokens."""
        request = Request(
            episode="self-check",
            prompt=self._prompt,
            max_tokens=min(REPLY_TOKENS, len(self._prompt)),
            stops=(),
            seed=version,
            temperature=self._plan.recipe.sampling.temperature,
        )
        calls = (replica.generate.remote([request]) for replica in self._replicas)
        replies: list[Reply] = [own for (own,) in await self._runtime.wait("The self-check", calls)]
        scores = await self._ranks.call("score", [Text.of(self._prompt, reply.ids) for reply in replies])
        for replica, (reply, learner) in enumerate(zip(replies, scores, strict=True)):
            gap = np.abs(np.subtract(learner, reply.logprobs)).max()
            if not gap <= self._tolerance:
                raise RunError(
                    f"Replica {replica} and the learner disagree at version {version}: their log-probabilities of "
                    f"the same tokens differ by {gap:.2g}, and the tolerance is {self._tolerance:.2g}. The checksums "
                    "of their weights match, so the engine is using a stale prefix cache, a stale or misplaced copy of "
                    "a weight, or other sampling settings."
                )
        sampler = [value for reply in replies for value in reply.logprobs]
        return torch.tensor([value for own in scores for value in own]), torch.tensor(sampler)
