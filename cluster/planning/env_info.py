"""Asks a recipe's environments for their tasks, their helper LLMs and a first prompt, without calling any model."""

from dataclasses import dataclass
from functools import partial

from counterturn.actors.sandbox.env_instance import EnvCall, EpisodeContext
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.data_record import DataRecord, data_paths
from counterturn.cluster.planning.local_envs import LocalEnvs, open_envs
from counterturn.cluster.planning.task_sampler import MixtureComponent
from counterturn.cluster.planning.task_splits import choose_tasks, require_own_splits
from counterturn.envs.agent.game import Agent
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Start, missing_role
from counterturn.envs.core.reads import recording_reads
from counterturn.envs.hosting.plugins import AGENT
from counterturn.envs.hosting.remote import Remote


@dataclass(frozen=True, kw_only=True)
class EnvInfo:
    """What planning learns from a recipe's environments before a run starts."""

    train_tasks: list[MixtureComponent]
    eval_tasks: list[MixtureComponent]
    replay_safe: bool
    """Whether every environment may run an episode again."""
    shows_images: bool
    ranked: frozenset[str]
    """The names of the parts whose rewards come from ranking a whole group."""
    starts: list[Start]
    """One first prompt for each part in use, or a placeholder where `reset` needs a real helper LLM."""
    warnings: list[str]
    data: DataRecord
    """The digests of the files that the environments have read, and of their splits."""


def inspect_envs(recipe: Recipe, *, training: bool, evaluating: bool) -> EnvInfo:
    """Opens the recipe's environments, checks them against the recipe, and returns what it learned.

    It raises `InputError` for an empty or overlapping split, for a helper LLM that the recipe lacks, and for an
    environment that does not offer what a credit method requires.
    """
    with recording_reads() as reads, open_envs(recipe, stub_llms=True, bounded=True) as envs:
        trained, held_out = choose_tasks(recipe, envs, training)
        require(
            trained or not training,
            f"The environment has no task in env.split={recipe.split}."
            + " Neither a data set's own test split nor a task of eval.data is trained on." * bool(held_out),
        )
        require(
            held_out or not evaluating,
            f"None of the environment's {envs.task_count} tasks is in eval.split={recipe.eval.split}. "
            "Give it more data, a larger holdout or eval.data, or train without evaluation by eval.every=0.",
        )
        shared = len(_task_numbers(trained) & _task_numbers(held_out)) if training and evaluating else 0
        require(
            not shared,
            f"{shared} tasks are both in env.split={recipe.split} and in eval.split={recipe.eval.split}, "
            "so the evaluation would not be held out. Choose other splits, or set eval.every=0.",
        )
        used = [(component, False) for component in trained * training]
        used += [(component, True) for component in held_out * evaluating]
        asked = set()
        starts = {}
        for component, for_evaluation in used:
            for role in envs.call(component.part, "helper_roles"):
                sections = {f"llm.{role}", *[f"eval.llm.{role}"] * for_evaluation}
                require(sections & recipe.roles.keys(), missing_role(role))
                asked.add(role)
            if component.part not in starts:
                starts[component.part] = start = _start(envs, component, for_evaluation)
                if not for_evaluation:
                    _require_capabilities(recipe, envs, component.part, begun=start is not None)
        unused_roles = [name for name in recipe.roles if name.rpartition(".")[2] not in asked]
        for instance in envs.instances.values():
            if isinstance(instance.environment, Remote):
                reads.add(instance.environment.recorded_reads())
        if training:
            require_own_splits(recipe, envs, data_paths(recipe, reads))
        make_info = partial(
            EnvInfo,
            train_tasks=trained,
            eval_tasks=held_out,
            replay_safe=all(instance.replay_safe for instance in envs.instances.values()),
            shows_images=any(envs.call(part, "shows_images") for part in starts),
            ranked=frozenset(part for part in starts if envs.call(part, "ranks_groups")),
            starts=[start or Start([{"role": "user", "content": "Hello."}]) for start in starts.values()],
            warnings=[f"{name} is set, but the environment does not ask for it." for name in unused_roles],
        )
    # The data is hashed last, because the environments may write or remove files as they close.
    return make_info(data=DataRecord.of(recipe, reads, training=trained, evaluation=held_out))


def _task_numbers(components: list[MixtureComponent]) -> set[int]:
    return {component.first + task for component in components for task in component.tasks}


def _require_capabilities(recipe: Recipe, envs: LocalEnvs, part: str, begun: bool) -> None:
    """Raises `InputError` unless the environment offers what the credit methods require.

    `begun` says whether it has an episode open. If not, its methods are still called, and may fail.
    """
    methods = recipe.credit_pipeline
    name = recipe.environments[part].plugin.name

    def offer(method: str, *arguments: object) -> object:
        try:
            return envs.run(envs.ask(EnvCall("", method, arguments))).result
        except Exception as error:
            if begun:
                raise InputError(f"credit.method calls {method}() of {name}, which fails: {error}") from error
            return True  # It defines the method, which needs an episode.

    if needing := methods.requiring("fork"):
        require(
            name != AGENT,
            f"The method {needing[0]} plays branches, and an agent's function cannot be started again from its middle. "
            "Use a method that needs none, such as infopo or grpo.",
        )
        require(
            not envs.call(part, "ranks_groups"),
            f"The method {needing[0]} plays branches, which have no reward in {name}, since it ranks whole groups.",
        )
        if (snapshot := offer("snapshot")) is not None and begun:
            offer("restore", snapshot)
        require(
            envs.instances[part].replay_safe or snapshot is not None,
            f"The method {needing[0]} needs an environment that can fork, "
            f"and {name} neither sets replay_safe nor gives a snapshot.",
        )
    if needing := methods.requiring("evidence"):
        environment = envs.instances[part].environment
        require(
            environment and environment.reports_evidence,
            f"The method {needing[0]} needs an environment that reports evidence, and {name} does not.",
        )
    if name != AGENT and (needing := methods.requiring("gold_answer")):  # An agent may give it with its result.
        require(offer("gold_answer"), f"The method {needing[0]} needs a gold_answer, and {name} gives none.")


def _start(envs: LocalEnvs, component: MixtureComponent, evaluating: bool) -> Start | None:
    """Resets the environment to its first task, and returns the prompt, or None if it needs a real helper LLM."""
    if isinstance(agent := envs.instances[component.part].environment, Agent):
        agent.begin_trial()
    before = envs.stub_calls
    try:
        call = EnvCall("", "reset", (int(component.tasks[0]), 0), EpisodeContext(component.part, 0, evaluating))
        start: Start = envs.run(envs.ask(call)).result
    except Exception:
        if envs.stub_calls == before:  # Otherwise the environment could not parse the stub LLM's reply.
            raise
        return None
    return start
