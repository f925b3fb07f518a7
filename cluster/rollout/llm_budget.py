"""Counts the tokens that each helper LLM has used in a run, across resumes, and holds them to its budget."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from counterturn.actors.llm.roles import Role
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.store.atomic import write_file
from counterturn.envs.core.errors import RunError, require
from counterturn.envs.data.files import open_text, parse_json

TICK_SECONDS = 0.5


def read_spent(path: Path) -> Counter[str]:
    """Returns each role's tokens from a run's file, which may not exist yet."""
    if not path.exists():
        return Counter()
    with open_text(path) as file:
        spent = parse_json(file.read(), str(path))
    valid = isinstance(spent, dict) and all(isinstance(tokens, int) for tokens in spent.values())
    require(valid, f"{path} must hold an object with each role's tokens.")
    return Counter(spent)


def token_line(roles: Iterable[str], tokens: Counter[str]) -> dict[str, int]:
    """Returns each role's tokens under its name in the metrics."""
    return {f"{name.replace('.', '_')}_tokens": tokens[name] for name in roles}


def excess(roles: Mapping[str, Role], tokens: Counter[str]) -> str:
    """Returns a sentence about a budget that has been reached, or an empty string."""
    for name, role in roles.items():
        if role.budget and tokens[name] >= role.budget:
            return f"{name} has used {tokens[name]} tokens, which reaches {name}.budget={role.budget}."
    return ""


class LLMBudget:
    """Owns the count of tokens. It is stored apart from checkpoints, since what a crash undoes was still paid for."""

    def __init__(self, roles: dict[str, Role], pools: ActorPools, path: Path | None = None) -> None:
        self._roles = roles
        self._pools = pools
        self._path = path
        self._before = self._written = read_spent(path) if path else Counter()

    def tokens(self) -> Counter[str]:
        """Returns each role's tokens so far, as last reported."""
        used = {name: sum(pool.work[name] for pool in self._pools.llms.values()) for name in self._roles}
        return self._before + Counter(used)

    def line(self) -> dict[str, int]:
        """Returns those counts as metrics."""
        return token_line(self._roles, self.tokens())

    def excess(self) -> str:
        """Returns a sentence about a budget that has been reached, or an empty string."""
        return excess(self._roles, self.tokens())

    def require_budget(self, advice: str) -> None:
        """Raises `RunError`, with the advice, if a budget has been reached."""
        if reached := self.excess():
            raise RunError(f"{reached} {advice}")

    async def count(self) -> None:
        """Asks the servers for their counts now, without waiting for their next reports."""
        await self._pools.call_all("Reaching the helper LLMs", (pool.count() for pool in self._pools.llms.values()))

    def write(self) -> None:
        """Stores the counts if they have changed."""
        if self._path and (tokens := self.tokens()) != self._written:
            with suppress(OSError):  # A full disk ends the run where it matters.
                write_file(self._path, json.dumps(tokens))
                self._written = tokens

    @contextmanager
    def watching(self, stop: Callable[[], object]) -> Iterator[None]:
        """Stores the counts regularly during the block, and calls `stop` once a budget is reached."""

        async def watch() -> None:
            while self._roles and not self.excess():
                await asyncio.sleep(TICK_SECONDS)
                self.write()
            if self._roles:
                stop()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
