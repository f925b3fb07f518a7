"""Evaluates a model behind a URL, on the tasks and seeds that a policy is evaluated on.

The environments and any helper LLMs run in this process, without Ray.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.openai import read_key
from counterturn.actors.llm.roles import Role, RoleGroup, pool_of, role_groups
from counterturn.actors.rollout.endpoint_agent import ROLE, EndpointAgent, EvaluatedLLM
from counterturn.actors.rollout.episode import play_episode
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.rpc.registry import Endpoints
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EnvCall, EnvResult
from counterturn.actors.sandbox.threads import DaemonThreads
from counterturn.cluster.config.llm_section import require_models
from counterturn.cluster.config.loader import Table
from counterturn.cluster.config.parse import parse_recipe
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.config.validation import validate
from counterturn.cluster.evaluation.held_out import summarize
from counterturn.cluster.evaluation.keeping import Keep
from counterturn.cluster.planning.env_info import inspect_envs
from counterturn.cluster.planning.hub_data import with_local_files, with_pinned_data
from counterturn.cluster.planning.local_envs import start_llm_server
from counterturn.cluster.planning.plan import EVAL_EPISODES
from counterturn.cluster.planning.task_sampler import evaluation_requests
from counterturn.cluster.rollout.failure_causes import Forfeits
from counterturn.cluster.rollout.failure_policy import report_causes
from counterturn.cluster.rollout.llm_budget import excess, token_line
from counterturn.cluster.runtime.in_process import in_process_handle
from counterturn.cluster.signals import run_interruptibly
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import RunError, require
from counterturn.learner.options.model import ModelOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class UrlOptions:
    """The keys of `model` that name a server. All but `name` are those of a helper LLM."""

    url: str
    """The base URL of an OpenAI-compatible chat completions server, up to and including `/v1`."""
    name: str
    """The name that the server knows the model by."""
    key: str = ""
    """The name of the environment variable that holds the API key."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Further fields to send with each request."""
    concurrency: int = 32
    """The number of episodes that run at once, each with its own instance of the environment."""
    deadline: float = Role.deadline
    """The timeout in seconds for one attempt at a call."""
    retries: int = Role.retries
    """The number of times that a failed call is retried. Waiting out a rate limit does not count."""
    budget: int | None = None
    """The most tokens that the model may read and write in all. It is checked before each episode."""


def evaluate_url(table: Table, debug: bool = False, keep: Keep | None = None) -> dict[str, Any]:
    """Evaluates the server at `model.url` in a recipe's table, and returns the result of `counterturn eval`."""
    role = _role(table["model"])
    recipe = with_local_files(with_pinned_data(parse_recipe(table | {"model": {}}).for_evaluation()))
    require(recipe.eval.episodes != 0, "eval.episodes must be at least 1.")
    env_info = inspect_envs(recipe, training=False, evaluating=True)
    require_models(recipe.roles, on_cluster=False)
    for warning in env_info.warnings:
        logger.warning(warning)
    role = replace(role, max_tokens=recipe.eval.max_tokens)  # Only a limit that the user set binds hidden reasoning.
    requests = evaluation_requests(recipe, env_info.eval_tasks, recipe.eval.episodes or EVAL_EPISODES)
    total, work = run_interruptibly(_evaluate(recipe, role, requests, env_info.ranked, debug, keep))
    if work["cut"]:
        logger.warning(
            f"{work['cut']} replies were cut at their length, and are scored as they were. See eval.max_tokens."
        )
    if work["empty"]:
        logger.warning(f"{work['empty']} replies were empty, and are scored as they were.")
    if work["unlimited"]:
        logger.warning(
            "Hidden reasoning used up sampling.max_tokens, so the limit was lifted. Set eval.max_tokens to keep one."
        )
    return summarize(total, recipe.eval.attempts) | token_line((ROLE, *recipe.roles), work)


def _role(model: Table) -> Role:
    """Validates the `model` section, and returns the server as a role that can be called like a helper LLM."""
    require(model["url"], "model.url is empty.")
    require(model.get("name"), "With model.url, set model.name to the name that the server knows the model by.")
    url_keys = {key: value for key, value in model.items() if key not in ModelOptions.__dataclass_fields__}
    keys = validate(UrlOptions, url_keys, "model.")
    role = Role(model=keys.pop("name"), **keys)
    role.check(ROLE)
    read_key(ROLE, role)
    return role


