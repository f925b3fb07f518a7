"""The keys of a recipe. Sections that belong to one component are defined beside it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from counterturn.actors.roles import Role
from counterturn.credit.combine import Combination
from counterturn.envs.errors import require
from counterturn.envs.plugins import Plugin
from counterturn.envs.protocol import Split
from counterturn.envs.window import Window
from counterturn.learner.losses import PPO
from counterturn.learner.models import ModelOptions
from counterturn.learner.scratch import ScratchOptions
from counterturn.learner.step import LearnerOptions


def _at_least(options: object, section: str, **bounds: float) -> None:
    for key, bound in bounds.items():
        value = getattr(options, key)
        require(value is None or value >= bound, f"{section}{key} must be at least {bound}, and is {value}.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The keys after `max_tokens` exist so that a setting copied from a model card is refused with the reason."""

    temperature: float = 1.0
    max_tokens: int = 512
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        _at_least(self, "sampling.", max_tokens=1)
        # vLLM raises a lower temperature to this one without a word.
        require(self.temperature >= 0.01, "sampling.temperature must be at least 0.01. eval.temperature may be 0.")
        for key in ("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"):
            require(
                getattr(self, key) == getattr(SamplingOptions, key),
                f"sampling.{key}={getattr(self, key)} is refused: the learner does not apply it, so it would train on "
                "other probabilities than the sampler drew from. That mismatch raises entropy and can collapse a run. "
                "Remove the key; sampling.temperature is applied on both sides.",
            )


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    engine: Literal["embedded", "vllm"] = "embedded"
    groups: int = 16
    group_size: int = 8
    replicas: int = 1
    tensor_parallel: int = 1
    share_gpu: bool | None = None
    gpu_memory: float | None = None
    workers: int = 1
    sandboxes: int = 1
    max_lag: int = 1
    max_turns: int = 50
    max_context: int | None = None
    max_queue_bytes: int = 2**30
    max_failed_share: float = 0.5
    step_deadline: float = 300.0
    recycle: int = 20_000
    history_turns: int | None = None
    history_tokens: int | None = None
    branch_tokens: int = 100_000
    frozen_replicas: int = 1
    frozen_every: int = 10
    scorers: int = 1
    scorer_gpus: float = 0.0
    resample: int = 0

    def __post_init__(self) -> None:
        _at_least(
            self, "rollout.", groups=1, group_size=1, replicas=1, workers=1, sandboxes=1, max_turns=1, tensor_parallel=1
        )
        _at_least(
            self,
            "rollout.",
            max_lag=0,
            max_context=8,
            max_queue_bytes=0,
            max_failed_share=0,
            step_deadline=0.001,
            recycle=0,
            resample=0,
        )
        _at_least(self, "rollout.", history_turns=1, history_tokens=1)
        _at_least(self, "rollout.", branch_tokens=1, frozen_replicas=1, frozen_every=1, scorers=1)
        require(0 <= self.scorer_gpus <= 1, "rollout.scorer_gpus is a share of one GPU, from 0 to 1.")
        require(
            self.tensor_parallel == 1 or self.engine == "vllm", "rollout.tensor_parallel needs rollout.engine=vllm."
        )
        require(
            self.gpu_memory is None or 0 < self.gpu_memory <= 1, "rollout.gpu_memory must be above 0 and at most 1."
        )

    @property
    def window(self) -> Window:
        return Window(self.history_turns, self.history_tokens)


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    every: int = 20
    episodes: int | None = None
    attempts: int = 1
    split: Split = "test"
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        _at_least(self, "eval.", every=0, episodes=0, attempts=1, temperature=0, top_k=0, max_tokens=1)
        require(0 < self.top_p <= 1, "eval.top_p must be above 0 and at most 1.")


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    every: int = 20
    keep: int = 1

    def __post_init__(self) -> None:
        _at_least(self, "checkpoint.", every=0, keep=1)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    wait: float = 0.0
    cpus: float = 0.1
    sandbox_cpus: float | None = None
    patience: float = 60.0
    max_restarts: int = 5

    def __post_init__(self) -> None:
        _at_least(self, "cluster.", wait=0, cpus=0.001, sandbox_cpus=0.001, patience=1, max_restarts=0)


@dataclass(frozen=True, kw_only=True)
class MetricsOptions:
    port: int = 0
    host: str = "127.0.0.1"
    wandb: str = ""

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, "metrics.port must be between 0 and 65535.")


@dataclass(frozen=True, kw_only=True)
class SftOptions:
    data: Path | None = None
    scratch: ScratchOptions | None = None
    save_dtype: Literal["float32", "bfloat16"] = "float32"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys that are the same whatever the environment and the methods."""

    seed: int = 0
    steps: int = 100
    device: Literal["auto", "cpu", "cuda"] = "auto"
    deadline: float = 3600.0
    model: ModelOptions = field(default_factory=ModelOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    loss: PPO = field(default_factory=PPO)
    learner: LearnerOptions = field(default_factory=LearnerOptions)
    eval: EvalOptions = field(default_factory=EvalOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    metrics: MetricsOptions = field(default_factory=MetricsOptions)
    sft: SftOptions = field(default_factory=SftOptions)

    def __post_init__(self) -> None:
        _at_least(self, "", steps=1, deadline=1)
        require(
            self.learner.minibatches <= self.rollout.groups,
            f"learner.minibatches={self.learner.minibatches} is more than rollout.groups={self.rollout.groups}.",
        )


@dataclass(frozen=True)
class Part:
    plugin: Plugin
    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    env: Plugin
    """Its name is empty where the recipe has no environment."""
    split: Split
    """The key `env.split`."""
    methods: dict[str, Plugin]
    """By the name of each method's section."""
    parts: dict[str, Part]
    """Of a mixture."""
    roles: dict[str, Role]
    """By their section: `llm.user`, or `eval.llm.user`."""

    @property
    def combination(self) -> Combination:
        return Combination.build(self.methods)

    @property
    def environments(self) -> dict[str, Part]:
        return self.parts or {"": Part(self.env)}
