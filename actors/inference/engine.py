"""The interface of an inference engine, which takes token ids, returns token ids, and loads new weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from counterturn.actors.weight_sync.broadcast import Manifest, Rendezvous, Transport
from counterturn.envs.core.images import Images
from counterturn.learner.model.lora import Lora

SELF_CHECK = "self-check"
"""The self-check's requests carry this in place of an episode's name."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The settings from which either kind of engine is built."""

    path: str
    device: str
    """`cpu` or `cuda`."""
    dtype: torch.dtype
    max_context: int
    """No request's prompt and reply together are longer."""
    threads: int
    """How many CPU threads the engine may compute on."""
    transport: Transport = "gloo"
    lora: Lora | None = None
    """If it is set, a weight sync brings the adapter alone."""
    max_lag: int = 0
    """The staleness bound, which is how many weight syncs a request may outlast."""
    tensor_parallel: int = 1
    gpu_memory: float = 0.85
    """The share of each GPU that vLLM takes for its weights and KV cache."""
    sleeps: bool = False
    """Whether the engine is colocated with the learner, and so will be asked to `sleep`."""
    patience: float | None = None
    """Seconds after which an engine's own process that does not answer is killed. None never kills it."""
    images: Mapping[str, Any] = field(default_factory=dict)
    """Settings of the image processor."""
    routed_experts: bool = True
    """Whether requests may ask which experts each token was routed to. An engine that cannot tell ignores it."""
    grammars: bool = False
    """Whether requests may have a grammar, for which vLLM must load the model's tokenizer."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A prompt, and the settings with which to sample one reply to it."""

    episode: str
    """The episode's name. It is the embedded engine's key for prefix caching, since a turn tends to extend the last."""
    parent: str = ""
    """For a branch, this names the episode that it forks from, whose cached prefix its first turn can use."""
    prompt: list[int]
    """Token ids. An image's placeholders are replaced by negative ids that identify the image."""
    images: Images = field(default_factory=dict, repr=False)
    max_tokens: int
    stops: tuple[int, ...]
    """The only ids that end the reply."""
    seed: int
    temperature: float = 1.0
    """A temperature of 0 is greedy decoding."""
    top_k: int = 0
    top_p: float = 1.0
    top_logprobs: int = 0
    """How many of the likeliest tokens at each position the reply is to name."""
    routes_from: int | None = None
    """The position in the prompt from which on the reply is to name each token's experts. None asks for none."""
    forced: Sequence[int] = ()
    """If they are given, nothing is sampled: the reply is these `max_tokens` ids, with their log-probabilities."""
    grammar: str = field(default="", repr=False)
    """If there is one, each token is sampled among those that it allows. `Grammars.of` builds and checks it."""
    mergeable: bool = False
    """Whether the embedded engine may batch it with the requests of other calls, as vLLM always does.

    Rounding then depends on timing, so rollouts in lockstep and the self-check leave it off.
    """

    @property
    def group(self) -> str:
        """Returns the episode's name up to its first slash, which is the same for all episodes of a group."""
        return self.episode.partition("/")[0]

    @property
    def sampling_settings(self) -> tuple[float, ...]:
        """Returns the settings that all requests in one batch of the embedded engine must share."""
        return self.temperature, self.top_k, self.top_p, self.top_logprobs, bool(self.forced)


@dataclass(frozen=True, kw_only=True)
class GenerationOutput:
    """One reply, with its log-probabilities and the versions of the policy that sampled it."""

    ids: list[int]
    """They include the stop token, if one was sampled."""
    logprobs: list[float]
    """Each is under the distribution that its id was really sampled from, after the grammar and the other settings."""
    first_version: int
    last_version: int
    """It differs from `first_version` where a weight sync came in the middle of the reply."""
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    cached_tokens: int = 0
    """How many tokens of the prompt the engine took from its prefix cache."""
    routed_experts: NDArray[Any] | None = field(default=None, compare=False, repr=False)
    """[tokens, layers, experts per token]: the experts of each token of the prompt and the reply, in vLLM's form.

    The rows run from the request's `routes_from` to the last token but one, since the last is never an input. A dense
    layer has a column too, which is not read. It is None if none were asked for, or if the engine cannot tell.
    """


def use_threads(count: int) -> None:
    """Sets how many threads torch computes on for the calling thread, whatever another in this process sets later."""
    torch.get_num_threads()  # A thread's first use of torch takes the count that was set last.
    torch.set_num_threads(count)


class Engine(Protocol):
    """Generates from a model whose weights can be replaced.

    It is built from `EngineOptions` inside a running event loop, which its methods never block.
    """

    @property
    def dead(self) -> bool:
        """Tells whether one of the engine's own processes has ended."""

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        """Returns an output for each request, in the same order."""

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        """Joins a weight broadcast, in place of any earlier one."""

    async def receive(self, manifest: Manifest, version: int) -> int:
        """Loads the weights that the learner is broadcasting, and returns the `checksum` of those that it now holds.

        Requests in flight go on. Later ones use nothing that was computed under the old weights. If it
        raises, the weights may be part old and part new, and requests wait for an update that succeeds.
        """

    async def sleep(self) -> None:
        """Frees GPU memory for a colocated learner. No request may be in flight, or come before `wake`."""

    async def wake(self) -> None:
        """Takes back the memory that `sleep` freed."""

    async def close(self) -> None:
        """Stops the engine's threads and processes."""
