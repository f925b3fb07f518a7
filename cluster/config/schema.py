"""Defines the keys of a recipe. A section that belongs to one component is defined beside that component."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from counterturn.actors.llm.roles import Role
from counterturn.cluster.config.destinations import require_experiment, require_s3_url
from counterturn.credit.combine import CreditPipeline
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.window import Window
from counterturn.envs.data.splits import EVAL_PART
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.options.learner import LearnerSection
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.options.model import ModelOptions, ScratchOptions


def _at_least(options: object, section: str, **bounds: float) -> None:
    for key, bound in bounds.items():
        value = getattr(options, key)
        require(value is None or value >= bound, f"{section}{key} must be at least {bound}, and is {value}.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The `[sampling]` section, which sets how the policy samples during training.

    The keys after `max_tokens` exist so that a setting copied from a model card is refused with the reason.
    """

    temperature: float = 1.0
    """The sampling temperature, at least 0.01. The learner applies it to its log-probabilities too."""
    max_tokens: int = 512
    """The most tokens in one action. An action that is cut off there is still executed and trained on."""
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
    """The `[rollout]` section, which sets the batch size, the rollout actors and the limits on episodes."""

    engine: Literal["embedded", "vllm"] = "embedded"
    """The inference engine that samples actions. `embedded` runs on transformers."""
    groups: int = 16
    """The number of groups in each step's batch. A group is the episodes of one task."""
    group_size: int = 8
    """The number of episodes (trajectories) in each group."""
    replicas: int = 1
    """The number of inference replicas, each of which holds a copy of the policy."""
    tensor_parallel: int = 1
    """The number of GPUs for each vLLM replica (tensor parallelism)."""
    share_gpu: bool | None = None
    """Colocation: the learner and the replica take turns on one GPU, so training is synchronous. It needs one learner
    rank and one replica. By default it is on where there is only one GPU.
    """
    gpu_memory: float | None = None
    """The share of each GPU that vLLM takes for weights and KV cache: by default 0.85, or 0.4 when colocated."""
    workers: int = 1
    """The number of rollout workers, the processes that run groups and render and tokenise their turns."""
    sandboxes: int = 1
    """The number of processes that hold the environment's instances."""
    max_lag: int = 1
    """The staleness bound: how many versions an episode's weights may be behind the learner's. With 0, training is
    synchronous, on-policy and exactly repeatable. Above 0 it is asynchronous: each step trains on the first groups that
    finish, waits for a group only when it would otherwise pass the bound, and drops none.
    """
    max_turns: int = 50
    """The most turns in an episode. An episode that reaches the limit is `truncated`."""
    max_context: int | None = None
    """The most tokens in a context, by default the model's limit. An episode that reaches it is `truncated`, or
    `failed` if its first prompt does.
    """
    max_queue_bytes: int = 2**30
    """Rollouts run ahead of the learner only as far as their episodes fit in this many bytes."""
    max_failed_share: float = 0.5
    """A batch with a greater share of failed episodes stops the run. A smaller one gives a warning."""
    max_forfeited_share: float = 0.9
    """The run stops if a greater share of recent episodes is forfeited with the same exception. 1 never stops it."""
    step_deadline: float = 300.0
    """The timeout in seconds for one `reset` or `step` of the environment. After it the episode is `forfeited`, or
    `failed` if it was waiting for a helper LLM or in a built-in environment's queue.
    """
    recycle: int = 20_000
    """A sandbox is replaced by a fresh process after this many episodes. 0 never replaces it."""
    history_turns: int | None = None
    """The policy sees the prompt and only this many of the latest turns. By default it sees all of them."""
    history_tokens: int | None = None
    """The oldest turns are left out until the context fits in this many tokens. The prompt and the last turn always
    stay.
    """
    branch_tokens: int = 100_000
    """The most tokens that the branches (forked rollouts) of one group may sample in all."""
    frozen_replicas: int = 1
    """The number of replicas of the frozen policy, if a method requires one. Each takes as many GPUs as a replica."""
    frozen_every: int = 10
    """The frozen policy is refreshed from the current one after this many steps."""
    scorers: int = 1
    """The number of actors that run the scorers which do not learn, if a method has any."""
    scorer_gpus: float = 0.0
    """The share of a GPU that each actor with scorers takes. With 0 they use the CPU."""
    resample: int = 0
    """Dynamic sampling: the most rounds in a step in which groups whose advantages are all zero are replaced by new
    ones. 0 turns it off.
    """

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
        """Returns the limits on the history that the policy sees."""
        return Window(self.history_turns, self.history_tokens)


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The `[eval]` section, which sets when and how the policy is evaluated on held-out tasks."""

    every: int = 20
    """The number of steps between evaluations. A run also evaluates before its first step and after its last. 0 turns
    all of these off.
    """
    episodes: int | None = None
    """The number of episodes in an evaluation: by default 512, or as many as the run trains on if that is fewer."""
    attempts: int = 1
    """The number of episodes of each task, which count toward `eval.episodes`. Above 1, the result has `pass^k` and
    `pass@k`.
    """
    split: Split = "test"
    """The split to evaluate on. Training refuses one that shares a task with `env.split`."""
    data: Path | None = None
    """A separate file, folder or Hub data set of held-out tasks, which the environment reads in place of `env.data`."""
    temperature: float = 1.0
    """The sampling temperature in evaluation. 0 is greedy decoding."""
    top_k: int = 0
    """Evaluation samples among this many of the likeliest tokens. 0 keeps all of them."""
    top_p: float = 1.0
    """Evaluation samples among the likeliest tokens that make up this probability (nucleus sampling)."""
    max_tokens: int | None = None
    """The most tokens in one action, by default `sampling.max_tokens`."""

    def __post_init__(self) -> None:
        _at_least(self, "eval.", every=0, episodes=0, attempts=1, temperature=0, top_k=0, max_tokens=1)
        require(0 < self.top_p <= 1, "eval.top_p must be above 0 and at most 1.")


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """The `[checkpoint]` section, which sets when checkpoints are saved, how many are kept, and where they go."""

    every: int = 20
    """The number of steps between checkpoints. The last step, and the last before a stop or an error, are always saved;
    0 saves only those.
    """
    keep: int = 1
    """The number of newest checkpoints that are kept, in addition to the best one."""
    ignore_files: tuple[str, ...] = ()
    """Patterns of files that may change during a run or before a resume, such as an environment's `cache.json`."""
    mirror: str = ""
    """A place in S3-compatible storage, as `s3://BUCKET/PREFIX`, to which the run is copied at each checkpoint. The
    same command resumes from there on an empty disk.
    """
    mirror_wait: float = 120.0
    """When the run ends or stops, it waits for the copy, and gives up after this many seconds without progress."""

    def __post_init__(self) -> None:
        _at_least(self, "checkpoint.", every=0, keep=1, mirror_wait=0)
        require_s3_url("checkpoint.mirror", self.mirror)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """The `[cluster]` section, which sets what actors reserve and when they are restarted."""

    wait: float = 0.0
    """The seconds to wait for an autoscaler. With 0, a plan that is larger than the cluster is refused."""
    cpus: float = 0.1
    """The CPU cores that each actor reserves. The default fits any trial run. Set 1 for a real run."""
    sandbox_cpus: float | None = None
    """The CPU cores that each sandbox reserves, by default `cluster.cpus`."""
    patience: float = 60.0
    """The seconds for which a replica may be unresponsive, or an actor may stay in a collective whose peer has died,
    before it is restarted. A weight sync that stalls is given five times as long.
    """
    max_restarts: int = 5
    """The most deaths or failed starts in a row, with no progress between them, for one actor or the learner."""

    def __post_init__(self) -> None:
        _at_least(self, "cluster.", wait=0, cpus=0.001, sandbox_cpus=0.001, patience=1, max_restarts=0)


