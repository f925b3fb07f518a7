"""Asks a recipe's environments for their tasks, their helpers and a first prompt, and calls no model."""

from dataclasses import dataclass
from functools import partial

from counterturn.actors.sandbox.env_instance import EnvCall, EpisodeContext
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.data_record import DataRecord, data_paths
from counterturn.cluster.planning.local_envs import LocalEnvs, staged
from counterturn.cluster.planning.task_sampler import MixtureComponent
from counterturn.cluster.planning.task_splits import choose_tasks, require_own_splits
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Start, missing_role
from counterturn.envs.core.reads import Reads, recording_reads
from counterturn.envs.hosting.plugins import AGENT
from counterturn.envs.hosting.remote import Remote


@dataclass(frozen=True, kw_only=True)
class EnvInfo:
    train_tasks: list[MixtureComponent]
    eval_tasks: list[MixtureComponent]
    replay_safe: bool
    shows_images: bool
    ranked: frozenset[str]
    starts: list[Start]
    warnings: list[str]
    data: DataRecord
    """The digests of the files that the environments have read, and of their splits."""


def survey(recipe: Recipe, *, training: bool, evaluating: bool) -> EnvInfo:
    with recording_reads() as reads, staged(recipe, rehearsal=True) as stage:
        trained, held_out = choose_tasks(recipe, stage, training)
        require(
            trained or not training,
            f"The environment has no task in env.split={recipe.split}."
            + " Neither a data set's own test split nor a task of eval.data is trained on." * bool(held_out),
        )
        require(
            held_out or not evaluating,
            f"None of the environment's {stage.task_count} tasks is in eval.split={recipe.eval.split}. "
            "Give it more data, a larger holdout or eval.data, or train without evaluation by eval.every=0.",
        )
        shared = len(_numbers(trained) & _numbers(held_out)) if training and evaluating else 0
        require(
            not shared,
            f"{shared} tasks are both in env.split={recipe.split} and in eval.split={recipe.eval.split}, "
            "so the evaluation would not be held out. Choose other splits, or set eval.every=0.",
        )
        played = [(share, False) for share in trained * training] + [(share, True) for share in held_out * evaluating]
        asked, starts = set(), {}
        for share, for_evaluation in played:
            for role in stage.call(share.part, "helper_roles"):
                sections = {f"llm.{role}", *[f"eval.llm.{role}"] * for_evaluation}
                require(sections & recipe.roles.keys(), missing_role(role))
                asked.add(role)
            if share.part not in starts:
                starts[share.part] = start = _start(stage, share, for_evaluation)
                if not for_evaluation:
                    _require_offers(recipe, stage, share.part, begun=start is not None)
        idle = [name for name in recipe.roles if name.rpartition(".")[2] not in asked]
        for instance in stage.instances.values():
            if isinstance(instance.environment, Remote):
                reads.add(Reads(*map(set, instance.environment.call("reads"))))
        if training:
            require_own_splits(recipe, stage, data_paths(recipe, reads))
        found = partial(
            EnvInfo,
            train_tasks=trained,
            eval_tasks=held_out,
            replay_safe=all(own.replay_safe for own in stage.instances.values()),
            shows_images=any(stage.call(part, "shows_images") for part in starts),
            ranked=frozenset(part for part in starts if stage.call(part, "ranks_groups")),
            starts=[start or Start([{"role": "user", "content": "Hello."}]) for start in starts.values()],
            warnings=[f"{name} is set, but the environment does not ask for it." for name in idle],
        )
    # Only now is it known what the environments write or remove as they close.
    return found(data=DataRecord.of(recipe, reads, training=trained, evaluation=held_out))


def _numbers(shares: list[MixtureComponent]) -> set[int]:
    return {share.first + task for share in shares for task in share.tasks}


def _require_offers(recipe: Recipe, stage: LocalEnvs, part: str, begun: bool) -> None:
    """What the methods need of an environment. One that could not begin an episode is asked all the same."""

    methods, name = recipe.credit_pipeline, recipe.environments[part].plugin.name

    def offer(method: str, *arguments: object) -> object:
        try:
            return stage.run(stage.ask(EnvCall("", method, arguments))).result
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
            not stage.call(part, "ranks_groups"),
            f"The method {needing[0]} plays branches, which have no reward in {name}, since it ranks whole groups.",
        )
        if (snapshot := offer("snapshot")) is not None and begun:
            offer("restore", snapshot)
        require(
            stage.instances[part].replay_safe or snapshot is not None,
            f"The method {needing[0]} needs an environment that can fork, "
            f"and {name} neither sets replay_safe nor gives a snapshot.",
        )
    if needing := methods.requiring("evidence"):
        environment = stage.instances[part].environment
        require(
            environment and environment.reports_evidence,
            f"The method {needing[0]} needs an environment that reports evidence, and {name} does not.",
        )
    if needing := methods.requiring("gold_answer"):
        require(offer("gold_answer"), f"The method {needing[0]} needs a gold_answer, and {name} gives none.")


def _start(stage: LocalEnvs, share: MixtureComponent, evaluating: bool) -> Start | None:
    before = stage.rehearsed
    try:
        call = EnvCall("", "reset", (int(share.tasks[0]), 0), EpisodeContext(share.part, 0, evaluating))
        start: Start = stage.run(stage.ask(call)).result
    except Exception:
        if stage.rehearsed == before:  # Otherwise the environment could not read the rehearsal's reply.
            raise
        return None
    return start
