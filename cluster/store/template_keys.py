"""Removes the template arguments that an earlier release ignored and this one refuses, so that its runs still open."""

import copy
from contextlib import suppress
from typing import Any

from counterturn.cluster.config.loader import Table, located_model
from counterturn.envs.core.errors import InputError
from counterturn.learner.chat.template import ChatTemplate
from counterturn.learner.model.loading import load_tokenizer


def without_unread_arguments(table: Table, model: str | None = None) -> Table:
    """Returns a recipe's table without the arguments that the policy's or a helper LLM's chat template never reads.

    They had no effect, so the run stays the same. `model` is a folder with the policy's template, if not `model.path`.
    """
    table = copy.deepcopy(table)
    _remove_unread(table["model"], model or table["model"].get("path", ""))
    for role in (*table.get("llm", {}).values(), *table.get("eval", {}).get("llm", {}).values()):
        if not role.get("url"):
            _remove_unread(role, role.get("model", ""))
    return table


def _remove_unread(section: Table, model: str) -> None:
    if arguments := section.get("template"):
        with suppress(InputError):  # A model that is gone is reported where it is needed.
            tokenizer = load_tokenizer(located_model(model))
            section["template"] = {key: arguments[key] for key in arguments if _accepts(tokenizer, arguments, key)}


def _accepts(tokenizer: Any, arguments: Table, key: str) -> bool:
    with suppress(InputError):
        ChatTemplate(tokenizer, {name: arguments[name] for name in arguments.keys() & {key, "chat_template"}}, None)
        return True
    return False
