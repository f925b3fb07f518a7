"""The tokens that each helper LLM has used over a run's whole life, against its budget."""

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
    if not path.exists():
        return Counter()
    with open_text(path) as file:
        spent = parse_json(file.read(), str(path))
    valid = isinstance(spent, dict) and all(isinstance(tokens, int) for tokens in spent.values())
    require(valid, f"{path} must hold an object with each role's tokens.")
    return Counter(spent)


def token_line(roles: Iterable[str], tokens: Counter[str]) -> dict[str, int]:
    return {f"{name.replace('.', '_')}_tokens": tokens[name] for name in roles}


def excess(roles: Mapping[str, Role], tokens: Counter[str]) -> str:
    """A sentence about a budget that has been reached, if one has."""
    for name, role in roles.items():
        if role.budget and tokens[name] >= role.budget:
            return f"{name} has used {tokens[name]} tokens, which reaches {name}.budget={role.budget}."
    return ""


class LLMBudget:
    """It is kept beside the checkpoints and not in them, since what a crash undoes has still been paid for."""

    def __init__(self, roles: dict[str, Role], pools: ActorPools, path: Path | None = None) -> None:
        self._roles, self._pools, self._path = roles, pools, path
        self._before = self._written = read_spent(path) if path else Counter()

    def tokens(self) -> Counter[str]:
        used = {name: sum(pool.work[name] for pool in self._pools.helpers.values()) for name in self._roles}
        return self._before + Counter(used)

    def line(self) -> dict[str, int]:
        return token_line(self._roles, self.tokens())

    def excess(self) -> str:
        return excess(self._roles, self.tokens())

    def require_budget(self, advice: str) -> None:
        if reached := self.excess():
            raise RunError(f"{reached} {advice}")

    async def count(self) -> None:
        """Does not wait for the actors' next reports."""
        await self._pools.tell("Reaching the helper LLMs", (pool.count() for pool in self._pools.helpers.values()))

    def write(self) -> None:
        if self._path and (tokens := self.tokens()) != self._written:
            with suppress(OSError):  # A full disk ends the run where it matters.
                write_file(self._path, json.dumps(tokens))
                self._written = tokens

    @contextmanager
    def watching(self, stop: Callable[[], object]) -> Iterator[None]:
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
