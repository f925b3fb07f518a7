"""Checks a recipe against its data, its model and the machine or cluster, before anything is started or written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from counterturn.actors.llm.roles import role_groups
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.scorer.cross_encoder import class_of
from counterturn.cluster.config.llm_section import context_of, require_engine, require_models
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.capacity import Capacity, this_machine
from counterturn.cluster.planning.data_record import DataRecord
from counterturn.cluster.planning.env_info import inspect_envs
from counterturn.cluster.planning.hub_data import with_local_files, with_pinned_data
from counterturn.cluster.planning.placement import Placement, place
from counterturn.cluster.planning.task_sampler import MixtureComponent, count
from counterturn.cluster.planning.vocabulary_check import unfamiliar_words
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Start
from counterturn.envs.hosting.plugins import PROMPTS, Plugin
from counterturn.learner.chat.renderer import Chat, TooLong
from counterturn.learner.model.comparison import ForwardPath
from counterturn.learner.model.families import context_length, rotary_switch
from counterturn.learner.model.loading import forward_path, load_config
from counterturn.learner.training.teacher import NO_IMAGES, require_teacher
from counterturn.learner.vision.processor import NOT_A_VLM

EVAL_EPISODES = 512
CONTEXT_WITHOUT_LIMIT = 8192
"""The default of `rollout.max_context` for a model that states no limit."""
SHORTEN = "Shorten the prompt, or raise rollout.max_context if the model allows."
HIGHEST_RATE_BY_WIDTH = 0.1
"""A learning rate times hidden size above this gets a warning. Adam moves a layer's output by about that much."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A recipe that has passed every check, with what was derived from its data, its model and the hardware."""

    recipe: Recipe
    placement: Placement
    on_cluster: bool
    replay_safe: bool
    """Whether every environment may run an episode again, as it must for a lost group to be retried."""
    ranked: frozenset[str]
    """The names of the parts whose rewards come from ranking a whole group."""
    train_tasks: Sequence[MixtureComponent]
    eval_tasks: Sequence[MixtureComponent]
    eval_episodes: int
    """The number of episodes in each evaluation, or 0 if a training run does not evaluate."""
    forward_path: ForwardPath
    max_context: int
    vocabulary: int
    """The number of token ids that both the tokenizer and the model have."""
    prompt_tokens: int
    """The length of the longest of the environments' first prompts."""
    warnings: list[str]
    data: DataRecord = field(default_factory=DataRecord)
    """The digests of the environments' data, which must not change during the run."""
    shown: set[str] = field(default_factory=set)
    """The tracebacks that the run has printed, which it does not print again."""
    resumed: bool = False
    """Whether the run has a checkpoint already, and so has shown that it can fit."""

    def rollout_params(self, evaluating: bool) -> RolloutParams:
        """Returns the sampling settings and episode limits for training rollouts, or for evaluation."""
        sampling = self.recipe.sampling
        evaluation = self.recipe.eval
        rollout = self.recipe.rollout
        methods = self.recipe.credit_pipeline
        return RolloutParams(
            max_turns=rollout.max_turns,
            max_context=self.max_context,
            max_tokens=(evaluating and evaluation.max_tokens) or sampling.max_tokens,
            temperature=evaluation.temperature if evaluating else sampling.temperature,
            top_k=evaluation.top_k if evaluating else 0,
            top_p=evaluation.top_p if evaluating else 1.0,
            evaluating=evaluating,
            window=rollout.window,
            guidance=methods.guidance,
            gold_answer=not evaluating and bool(methods.requiring("gold_answer")),
            branch_tokens=rollout.branch_tokens if methods.requiring("fork") and not evaluating else 0,
            ranked=self.ranked,
            ranked_with_ids=frozenset(_prompts_parts(self.recipe)),
            steps=self.recipe.schedule_length(0),
            routes=not evaluating and self.recipe.learner.replay_routing,
            top_logprobs=0 if evaluating else self.recipe.loss.top_tokens,
        )

    def describe(self) -> dict[str, Any]:
        """Returns the summary of the plan that `counterturn check` prints."""
        recipe = self.recipe
        rollout = recipe.rollout
        return {
            "model": recipe.model.path,
            "forward_path": "tree" if self.forward_path.tree else "flat",
            "forward_path_reason": self.forward_path.reason,
            "device": self.placement.device,
            "share_gpu": self.placement.colocated,
            "environment": recipe.env.name,
            **({"parts": {name: part.weight for name, part in recipe.parts.items()}} if recipe.parts else {}),
            **({"llm": {name: role.model for name, role in recipe.roles.items()}} if recipe.roles else {}),
            "train_tasks": count(self.train_tasks),
            "eval_tasks": count(self.eval_tasks),
            "prompt_tokens": self.prompt_tokens,
            "max_context": self.max_context,
            "methods": list(recipe.methods),
            "steps": recipe.steps,
            "episodes_per_step": rollout.groups * rollout.group_size,
            "eval_episodes": self.eval_episodes,
            "engine": rollout.engine,
            "replicas": rollout.replicas,
            "workers": rollout.workers,
            "sandboxes": rollout.sandboxes,
            "ranks": recipe.learner.ranks,
            "cluster": self.on_cluster,
            "placement": {
                name: {"actors": size, "gpus": need.gpus, "cpus": need.cpus if self.on_cluster else 0}
                for name, size in self.placement.sizes.items()
                for need in [self.placement.needs[name]]
            },
        }