async def _evaluate(
    recipe: Recipe, role: Role, requests: Sequence[GroupRequest], ranked: frozenset[str], debug: bool, keep: Keep | None
) -> tuple[RolloutStats, Counter[str]]:
    """Starts the clients, the helper LLMs and a sandbox, runs the episodes, and returns statistics and LLM counts."""
    asyncio.get_running_loop().set_default_executor(DaemonThreads())  # `asyncio.to_thread` may hang too.
    async with AsyncExitStack() as stack:
        await (served := EvaluatedLLM()).start(RoleGroup({ROLE: role}), None)
        stack.push_async_callback(served.close)
        helpers = {}
        for pool in role_groups(recipe.roles):
            helpers[pool] = helper = await start_llm_server(recipe, pool)
            stack.push_async_callback(helper.close)
        environments = {name: part.plugin for name, part in recipe.environments.items()}
        deadline = None if debug else recipe.rollout.step_deadline
        await (sandbox := Sandbox()).start(SandboxOptions(environments, deadline, pool_of(recipe.roles)))
        stack.callback(_end_leftovers, sandbox, set(psutil.Process().children(recursive=True)))
        stack.push_async_callback(sandbox.close)
        await sandbox.use(Endpoints(1, {pool: {pool: in_process_handle(server)} for pool, server in helpers.items()}))

        evaluation = _Evaluation(recipe, {ROLE: role} | recipe.roles, sandbox, [served, *helpers.values()], ranked)
        agent = EndpointAgent(served, _sampling(recipe), recipe.rollout.window)
        return await evaluation.run(requests, agent, keep), evaluation.work()


def _end_leftovers(sandbox: Sandbox, earlier: set[psutil.Process]) -> None:
    """After a step that hung, kills the processes that were started during the evaluation and still run."""
    for process in set(psutil.Process().children(recursive=True)) - earlier if sandbox.work["hung"] else ():
        with suppress(psutil.Error):
            process.kill()


def _sampling(recipe: Recipe) -> dict[str, Any]:
    """Returns the sampling fields of a request. Not every server knows `top_k`, so defaults are not sent."""
    options = recipe.eval
    max_tokens = options.max_tokens or recipe.sampling.max_tokens
    request = {"temperature": options.temperature, "max_completion_tokens": max_tokens}
    if options.top_p < 1:
        request["top_p"] = options.top_p
    if options.top_k:
        request["top_k"] = options.top_k
    return request


@dataclass(frozen=True)
class _Evaluation:
    """Runs the episodes of one evaluation in a sandbox, `model.concurrency` at a time."""

    recipe: Recipe
    roles: Mapping[str, Role]
    sandbox: Sandbox
    models: Sequence[LLMServer]
    ranked: frozenset[str]

    def work(self) -> Counter[str]:
        """Returns the counts of all the LLM servers, such as their tokens by role."""
        return sum((model.work for model in self.models), Counter())

    async def run(self, requests: Sequence[GroupRequest], agent: EndpointAgent, keep: Keep | None) -> RolloutStats:
        """Returns the statistics of all the episodes, and gives each group to `keep` once it is whole.

        It raises as soon as too many episodes fail, or a budget is spent.
        """
        episodes = [(request, index) for request in requests for index in range(request.size)]
        waiting = iter(enumerate(episodes))
        episode_stats: dict[int, RolloutStats] = {}
        unfinished: defaultdict[int, dict[int, Episode]] = defaultdict(dict)
        causes = Counter[str]()
        max_failed_share = self.recipe.rollout.max_failed_share

        async def run_episodes() -> None:
            for number, (request, index) in waiting:
                if reached := excess(self.roles, self.work()):
                    raise RunError(f"{reached} The evaluation is not complete.")
                episode = await self._episode(str(number), request, index, agent)
                group = Group(episodes=[episode], id=request.id, task=request.task, seed=request.seed)
                episode_stats[number] = RolloutStats.of(group).of_part(request.part)
                unfinished[request.id][index] = episode
                if len(unfinished[request.id]) == request.size:
                    whole = [played for _, played in sorted(unfinished.pop(request.id).items())]
                    if keep:
                        keep(replace(group, episodes=whole, part=request.part).pack())
                causes.update(episode_stats[number].causes)
                if causes.total() > max_failed_share * len(episodes):
                    report_causes("episodes", causes, len(episodes), max_failed_share)

        try:
            async with asyncio.TaskGroup() as runners:
                for _ in range(min(self.roles[ROLE].concurrency, len(episodes))):
                    runners.create_task(run_episodes())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        report_causes("episodes", causes, len(episodes), max_failed_share)
        total = RolloutStats()
        for number in sorted(episode_stats):
            total += episode_stats[number]
        Forfeits(self.recipe.rollout.max_forfeited_share, set()).review(total)
        return total

    async def _episode(self, name: str, request: GroupRequest, index: int, agent: EndpointAgent) -> Episode:
        task = request.task - request.first
        context = request.context(index, True)
        turns = self.recipe.rollout.max_turns
        episode = await play_episode(f"/{name}", task, request.seed, context, agent, self._ask, turns)
        await self.sandbox.abandon(f"/{name}")  # If the server failed, the environment's episode is still open.
        if request.part in self.ranked:
            await rank_episodes(f"/{name}", task, request.seed, context, self._ask, [episode])
        return episode

    async def _ask(self, call: EnvCall) -> EnvResult:
        (answer,) = await self.sandbox.run([call])
        if isinstance(answer, ActorDied):
            raise answer
        return answer
