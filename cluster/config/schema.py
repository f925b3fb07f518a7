"""The keys of a recipe. Sections that belong to one component are defined beside it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from counterturn.actors.llm.roles import Role
from counterturn.credit.combine import CreditPipeline
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.window import Window
from counterturn.envs.data.splits import EVAL_PART
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.losses.policy import LossOptions
from counterturn.learner.model.loading import ModelOptions
from counterturn.learner.model.scratch import ScratchOptions
from counterturn.learner.training.step import LearnerOptions


def _at_least(options: object, section: str, **bounds: float) -> None:
    for key, bound in bounds.items():
        value = getattr(options, key)
        require(value is None or value >= bound, f"{section}{key} must be at least {bound}, and is {value}.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The keys after `max_tokens` exist so that a setting copied from a model card is refused with the reason."""

    temperature: float = 1.0
    """At least 0.01. The learner applies it too."""
    max_tokens: int = 512
    """Of one action. An action that is cut there is still played and trained."""
    top_k: int = 0
    """Any other value is refused."""
    top_p: float = 1.0
    """Any other value is refused."""
    min_p: float = 0.0
    """Any other value is refused."""
    presence_penalty: float = 0.0
    """Any other value is refused."""
    frequency_penalty: float = 0.0
    """Any other value is refused."""
    repetition_penalty: float = 1.0
    """Any other value is refused."""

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
    """What samples the actions. `embedded` runs on transformers."""
    groups: int = 16
    """Tasks in a step."""
    group_size: int = 8
    """Episodes of each task."""
    replicas: int = 1
    """Copies of the policy that sample."""
    tensor_parallel: int = 1
    """GPUs of each vLLM replica."""
    share_gpu: bool | None = None
    """Learner and replica take turns on one GPU. It needs one of each. By default on where there is one GPU."""
    gpu_memory: float | None = None
    """vLLM's share of each GPU, for its weights and cache: by default 0.85, or 0.4 of a shared one."""
    workers: int = 1
    """Processes that play groups, and render and tokenise their turns."""
    sandboxes: int = 1
    """Processes that hold the environment's instances."""
    max_lag: int = 1
    """How many versions behind the learner an episode's weights may be. 0 is synchronous."""
    max_turns: int = 50
    """An episode that reaches so many is `truncated`."""
    max_context: int | None = None
    """Tokens: by default the model's. An episode that reaches it is `truncated`, or `failed` at its first prompt."""
    max_queue_bytes: int = 2**30
    """Batches are played ahead only as far as they fit in this."""
    max_failed_share: float = 0.5
    """A batch with a greater share of failed episodes stops the run. A smaller one gives a warning."""
    max_forfeited_share: float = 0.9
    """The run stops if a greater share of recent episodes is forfeited with the same exception. 1 never stops it."""
    step_deadline: float = 300.0
    """Seconds for one `reset` or `step`. After that the episode is `forfeited`, or `failed` if it was waiting."""
    recycle: int = 20_000
    """Episodes after which a sandbox gives way to a fresh process. 0 keeps it."""
    history_turns: int | None = None
    """The policy sees the prompt and only so many of the last turns. By default it sees all."""
    history_tokens: int | None = None
    """The oldest turns are left out until a context fits in so many. The prompt and the last turn always stay."""
    branch_tokens: int = 100_000
    """Tokens that a group's branches may sample."""
    frozen_replicas: int = 1
    """Copies of the frozen policy, where a method requires it. Each takes as many GPUs as a replica."""
    frozen_every: int = 10
    """Steps after which the frozen policy becomes the current one."""
    scorers: int = 1
    """Actors that run the scorers which do not learn, where a method has any."""
    scorer_gpus: float = 0.0
    """The share of a GPU that each actor with scorers takes. With 0 they use the CPU."""
    resample: int = 0
    """How often in a step the groups whose advantages are all zero are replaced."""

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
            max_forfeited_share=0,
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
    """Steps. A run also evaluates before its first step and after its last. 0 turns all that off."""
    episodes: int | None = None
    """By default 512, or in a run that trains on fewer episodes, that number."""
    attempts: int = 1
    """Episodes of each task, which count toward `eval.episodes`. Above 1, the result has `pass^k` and `pass@k`."""
    split: Split = "test"
    """Training refuses one that shares a task with `env.split`."""
    data: Path | None = None
    """A separate file or folder of held-out tasks, which the environment reads in place of `env.data`."""
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int = 0
    """Samples among so many of the likeliest tokens. 0 is all."""
    top_p: float = 1.0
    """Samples among the likeliest tokens that make up this probability."""
    max_tokens: int | None = None
    """Of one action: by default `sampling.max_tokens`."""

    def __post_init__(self) -> None:
        _at_least(self, "eval.", every=0, episodes=0, attempts=1, temperature=0, top_k=0, max_tokens=1)
        require(0 < self.top_p <= 1, "eval.top_p must be above 0 and at most 1.")


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    every: int = 20
    """Steps. The last step, and the last before a stop or an error, are always saved; 0 saves only those."""
    keep: int = 1
    """How many of the newest are kept, beside the best."""
    ignore_files: tuple[str, ...] = ()
    """Patterns of files that may change during a run or before a resume, such as an environment's `cache.json`."""

    def __post_init__(self) -> None:
        _at_least(self, "checkpoint.", every=0, keep=1)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    wait: float = 0.0
    """Seconds to wait for an autoscaler. With 0, a plan that is larger than the cluster is refused."""
    cpus: float = 0.1
    """Cores that each actor reserves. The default fits any trial. Set 1 for a real run."""
    sandbox_cpus: float | None = None
    """Cores that each sandbox reserves: by default `cluster.cpus`."""
    patience: float = 60.0
    """Seconds that a replica may be silent, or a survivor of a death stay in a collective, before it is restarted."""
    max_restarts: int = 5
    """Deaths or failed starts in a row, with no progress between them, that one actor or the learner may have."""

    def __post_init__(self) -> None:
        _at_least(self, "cluster.", wait=0, cpus=0.001, sandbox_cpus=0.001, patience=1, max_restarts=0)


