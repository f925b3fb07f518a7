"""The keys of a helper LLM's role, and which roles share a pool."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from counterturn.envs.core.errors import require
from counterturn.envs.toolkit.credentials import require_plain_url, require_variable


@dataclass(frozen=True, kw_only=True)
class Role:
    model: str
    """A Hugging Face folder or name, or with `url` the name that the server knows."""
    url: str = ""
    """Up to `/v1`. It may hold no password or query, and redirects are not followed."""
    key: str = ""
    """The name of the environment variable that holds the API key. Without it, no key is sent."""
    extra: dict[str, Any] = field(default_factory=dict)
    """More fields of each request to `url`, as in `llm.user.extra.reasoning_effort=low`."""
    engine: Literal["embedded", "vllm"] = "embedded"
    """What runs a local model."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Of a local model: `auto` is the run's. A replica takes whole GPUs, beside the policy's and the learner's."""
    replicas: int = 1
    """Copies of a local model."""
    tensor_parallel: int = 1
    """GPUs of each vLLM replica."""
    max_context: int | None = None
    """Of a local model: by default its own, up to 32,768. A prompt that fills it forfeits its episode."""
    template: dict[str, Any] = field(default_factory=dict)
    """Arguments of a local model's chat template, such as `enable_thinking`."""
    temperature: float | None = None
    """Overrides the environment's. Where neither says, a local model takes 1 and a server its own."""
    max_tokens: int | None = None
    """Overrides the environment's. Where neither says, a local model takes 1,024 and a server its own.

    Only a limit that is set here also binds a model whose reasoning uses it up.
    """
    concurrency: int = 256
    """Calls in flight: to the URL, or to each replica."""
    deadline: float = 120.0
    """Seconds for one try."""
    retries: int = 4
    """Further tries of a call that fails. Waiting out a rate limit takes none."""
    budget: int | None = None
    """Tokens that may be read and written, over the run's whole life."""

    def check(self, name: str) -> None:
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
    """The roles that one pool plays, by their section: `llm.user` or `eval.llm.user`."""

    roles: dict[str, Role]

    @property
    def common(self) -> Role:
        """The pool's settings: the most that any role asks for. A URL needs one actor, which holds its limits."""
        first, roles = next(iter(self.roles.values())), self.roles.values()
        if first.url:
            return replace(first, replicas=1, tensor_parallel=1, device="cpu")
        return replace(
            first,
            engine=max(own.engine for own in roles),
            device=max(own.device for own in roles),
            replicas=max(own.replicas for own in roles),
            tensor_parallel=max(own.tensor_parallel for own in roles),
        )


def role_groups(roles: Mapping[str, Role]) -> dict[str, RoleGroup]:
    """By the pool's name, which is that of its first role."""
    pools: dict[tuple[str, ...], dict[str, Role]] = {}
    for name, role in roles.items():
        pools.setdefault((role.model, role.url, role.key if role.url else ""), {})[name] = role
    return {next(iter(own)): RoleGroup(own) for own in pools.values()}


def pool_of(roles: Mapping[str, Role]) -> dict[str, str]:
    return {name: pool for pool, cast in role_groups(roles).items() for name in cast.roles}
