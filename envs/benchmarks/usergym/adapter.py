"""Defines the UserGym environment, which validates the policy's actions and shows it only the gym's feedback."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from counterturn.envs.benchmarks.usergym.actions import TOOL, Move, answered, read_move, tool_schema
from counterturn.envs.benchmarks.usergym.documents import Documents, load_documents
from counterturn.envs.benchmarks.usergym.game import Game, MoveResult
from counterturn.envs.benchmarks.usergym.packages import folder_of
from counterturn.envs.benchmarks.usergym.puzzles import Function, Telepathy, Turtle
from counterturn.envs.benchmarks.usergym.search import Search
from counterturn.envs.benchmarks.usergym.talks import Intention, Persuade
from counterturn.envs.benchmarks.usergym.tasks import Tasks, load_tasks
from counterturn.envs.benchmarks.usergym.tau import Tau
from counterturn.envs.benchmarks.usergym.travel import Travel
from counterturn.envs.core.errors import require, suggest
from counterturn.envs.core.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.core.speech import says_nothing
from counterturn.envs.toolkit.search_service import Service

GAMES: dict[str, type[Game]] = {
    game.name: game for game in (Function, Telepathy, Turtle, Intention, Persuade, Travel, Search, Tau)
}


@dataclass(kw_only=True)
class UserGym(Environment):
    """The policy plays one of the gyms of UserRL. Task N is entry N of the gym's data."""

    gym: str = "function"
    """Chooses the gym: `function`, `telepathy`, `turtle`, `intention`, `persuade`, `travel`, `search` or `tau`."""
    data: Path | None = None
    """Names a JSON or JSON Lines file of tasks, or a folder with a train and a test file, in place of the gym's own."""
    holdout: float | None = None
    """Sets the share of tasks in the test split.

    By default the gym's own tasks keep UserRL's splits, and others use 0.1.
    """
    max_steps: int = 16
    """Limits the turns in an episode."""
    max_characters: int = 8000
    """A longer move is refused, so that the policy cannot overflow the helper LLM with one."""
    tool_calls: bool = False
    """If true, the policy is offered UserRL's tool, and is asked to make its moves as calls of it."""
    settings: dict[str, float] = field(default_factory=dict)
    """Sets fields of the gym's own configuration, as in `env.settings.success_threshold=1`."""
    documents: Path | None = None
    """Names the file that the Search gym searches: JSON Lines with `title` and `text`."""
    search_url: str = ""
    """Gives the URL of a service that the Search gym searches, in place of `env.documents`."""
    search_key: str = ""
    """Names the environment variable that holds the search service's key."""

    def __post_init__(self) -> None:
        require(self.gym in GAMES, f"There is no gym {self.gym!r}. {suggest(self.gym, GAMES)}")
        self._kind = GAMES[self.gym]
        for key in ("max_steps", "max_characters"):
            require(getattr(self, key) >= 1, f"env.{key} must be at least 1.")
        require(self.holdout is None or 0 <= self.holdout <= 1, "env.holdout must be between 0 and 1.")
        for key, value in self.settings.items():
            known = self._kind.tunable
            require(key in known, f"The {self.gym} gym has no env.settings.{key}. {suggest(key, known)}")
            least, most = int(key.startswith("max_")), 1 if key == "success_threshold" else math.inf
            require(least <= value <= most, f"env.settings.{key} must be between {least} and {most}.")
        self._searcher = self._choose_searcher()
        self._tasks = self._load_tasks()
        self.replay_safe = not self.search_url  # type: ignore[misc]  # A service's results change.

    def task_count(self) -> int:
        return len(self._tasks.records)

    def tasks(self, split: Split) -> Sequence[int]:
        return self._tasks.splits[split]

    def helper_roles(self) -> Sequence[str]:
        return (self._kind.role,) if self._kind.role else ()

    def reset(self, task: int, seed: int) -> Start:
        llm = self.helper_llm(self._kind.role) if self._kind.role else None
        settings = self.settings | {"max_steps": self.max_steps}
        self._game = self._kind(self._tasks.records[task], seed, settings, llm, self._search)
        self._game.start()
        self._steps = 0
        rules = f"{self._kind.goal} You have {self.max_steps} turns.\n{self._how_to_move()}"
        messages = [{"role": "system", "content": rules}, {"role": "user", "content": self._game.opening()}]
        return Start(messages, [tool_schema(list(self._kind.moves))] if self.tool_calls else [])

    def step(self, action: Message) -> Step:
        self._steps += 1
        move = read_move(action)
        if move and move.verb == "finish":  # It earns nothing in any gym, and some would reply with the answer.
            return Step(done=True, metrics={"malformed": 0.0})
        refusal = self._refusal(move)
        outcome = self._game.play(move) if move and not refusal else MoveResult(refusal)
        done = outcome.done or self._steps == self.max_steps
        return Step(
            [] if done else answered(action, outcome.feedback),
            reward=outcome.reward,
            done=done,
            success=outcome.success,
            metrics={"malformed": float(bool(refusal))},
        )

    def _refusal(self, move: Move | None) -> str:
        """Returns the feedback for a move that is not passed to the gym, or "" for a valid move."""
        if move is None or move.verb not in self._kind.moves:
            verbs = [*self._kind.moves, "finish"]
            if self.tool_calls:
                return f"That is no move. Call {TOOL} with one of these choices: {', '.join(verbs)}."
            return f"That is no move. Begin with one of: {' '.join(f'[{verb}]' for verb in verbs)}"
        if says_nothing(move.text):
            return f"That move is empty. It takes {self._kind.moves[move.verb]}."
        if len(move.text) > self.max_characters:
            return f"That move is too long. Keep to {self.max_characters} characters."
        return ""

    def _how_to_move(self) -> str:
        moves = {**self._kind.moves, "finish": "nothing, to stop"}
        if self.tool_calls:
            lines = [f"{verb}: {content}" for verb, content in moves.items()]
            return "\n".join([f"In each turn, call {TOOL} once. Its choices, and the content that each takes:", *lines])
        lines = [f"[{verb}] {content}" for verb, content in moves.items()]
        return "\n".join(["End each turn with one move: a tag at the start of a line, and then what it takes.", *lines])

    def _search(self, query: str, count: int) -> str:
        assert self._searcher is not None
        hits = self._searcher.find(query, count)
        return "\n".join(f"{rank}. {title}\n{text}" for rank, (title, text) in enumerate(hits, 1)) or "No results."

    def _choose_searcher(self) -> Documents | Service | None:
        require(self.search_url or not self.search_key, "env.search_key needs env.search_url.")
        if self._kind is not Search:
            require(not (self.documents or self.search_url), "env.documents and env.search_url are for env.gym=search.")
            return None
        require(
            bool(self.documents) != bool(self.search_url),
            "The search gym needs either env.documents=FILE or env.search_url=URL, and not both.",
        )
        return load_documents(self.documents) if self.documents else Service(self.search_url, self.search_key)

    def _load_tasks(self) -> Tasks:
        folder = folder_of(self.gym) / "data"
        if self.data:
            return load_tasks(self._kind, (self.data,), 0.1 if self.holdout is None else self.holdout)
        paths = tuple(folder / name for name in self._kind.files)
        for path in paths:
            require(
                path.exists(),
                f"The {self.gym} gym's tasks are not at {path}. "
                "Install the gym from a whole checkout with pip install -e, or give tasks with env.data=FILE.",
            )
        return load_tasks(self._kind, paths, self.holdout)
