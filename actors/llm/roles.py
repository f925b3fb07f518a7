"""The keys of a helper LLM's role, and which roles share a pool."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from counterturn.envs.core.errors import require
from counterturn.envs.toolkit.credentials import require_plain_url, require_variable


@dataclass(frozen=True, kw_only=True)
class Role:
    """The settings of one helper LLM, such as a simulated user or a judge."""

    model: str
    """The model is a Hugging Face folder or name. With `url`, it is the name that the server knows."""
    url: str = ""
    """The address of an OpenAI-compatible server, up to `/v1`.

    It may hold no password or query, and redirects are not followed.
    """
    key: str = ""
    """The name of the environment variable that holds the API key. Without it, no key is sent."""
    extra: dict[str, Any] = field(default_factory=dict)
    """These fields are added to each request to `url`, as in `llm.user.extra.reasoning_effort=low`."""
    engine: Literal["embedded", "vllm"] = "embedded"
    """The inference engine that runs a local model."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device of a local model, where `auto` is the run's.

    A replica takes whole GPUs, in addition to those of the policy and the learner.
    """
    replicas: int = 1
    """The number of copies of a local model."""
    tensor_parallel: int = 1
    """The number of GPUs of each vLLM replica."""
    max_context: int | None = None
    """The context length of a local model, which is by default the model's own, up to 32,768 tokens.

    A prompt that fills it forfeits its episode.
    """
    template: dict[str, Any] = field(default_factory=dict)
    """These arguments, such as `enable_thinking`, are passed to a local model's chat template."""
    temperature: float | None = None
    """It overrides the environment's temperature. If neither is set, a local model uses 1 and a server its default."""
    max_tokens: int | None = None
    """It overrides the environment's limit on the tokens of a reply.

    If neither is set, a local model uses 1,024 and a server its default.
    Only a limit that is set here also binds a model whose reasoning uses it up.
    """
    concurrency: int = 256
    """At most so many calls are in flight to the URL, or to each replica."""
    deadline: float = 120.0
    """One try of a call may take so many seconds."""
    retries: int = 4
    """A call that fails is tried again so many times. Waiting out a rate limit does not count as a try."""
    budget: int | None = None
    """The role may read and write so many tokens in the whole run, across resumes."""

    def check(self, name: str) -> None:
        """Raises an `InputError` for an invalid setting. `name` is the role's section, for the message."""
        require(self.model, f"{name}.model is empty.")
        least = dict.fromkeys(("replicas", "tensor_parallel", "max_tokens", "concurrency", "budget"), 1.0)
        for key, bound in (least | {"max_context": 8, "temperature": 0, "deadline": 0.001, "retries": 0}).items():
            value = getattr(self, key)
            require(value is None or value >= bound, f"{name}.{key} must be at least {bound:g}, and is {value}.")
        require_variable(f"{name}.key", self.key)
        require_plain_url(f"{name}.url", self.url)
        require(json.loads(json.dumps(self.extra, default=str)) == self.extra, f"{name}.extra must be JSON data.")
        require(
            self.url or self.tensor_parallel == 1 or self.engine == "vllm",
            f"{name}.tensor_parallel needs {name}.engine=vllm.",
        )


@dataclass(frozen=True)
class RoleGroup:
    """The roles that one pool serves, by their section of the recipe, such as `llm.user` or `eval.llm.user`."""

    roles: dict[str, Role]

    @property
    def common(self) -> Role:
        """Returns the pool's settings, which are the most that any of its roles asks for.

        A URL gets one actor, so that one place enforces its limits.
        """
        roles = self.roles.values()
        first = next(iter(roles))
        if first.url:
            return replace(first, replicas=1, tensor_parallel=1, device="cpu")
        return replace(
            first,
            engine=max(role.engine for role in roles),
            device=max(role.device for role in roles),
            replicas=max(role.replicas for role in roles),
            tensor_parallel=max(role.tensor_parallel for role in roles),
        )


def role_groups(roles: Mapping[str, Role]) -> dict[str, RoleGroup]:
    """Groups the roles that share a model, by the name of their pool, which is that of its first role."""
    pools: dict[tuple[str, ...], dict[str, Role]] = {}
    for name, role in roles.items():
        pools.setdefault((role.model, role.url, role.key if role.url else ""), {})[name] = role
    return {next(iter(members)): RoleGroup(members) for members in pools.values()}


def pool_of(roles: Mapping[str, Role]) -> dict[str, str]:
    """Returns the name of each role's pool."""
    return {name: pool for pool, group in role_groups(roles).items() for name in group.roles}
