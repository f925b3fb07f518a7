"""Parses the `llm` and `eval.llm` sections of a recipe, and checks the models that they name.

Every recipe is parsed here, so torch is imported only where a role has a local model.
"""

import importlib.util
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from counterturn.actors.llm.roles import Role, RoleGroup, role_groups
from counterturn.cluster.config.loader import Located, Table
from counterturn.cluster.config.validation import validate
from counterturn.envs.core.errors import require
from counterturn.learner.options.model import ModelOptions

if TYPE_CHECKING:
    from counterturn.actors.inference.engine import EngineOptions

MOST_CONTEXT = 32_768
"""The cap on a helper LLM's default context. vLLM refuses to start if one full context does not fit its KV cache."""


def parse_roles(training: Table, evaluation: Table) -> dict[str, Role]:
    """Returns the helper LLMs' roles by their section, such as `llm.user`.

    An evaluation role that names neither a model nor a URL inherits the keys of the training role of the same name.
    """
    roles = {}
    for prefix, tables in (("llm", training), ("eval.llm", evaluation)):
        require(isinstance(tables, dict), f"{prefix} is a section. Name a model as in {prefix}.user.model=NAME.")
        for role, table in tables.items():
            name = f"{prefix}.{role}"
            require(
                re.fullmatch(r"\w+", role, re.ASCII), f"A role's name is of letters, digits and _, unlike {role!r}."
            )
            require(isinstance(table, dict), f"{name} is a role's section. Name its model with {name}.model=NAME.")
            keys = table if table.keys() & {"model", "url"} else training.get(role, {}) | table
            parsed = roles[name] = Role(**validate(Role, keys, f"{name}."))
            parsed.check(name)
            if not parsed.url and isinstance(model := keys["model"], Located) and model.absolute().is_dir():
                roles[name] = replace(parsed, model=str(model.absolute()))
    return roles


def require_engine(section: str, engine: str) -> None:
    """Raises `InputError` if the section's engine is vLLM and vLLM is not installed."""
    require(
        engine != "vllm" or importlib.util.find_spec("vllm"),
        f"{section}.engine=vllm needs vLLM. Install it from Counterturn's checkout with: pip install '.[gpu]'",
    )


def require_models(roles: dict[str, Role], on_cluster: bool) -> None:
    """Raises `InputError` unless each role's local model is usable, or its API key is set.

    Nothing is sent to a URL. On a cluster the key is not checked, since only the node of the role's actor needs it.
    """
    from counterturn.actors.llm.openai import read_key

    for name, group in role_groups(roles).items():
        if not group.common.url:
            _require_local_model(name, group)
        elif not on_cluster:
            read_key(name, group.common)


def _require_local_model(name: str, group: RoleGroup) -> None:
    from counterturn.learner.chat.renderer import Chat
    from counterturn.learner.model.families import context_length
    from counterturn.learner.model.loading import load_config

    role = group.common
    Chat.load(ModelOptions(path=role.model, template=role.template))
    config = load_config(role.model)
    require(
        config.num_attention_heads % role.tensor_parallel == 0,
        f"{name}.tensor_parallel={role.tensor_parallel} does not divide {config.num_attention_heads} heads.",
    )
    positions = context_length(config)
    require(
        positions is None or context_of(group) <= positions,
        f"{name}.max_context is more than the model's {positions} positions.",
    )


def context_of(group: RoleGroup) -> int:
    """Returns the context length of a local model, which is the longest that any of its roles asks for."""
    from counterturn.learner.model.families import context_length
    from counterturn.learner.model.loading import load_config

    default = min(MOST_CONTEXT, context_length(load_config(group.common.model)) or MOST_CONTEXT)
    return int(max(role.max_context or default for role in group.roles.values()))


def engine_options(group: RoleGroup, device: str, threads: int) -> "EngineOptions | None":
    """Returns the inference engine's options for a group of roles, or None if its model is behind a URL."""
    if (role := group.common).url:
        return None
    from counterturn.actors.inference.engine import EngineOptions

    return EngineOptions(
        path=role.model,
        device=device,
        dtype=ModelOptions().compute_dtype(device),
        max_context=context_of(group),
        threads=threads,
        tensor_parallel=role.tensor_parallel,
        routed_experts=False,
    )