@dataclass(frozen=True, kw_only=True)
class MetricsOptions:
    port: int = 0
    """Of `/metrics`. 0 takes a free one, which the run prints."""
    host: str = "127.0.0.1"
    """The address on which `/metrics` listens."""
    wandb: str = ""
    """A project of Weights & Biases, as `PROJECT` or `ENTITY/PROJECT`."""

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, "metrics.port must be between 0 and 65535.")


@dataclass(frozen=True, kw_only=True)
class SftOptions:
    data: Path | None = None
    """Transcripts: a file, or a folder's train split. Without one, the environment's demonstrator plays."""
    scratch: ScratchOptions | None = None
    save_dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the saved weights."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys that are the same whatever the environment and the methods."""

    seed: int = 0
    """Decides the order of tasks and all sampling."""
    steps: int = 100
    """Batches to train on."""
    schedule_steps: int | None = None
    """The steps that schedules span, such as the learning rate's. By default the `steps` that the run began with."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where there are any."""
    deadline: float = 3600.0
    """Seconds that any one wait may take, such as a start-up, a batch or a step."""
    model: ModelOptions = field(default_factory=ModelOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    loss: LossOptions = field(default_factory=LossOptions)
    learner: LearnerOptions = field(default_factory=LearnerOptions)
    eval: EvalOptions = field(default_factory=EvalOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    metrics: MetricsOptions = field(default_factory=MetricsOptions)
    sft: SftOptions = field(default_factory=SftOptions)

    def __post_init__(self) -> None:
        _at_least(self, "", steps=1, deadline=1, schedule_steps=1)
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
    def credit_pipeline(self) -> CreditPipeline:
        return CreditPipeline.build(self.methods)

    @property
    def environments(self) -> dict[str, Part]:
        """A mixture's parts, or the one environment under an empty name, and its copy that reads `eval.data`."""
        if self.eval.data is None:
            return self.parts or {"": Part(self.env)}
        data = str(self.eval.data) if isinstance(self.env.options["data"], str) else self.eval.data
        held_out = replace(self.env, options=self.env.options | {"data": data})
        return {"": Part(self.env), EVAL_PART: Part(held_out, weight=0)}

    def schedule_length(self, step: int) -> int:
        """Returns the `steps` that schedules are given at `step`. Past their span, every step counts as the last."""
        return max(step, self.schedule_steps or self.steps)

    def for_evaluation(self) -> "Recipe":
        """Without the roles that evaluation replaces, so that none of them is started."""
        return replace(self, roles={key: own for key, own in self.roles.items() if f"eval.{key}" not in self.roles})
