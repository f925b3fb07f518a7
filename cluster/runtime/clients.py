"""The driver's typed client for each kind of actor.

Each method takes its signature from the actor's own, so mypy checks every remote call. A call is sent at once and
returns Ray's reference to its result, which the caller need not await.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from counterturn.actors.inference.actor import Replica
from counterturn.actors.learner.actor import LearnerActor
from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.sandbox.actor import Sandbox
from counterturn.actors.scorer.actor import ScorerHost

P = ParamSpec("P")
R = TypeVar("R")


class RemoteActor:
    """Wraps the handle of one actor, on Ray or in this process."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class RemoteMethod(Generic[P, R]):
    """A client's method that calls the actor's method of the same name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, client: RemoteActor, owner: type) -> Callable[P, Awaitable[R]]:
        call: Callable[P, Awaitable[R]] = getattr(client.handle, self._name).remote
        return call


@overload
def remote(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> RemoteMethod[P, R]: ...
@overload
def remote(method: Callable[Concatenate[Any, P], R]) -> RemoteMethod[P, R]: ...
def remote(method: Callable[..., Any]) -> RemoteMethod[..., Any]:
    """Declares a client's method with the arguments and the result of an actor's method."""
    return RemoteMethod(method.__name__)


class RemotePoolActor(RemoteActor):
    """Calls what the actors of every pool have in common."""

    report = remote(PoolActor.report)
    close = remote(Worker.close)


class RemoteReplica(RemotePoolActor):
    """Calls a policy replica."""

    start = remote(Replica.start)
    generate = remote(Replica.generate)
    join = remote(Replica.join)
    receive = remote(Replica.receive)
    sleep = remote(Replica.sleep)
    wake = remote(Replica.wake)


class RemoteWorker(RemotePoolActor):
    """Calls a rollout worker."""

    start = remote(Worker.start)
    use = remote(Worker.use)

    def play(
        self, requests: Sequence[GroupRequest], params: RolloutParams, attempt: str
    ) -> tuple[Awaitable[list[RolloutStats]], list[Any]]:
        """Plays groups. Returns their statistics, and a reference to each group so that it bypasses the driver."""
        stats, *payloads = self.handle.play.options(num_returns=1 + len(requests)).remote(requests, params, attempt)
        return stats, payloads


class RemoteSandbox(RemotePoolActor):
    """Calls a sandbox."""

    start = remote(Sandbox.start)
    use = remote(Sandbox.use)
    abandon = remote(Sandbox.abandon)


class RemoteScorer(RemotePoolActor):
    """Calls an actor that hosts scorers."""

    start = remote(ScorerHost.start)
    learn = remote(ScorerHost.learn)
    save = remote(ScorerHost.save)
    restore = remote(ScorerHost.restore)


class RemoteLLM(RemotePoolActor):
    """Calls a helper LLM's server."""

    start = remote(LLMServer.start)


class RemoteRank(RemoteActor):
    """Calls one rank of the learner. `LearnerGroup` calls them all together."""

    start = remote(LearnerActor.start)
    room = remote(LearnerActor.room)
    use_memory = remote(LearnerActor.use_memory)
    join = remote(LearnerActor.join)
    send = remote(LearnerActor.send)
    take = remote(LearnerActor.take)
    zero_advantage_groups = remote(LearnerActor.zero_advantage_groups)
    step = remote(LearnerActor.step)
    completed_step = remote(LearnerActor.completed_step)
    score = remote(LearnerActor.score)
    freeze = remote(LearnerActor.freeze)
    free_memory = remote(LearnerActor.free_memory)
    save = remote(LearnerActor.save)
    finish_save = remote(LearnerActor.finish_save)
    load = remote(LearnerActor.load)
    export = remote(LearnerActor.export)
    export_adapter = remote(LearnerActor.export_adapter)