def _prompts_parts(recipe: Recipe) -> dict[str, Plugin]:
    return {name: part.plugin for name, part in recipe.environments.items() if part.plugin.name == PROMPTS}


def _prompt_tokens(start: Start, chat: Chat, max_context: int, cue: str) -> int:
    """Returns a first prompt's length, or raises `InputError` if the context or the chat template cannot hold it."""
    try:
        prompt = chat.next_context(Episode(prompt=start.messages, tools=start.tools, cue=cue), [], limit=max_context)
    except TooLong as error:
        raise InputError(f"The first prompt has too many tokens. {error} {SHORTEN}") from error
    require(
        not start.tools or prompt != chat.next_context(Episode(prompt=start.messages, cue=cue), []),
        "The model's chat template leaves out the environment's tools. "
        "Use a model that was made to call tools, or name a template that shows them in model.chat_template.",
    )
    chat.appends(start.tools)  # It refuses a template that would lose a message later in the episode.
    require(
        len(prompt) < max_context,
        f"The first prompt has {len(prompt)} tokens, and the context holds {max_context}. {SHORTEN}",
    )
    return len(prompt)


def _max_context(recipe: Recipe, config: Any) -> int:
    """Returns `rollout.max_context` or its default, and raises `InputError` if the model cannot read so much."""
    asked, limit = recipe.rollout.max_context, context_length(config)
    if recipe.rollout.engine == "vllm" and (switch := rotary_switch(config)):
        require(
            not asked or asked <= switch,
            f"Above rollout.max_context={switch}, vLLM rotates every position of this model with LongRoPE's long "
            f"factors, and would disagree with the learner. Set it to at most {switch}, or use the embedded engine.",
        )
        limit = min(switch, limit or switch)
    require(
        not (asked and limit) or asked <= limit,
        f"rollout.max_context={asked} is more than the model's {limit} positions.",
    )
    return asked or limit or CONTEXT_WITHOUT_LIMIT


def _require_method_models(recipe: Recipe) -> None:
    """Raises `InputError` unless the scorers and the frozen policy can give what the credit methods ask for."""
    methods = recipe.credit_pipeline
    for scorer in methods.scorers.values():
        class_of(scorer)
    for name in methods.requiring("frozen_logprobs"):
        require(
            recipe.rollout.engine != "vllm" or recipe.sampling.temperature == 1,
            f"The method {name} needs the frozen policy's log-probabilities, which vLLM gives only at "
            "sampling.temperature=1.",
        )


