"""A game whose turns have a known worth, and a user's methods for the audit."""

import asyncio
import functools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from counterturn.credit import Credit, Method
from counterturn.credit.audit.worth import REFERENCE_FORKS, ReferenceForks, Turns
from counterturn.credit.core.origins import origin_of
from counterturn.envs.core.episode import Episode, Group, Turn

CHANCES = {"ask": 0.45, "repeat": 0.2, "answer": 0.35}
LAST = 4


def moves(turn, clues):
    """The scripted player asks, which brings a clue, repeats its last question, which brings none, or answers."""
    if turn == LAST:
        return {"answer": 1.0}
    return CHANCES if clues else {"ask": 0.65, "answer": 0.35}


@functools.cache
def value(turn, clues, ease):
    ends = {"answer": min(1.0, max(0.0, ease + 0.25 * clues))}
    return sum(
        chance * (ends[move] if move in ends else value(turn + 1, clues + (move == "ask"), ease))
        for move, chance in moves(turn, clues).items()
    )


def play(turn, clues, ease, seed):
    """From a state to the end. Each turn's `info` has the state before it, and its true worth."""
    turns = []
    while True:
        rng, before, options = random.Random(seed + turn), value(turn, clues, ease), moves(turn, clues)
        (move,) = rng.choices(list(options), options.values())
        info, clues = {"clues": clues}, clues + (move == "ask")
        won = move == "answer" and rng.random() < ease + 0.25 * clues
        info["worth"] = (won if move == "answer" else value(turn + 1, clues, ease)) - before
        info["value"] = before
        message = {"role": "assistant", "content": "Answer" if move == "answer" else f"Question {clues}"}
        turns.append(Turn(message=message, action=[0] * rng.randint(3, 12), info=info))
        if move == "answer":
            return Episode(prompt=[], turns=turns, reward=float(won), success=won)
        turn += 1


def forked_groups(count, forks, seed):
    """With the yardstick's forks, and the turns that the audit makes of them."""
    rng = random.Random(seed)

    async def forked():
        ease, salt = rng.choice([-0.3, 0.0, 0.3, 0.7]), rng.getrandbits(60)
        group = Group(episodes=[play(0, 0, ease, rng.getrandbits(60)) for _ in range(6)])

        async def play_all(branches):
            for branch in branches:
                episode = group.episodes[branch.episode]
                played = play(branch.turn, episode.turns[branch.turn].info["clues"], ease, salt + branch.seed)
                played.origin = origin_of(REFERENCE_FORKS, branch)
                episode.branches.append(played)

        await ReferenceForks(forks=forks).examine(group, SimpleNamespace(play=play_all))
        return group

    groups = [asyncio.run(forked()) for _ in range(count)]
    return groups, Turns.joined([Turns.of(group, number) for number, group in enumerate(groups)])


@dataclass
class FirstPin(Method):
    """For `locks.Lock`, whose first pin matters most."""

    gives_base = True
    sign: float = 1.0

    def credit(self, scored):
        assert not any(episode.branches for episode in scored.group.episodes), "It could read the audit's forks."
        pins = [
            (2 * (sum(turn.message["content"].encode()) % 2) - 1) / (1 + 3 * number)
            for episode in scored.group.episodes
            for number, turn in enumerate(episode.turns)
        ]
        return Credit(self.sign * np.array(pins))


@dataclass
class Random(Method):
    """It has the name of a control."""

    gives_base = True
