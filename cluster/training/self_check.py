"""Checks, after a weight sync, that each replica computes the same log-probabilities as the learner."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from counterturn.actors.inference.engine import SELF_CHECK, GenerationOutput, GenerationRequest
from counterturn.envs.core.errors import RunError
from counterturn.envs.core.seeds import derive_seed
from counterturn.learner.losses.policy import token_kl
from counterturn.learner.training.routes import with_routes
from counterturn.learner.tree.prefix_tree import TokenSequence

# A prompt is random tokens. A policy is unsure after them, so its log-probabilities are sensitive to its weights.
# The prompt is longer than a block of vLLM's prefix cache.
PROMPT_TOKENS = 160
REPLY_TOKENS = 8
REPEATS = 9
"""How many different prompts the replicas answer at the first check, and when a first reply is out of tolerance."""
TOLERANCES = {torch.float32: (2e-4, 1e-2), torch.bfloat16: (0.2, 0.4)}
"""The least and the greatest tolerance. Between them it is `NOISE_FACTOR` times the gap that the first check finds."""
NOISE_FACTOR = 3
ROUTING_FACTOR = 3
"""How much wider those bounds are for a mixture of experts in bfloat16, unless the learner replays the sampler's
routing. Rounding then decides between nearly tied experts, in some layer of most tokens."""
TOP_LOGPROBS = 8
"""The number of top tokens to request. The temperature shows in how far the last lies below the first."""
MOST_TEMPERATURE_ERROR = 0.15

Sampler = Callable[[list[GenerationRequest]], Awaitable[list[list[GenerationOutput]]]]
"""Sends the requests to every replica, and returns each replica's replies."""
Scorer = Callable[[list[TokenSequence]], Awaitable[list[list[float]]]]
"""Returns the learner's log-probabilities of each text's scored tokens."""


@dataclass(frozen=True)
class Comparison:
    """The sampler's and the learner's log-probabilities of the same tokens, each as [replicas, prompts, positions, 3].

    The last axis holds the sampled token, the sampler's top token, and the last of its `TOP_LOGPROBS` top tokens.
    """

    sampler: NDArray[np.float64]
    learner: NDArray[np.float64]
    cached_tokens: list[int]
    """How many prompt tokens each replica took from its prefix cache."""
    replayed: bool = False
    """Whether the learner sent every token to the experts that the sampler had chosen."""

    def gaps(self) -> NDArray[np.float64]:
        """Returns each replica's gap: the median over its replies of the upper quartile of their absolute differences.

        Rounding now and then moves one token, or one whole reply, very far. A fault moves most tokens of most replies.
        """
        differences = np.abs(self.learner - self.sampler)[..., 0]
        gaps: NDArray[np.float64] = np.median(np.quantile(differences, 0.75, axis=2), axis=1)
        return gaps

    def temperature_errors(self) -> NDArray[np.float64]:
        """Returns by what share each replica's temperature differs from the learner's, as a median over positions.

        A policy that is sure of every token samples the same at any temperature, so `gaps` would not show it.
        """
        sampler, learner = (side[..., 1] - side[..., 2] for side in (self.sampler, self.learner))
        # Where the likeliest tokens are nearly tied, their distance is mostly rounding.
        errors: NDArray[np.float64] = np.median((learner - sampler) / np.maximum(sampler, 1), axis=(1, 2))
        return errors

    def kl(self) -> list[float]:
        """Returns the estimate of the KL divergence between sampler and learner at each sampled token."""
        return token_kl(torch.from_numpy(self.learner), torch.from_numpy(self.sampler))[..., 0].flatten().tolist()


def require_checksum(name: str, version: int, held: int, sent: int) -> None:
    """Stops the run unless a replica holds exactly the weights that the learner sent."""
    if held != sent:
        raise RunError(
            f"{name} does not hold the weights of version {version}: their checksum is {held}, and the learner's is "
            f"{sent}. Its engine skipped or changed some, as happens with tied, renamed or fused weights."
        )