def make_plan(
    recipe: Recipe, *, training: bool, cluster: Capacity | None = None, with_learner: bool = True, to_run: bool = True
) -> Plan:
    """Checks a recipe and returns its plan, or raises `InputError`.

    Without `training` it plans an evaluation. With `training` but not `with_learner`, it plans a training run's
    rollouts alone. Without `cluster` it plans for this machine. A plan that is not `to_run` needs no inference engine
    installed.
    """
    rollout = recipe.rollout
    recipe = recipe if training else recipe.for_evaluation()
    if to_run:
        require_engine("rollout", rollout.engine)
        for name, role in recipe.roles.items():
            require_engine(name, "embedded" if role.url else role.engine)
    for plugin in _prompts_parts(recipe).values():  # The deadline would blame the reply for a slow function.
        require(
            2 * plugin.options["reward_timeout"] <= rollout.step_deadline,
            f"env.reward_timeout={plugin.options['reward_timeout']} must be at most half of rollout.step_deadline="
            f"{rollout.step_deadline}, which also covers the wait for a free process.",
        )
    placement = place(recipe, cluster or this_machine(), training=training, with_learner=with_learner)

    episodes = recipe.eval.episodes
    if episodes is None:  # A short trial is not held up by evaluations that are longer than itself.
        episodes = min(EVAL_EPISODES, recipe.steps * rollout.groups * rollout.group_size) if training else EVAL_EPISODES
    require(training or episodes, "eval.episodes must be at least 1.")
    episodes = episodes if recipe.eval.every or not training else 0

    recipe = with_pinned_data(recipe)
    env_info = inspect_envs(with_local_files(recipe), training=training, evaluating=episodes > 0)
    require_models(recipe.roles, cluster is not None)

    if training:
        _require_method_models(recipe)

    path = forward_path(recipe.model.path)
    config = load_config(recipe.model.path)
    chat = Chat.load(recipe.model)
    heads = getattr(config, "num_attention_heads", 0)
    require(
        heads % rollout.tensor_parallel == 0,
        f"rollout.tensor_parallel={rollout.tensor_parallel} does not divide the {heads} heads "
        "of the model's attention.",
    )
    if training and (shared_by := recipe.learner.context_parallel) > 1:
        require(
            path.tree, f"learner.context_parallel needs the prefix tree, which this model cannot take: {path.reason}."
        )
        require(
            heads % shared_by == 0,
            f"learner.context_parallel={shared_by} does not divide the {heads} heads of the model's attention.",
        )
    max_context = _max_context(recipe, config)
    cue = guidance.cue if (guidance := recipe.credit_pipeline.guidance) else ""
    require(chat.image_processor or not env_info.shows_images, NOT_A_VLM)
    methods = recipe.credit_pipeline
    if training and (teacher := methods.teacher):
        require(not env_info.shows_images, NO_IMAGES)
        require_teacher(teacher, recipe.model.path, max_context, recipe.learner.context_parallel)
    prompt_tokens = max(_prompt_tokens(start, chat, max_context, cue) for start in env_info.starts)

    warnings = env_info.warnings
    if not path.tree:
        warnings.append(f"The model takes the flat path, which computes each sequence by itself, since {path.reason}.")
    if unseen := unfamiliar_words(config, [message for start in env_info.starts for message in start.messages]):
        warnings.append(
            f"This model was made from scratch on other text, without words such as {', '.join(unseen[:4])}. "
            "To learn this task it needs `counterturn sft` on it first, or a real model in model.path."
        )
    for start in env_info.starts:
        chat.require_calls(start.tools)
    if (
        placement.sizes["learner"]
        and not (recipe.sft.scratch or recipe.learner.lora or recipe.learner.tiny_lr)
        and config.hidden_size * recipe.learner.lr > HIGHEST_RATE_BY_WIDTH
    ):
        warnings.append(
            f"learner.lr={recipe.learner.lr} suits a tiny model, and is likely to wreck one of this size. "
            "Try 1e-6 to 1e-5."
        )
    warnings += [
        f"{name}.max_context is below rollout.max_context={max_context}, so a policy that writes much can overflow it, "
        "and its episode then gets the lowest reward."
        for group in role_groups(recipe.roles).values()
        for name in group.roles
        if name.endswith(".user") and not group.common.url and context_of(group) < max_context
    ]
    if training and rollout.group_size == 1 and not (methods.valuing or methods.teacher or "tree" in methods.methods):
        warnings.append(
            "With rollout.group_size=1 an episode has nothing to be compared with, so outcomes teach nothing."
        )
    return Plan(
        recipe=recipe,
        placement=placement,
        on_cluster=cluster is not None,
        replay_safe=env_info.replay_safe,
        ranked=env_info.ranked,
        train_tasks=env_info.train_tasks,
        eval_tasks=env_info.eval_tasks,
        eval_episodes=episodes,
        forward_path=path,
        max_context=max_context,
        vocabulary=min(len(chat.tokenizer), config.vocab_size),
        prompt_tokens=prompt_tokens,
        warnings=warnings,
        data=env_info.data,
    )