@dataclass(frozen=True, kw_only=True)
class MetricsOptions:
    """The `[metrics]` section, which sets where metrics go besides the run's folder."""

    port: int = 0
    """The port of Prometheus's `/metrics`. 0 takes a free one, which the run prints."""
    host: str = "127.0.0.1"
    """The address on which `/metrics` listens."""
    wandb: str = ""
    """The Weights & Biases project to log to, as `PROJECT` or `ENTITY/PROJECT`."""
    tensorboard: bool = False
    """Whether to write TensorBoard's event files, to `tensorboard/` in the run's folder."""
    mlflow: str = ""
    """The MLflow experiment to log to, on the server that the variable `MLFLOW_TRACKING_URI` names."""

    def __post_init__(self) -> None:
        require_experiment("metrics.mlflow", self.mlflow)
        require(0 <= self.port < 2**16, "metrics.port must be between 0 and 65535.")


@dataclass(frozen=True, kw_only=True)
class SftOptions:
    """The `[sft]` section, which sets the data and the output of supervised fine-tuning."""

    data: Path | None = None
    """The transcripts to train on: a file, or the train split of a folder or a Hub data set. By default the
    environment's demonstrator generates the episodes.
    """
    scratch: ScratchOptions | None = None
    save_dtype: Literal["float32", "bfloat16"] = "float32"
    """The data type of the saved weights."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys that are the same whatever the environment and the methods."""

    seed: int = 0
    """The seed for the order of tasks and for all sampling."""
    steps: int = 100
    """The number of training steps, each on one batch."""
    schedule_steps: int | None = None
    """The number of steps that schedules span, such as the learning rate's. By default it is the `steps` that the run
    began with.
    """
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to compute on. `auto` takes GPUs where there are any."""
    deadline: float = 3600.0
    """The timeout in seconds for any one wait, such as for a start-up, a batch or a step."""
    model: ModelOptions = field(default_factory=ModelOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    loss: LossOptions = field(default_factory=LossOptions)
    learner: LearnerSection = field(default_factory=LearnerSection)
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
    """One environment of a mixture, with its sampling weight."""

    plugin: Plugin
    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """A parsed and validated recipe: the settings, with the environments, credit methods and helper LLMs."""

    env: Plugin
    """The environment. Its name is empty if the recipe has none."""
    split: Split
    """The split to train on, from the key `env.split`."""
    methods: dict[str, Plugin]
    """The credit methods, by the name of each one's section."""
    parts: dict[str, Part]
    """The environments of a mixture, by name. It is empty if there is only one environment."""
    roles: dict[str, Role]
    """The helper LLMs, by their section, such as `llm.user` or `eval.llm.user`."""

    @property
    def credit_pipeline(self) -> CreditPipeline:
        """Builds the pipeline of the recipe's credit methods."""
        return CreditPipeline.build(self.methods)

    @property
    def environments(self) -> dict[str, Part]:
        """Returns a mixture's parts, or else the one environment under an empty name.

        With `eval.data`, the result also has a copy of the environment that reads it, under `EVAL_PART`.
        """
        if self.eval.data is None:
            return self.parts or {"": Part(self.env)}
        data = str(self.eval.data) if isinstance(self.env.options["data"], str) else self.eval.data
        held_out = replace(self.env, options=self.env.options | {"data": data})
        return {"": Part(self.env), EVAL_PART: Part(held_out, weight=0)}

    def schedule_length(self, step: int) -> int:
        """Returns the `steps` that schedules are given at `step`. Past their span, every step counts as the last."""
        return max(step, self.schedule_steps or self.steps)

    def for_evaluation(self) -> "Recipe":
        """Returns the recipe without the roles that `eval.llm` replaces, so that none of them is started."""
        return replace(self, roles={key: role for key, role in self.roles.items() if f"eval.{key}" not in self.roles})