class SelfCheck:
    """Has replicas sample after random prompts, and the learner score the same tokens. It owns the tolerance.

    The first prompt of every check is the same, so a prefix cache that outlived the update is hit, however small the
    update was. Log-probabilities stop a run only if they also disagree after new prompts, with new seeds.
    """

    def __init__(
        self,
        vocabulary: int,
        max_context: int,
        temperature: float,
        dtype: torch.dtype,
        seed: int = 0,
        has_experts: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._length = min(PROMPT_TOKENS, max_context // 2)
        self._temperature = temperature
        self._seed = seed
        # A temperature below 1 magnifies the logits, and their rounding with them.
        self._least, self.tolerance = (bound / min(1.0, temperature) for bound in TOLERANCES[dtype])
        self._calibrated = False
        self._routing_may_widen = has_experts and dtype == torch.bfloat16

    async def run(self, version: int, names: Sequence[str], sample: Sampler, score: Scorer) -> Comparison:
        """Checks one update. Returns the comparison that decided, or raises a `RunError` that names the replica."""
        seed = derive_seed(self._seed, version)
        found = await self._compare([self._request(self._seed, seed)], sample, score)
        for name, cached in zip(names, found.cached_tokens, strict=True):
            if cached:
                raise RunError(
                    f"{name} and the learner disagree at version {version}: its prefix cache is stale. It reused "
                    f"{cached} tokens that it had computed before the weights arrived."
                )
        if self._routing_may_widen and not found.replayed:
            self._least *= ROUTING_FACTOR
            self.tolerance *= ROUTING_FACTOR
            self._routing_may_widen = False
        if self._calibrated and not any(self._disagreements(found)):
            return found

        *seeds, last = (derive_seed(seed, repeat) for repeat in range(REPEATS))
        # The fixed prompt comes last, since the embedded engine caches only the latest prompt of an episode.
        requests = [*(self._request(fresh, fresh) for fresh in seeds), self._request(self._seed, last)]
        found = await self._compare(requests, sample, score)
        for name, disagreement in zip(names, self._disagreements(found), strict=True):
            if disagreement:
                raise RunError(
                    f"{name} and the learner disagree at version {version}, after {REPEATS} different prompts and "
                    f"although the checksums of their weights match: {disagreement}"
                )
        if not self._calibrated:
            self.tolerance = float(np.clip(NOISE_FACTOR * found.gaps().max(), self._least, self.tolerance))
            self._calibrated = True
        return found

    def _disagreements(self, found: Comparison) -> Iterator[str]:
        """Yields for each replica a sentence on what is out of tolerance, or an empty string."""
        for gap, error in zip(found.gaps(), found.temperature_errors(), strict=True):
            if not gap <= self.tolerance:
                yield (
                    f"their log-probabilities of the same tokens typically differ by {gap:.2g}, and the tolerance is "
                    f"{self.tolerance:.2g}. The engine is using a stale or misplaced copy of a weight, or other "
                    "sampling settings."
                )
            elif not abs(error) <= MOST_TEMPERATURE_ERROR:
                yield "their log-probabilities have different scales. The engine is using other sampling settings."
            else:
                yield ""

    def _request(self, prompt_seed: int, seed: int) -> GenerationRequest:
        return GenerationRequest(
            episode=SELF_CHECK,
            prompt=np.random.default_rng(prompt_seed).integers(self._vocabulary, size=self._length).tolist(),
            max_tokens=min(REPLY_TOKENS, self._length),
            stops=(),
            seed=seed,
            temperature=self._temperature,
            top_logprobs=TOP_LOGPROBS,
            routes_from=0,
        )

    async def _compare(self, requests: list[GenerationRequest], sample: Sampler, score: Scorer) -> Comparison:
        """Samples the requests on every replica, and has the learner score the same tokens."""
        replies = await sample(requests)
        texts, sampler = [], []
        for replica_replies in replies:
            for request, reply in zip(requests, replica_replies, strict=True):
                for position, (ids, logprobs) in enumerate(zip(reply.top_ids, reply.top_logprobs, strict=True)):
                    # These texts share their prefixes, so the learner's tree computes each reply once.
                    context = request.prompt + reply.ids[:position]
                    routes = None if reply.routed_experts is None else reply.routed_experts[: len(context)]
                    tokens = (reply.ids[position], ids[0], ids[-1])
                    texts += [with_routes(TokenSequence.of(context, [token]), routes) for token in tokens]
                    sampler += [reply.logprobs[position], logprobs[0], logprobs[-1]]
        shape = (len(replies), len(requests), -1, 3)
        cached = [sum(reply.cached_tokens for reply in replica_replies) for replica_replies in replies]
        replayed = all(reply.routed_experts is not None for replica_replies in replies for reply in replica_replies)
        return Comparison(np.reshape(sampler, shape), np.reshape(await score(texts), shape), cached, replayed)
