"""Defines the request for a group, which the driver sends to a rollout worker."""

from dataclasses import dataclass

from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.envs.core.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
    """Names a group to play: its task, its seeds and its number of episodes."""

    id: int
    task: int
    seed: int
    """The seed of the environment's `reset`, which all episodes of the group share."""
    sampling_seed: int
    size: int
    part: str = ""
    first: int = 0
    """In a mixture, `part` is the task's environment, and `first` is the run's number of that environment's task 0."""
    isolated: bool = False
    """Whether each of its episodes gets a process of its own."""

    def context(self, index: int, evaluating: bool = False) -> EpisodeContext:
        """Returns what a sandbox needs to start the episode or branch with this index."""
        return EpisodeContext(self.part, derive_seed("llm", self.sampling_seed, index), evaluating, self.isolated)
