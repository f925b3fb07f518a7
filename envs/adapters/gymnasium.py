"""Adapts an environment that has Gymnasium's `reset` and `step`."""

import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Environment, Message, Start, Step
from counterturn.envs.core.speech import spoken
from counterturn.envs.hosting.user_code import call_from, current_folder, import_file
from counterturn.envs.toolkit.commands import command_of

HIGHLIGHTED = re.compile(r"\x1b\[(?:\d+;)*4[0-7](?:;\d+)*m(.*?)\x1b\[0m")
"""Matches a background colour, which is the only way in which Gymnasium's boards show the agent's position."""
COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Gymnasium(Environment):
    """Wraps one Gymnasium environment with a `Text` or `Discrete` action space, and shows its observations as text."""

    id: str = ""
    """Names the environment: a registered id, or a class or function in `file`."""
    file: Path | None = None
    """This Python file defines or registers the environment."""
    options: dict[str, Any] = field(default_factory=dict)
    """The environment is made with these arguments."""
    seeds: int = 10_000
    """There are this many tasks. Task N is `reset(seed=N)`."""
    system: str = ""
    """The prompt begins with this system message, which may give the rules."""
    actions: tuple[str, ...] = ()
    """These words name the actions of a discrete space, in order. By default their numbers do."""
    invalid_cost: float = 0.0
    """A reply that names no action of a discrete space costs this much reward."""
    success_reward: float = 1.0
    """An episode succeeds from this reward on, unless `info` has `is_success` or `success`."""
    replay_safe: bool = False  # type: ignore[misc]
    """Set it if the same seed and actions give the same episode, and playing again changes nothing outside."""
    forfeit: float = 0.0
    """This is the lowest reward of an episode, which it gets if the environment raises after a reply."""

    def __post_init__(self) -> None:
        require(
            importlib.util.find_spec("gymnasium"),
            "env.name=gymnasium needs Gymnasium. Install it: pip install 'counterturn[gymnasium]'",
        )
        from gymnasium import spaces  # Here, so that a recipe can be read without the extra.

        require(self.id, "env.name=gymnasium needs env.id, such as FrozenLake-v1.")
        require(self.seeds >= 1, "env.seeds must be at least 1.")
        self._game = self._make()
        space = getattr(self._game, "action_space", None)
        self._choices: dict[str, int] = {}
        if isinstance(space, spaces.Discrete):
            numbers = range(int(space.start), int(space.start + space.n))
            words = dict.fromkeys(word.casefold() for word in self.actions or map(str, numbers))
            require(len(words) == len(numbers), f"env.actions must be {len(numbers)} different words for {self.id}.")
            self._choices = dict(zip(words, numbers, strict=True))
        else:
            require(
                space is None or isinstance(space, spaces.Text),
                f"{self.id} takes actions in {space}. The adapter plays Text and Discrete spaces.",
            )
            require(not self.actions, f"{self.id} takes text, so it has no use for env.actions.")

    def task_count(self) -> int:
        return self.seeds

    def reset(self, task: int, seed: int) -> Start:
        # The run's seed stays out of it, or training could draw a game that is held out.
        observation, _ = self._game.reset(seed=task)
        self._earned = 0.0
        self._stalled = False
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Start([*system, _told(self._shown(observation), self._menu())])

    def step(self, action: Message) -> Step:
        move = self._chosen(action) if self._choices else spoken(action["content"]).strip()
        if move is None:
            self._stalled = True
            return Step([_told(self._menu())], reward=-self.invalid_cost, info={"kind": "invalid"})
        observation, reward, terminated, truncated, info = self._game.step(move)
        self._earned += float(reward)
        success = info.get("is_success", info.get("success", terminated and self._earned >= self.success_reward))
        return Step(
            [_told(self._shown(observation))],
            reward=float(reward),
            done=bool(terminated or truncated),
            success=bool(success),
            truncated=bool(truncated and not terminated),
        )

    def cut_short(self) -> Step:
        """Forfeits an episode that made a free invalid reply and earned nothing.

        Where moves cost reward, using up the turns on invalid replies must not beat moving.
        """
        return Step(forfeit=self._stalled and not self.invalid_cost and self._earned <= 0)

    def lowest_reward(self) -> float:
        return self.forfeit

    def close(self) -> None:
        if hasattr(self._game, "close"):
            self._game.close()

    def _chosen(self, action: Message) -> int | None:
        word = command_of(action).casefold()
        return self._choices.get(word, self._choices.get(word.rstrip(".!")))

    def _make(self) -> Any:
        import gymnasium

        if self.file:
            require(self.file.is_file() and self.file.suffix == ".py", f"env.file={self.file} is not a Python file.")
        factory = getattr(import_file(self.file.resolve()), self.id, None) if self.file else None
        folder = self.file.resolve().parent if self.file else current_folder()
        try:
            if factory:
                return factory(**self.options)
            # Its checker holds text to the characters of a space, which a model does not keep to.
            return call_from(folder, gymnasium.make, self.id, disable_env_checker=True, **self.options)
        except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
            raise InputError(f"Cannot make env.id={self.id}: {error}") from error

    def _shown(self, observation: Any) -> str:
        if isinstance(observation, str) or getattr(self._game, "render_mode", None) != "ansi":
            return str(observation)
        return COLOUR.sub("", HIGHLIGHTED.sub(r"[\1]", self._game.render())).strip("\n")

    def _menu(self) -> str:
        return f"Reply with one of: {', '.join(self._choices)}." if self._choices else ""


def _told(*texts: str) -> Message:
    return {"role": "user", "content": "\n\n".join(filter(None, texts))}
