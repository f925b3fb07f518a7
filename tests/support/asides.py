"""Environments and groups in which some turns are not trained."""

import random
from dataclasses import dataclass, replace

from counterturn.envs import Constraint, Episode, Group, Step

from support.locks import Replayed

YES_OR_NO = Constraint(schema={"type": "boolean"})


@dataclass
class Noted(Replayed):
    """A lock whose turns of these numbers are not trained. With `typed`, its first action must be a JSON boolean."""

    untrained: tuple[int, ...] = (1,)
    typed: bool = False

    def reset(self, task, seed):
        return replace(super().reset(task, seed), constraint=YES_OR_NO if self.typed else None)

    def step(self, action):
        trained = len(self.set) not in self.untrained
        return replace(super().step(action), trained=trained, metrics={"pins/odd name": sum(self.set)})


@dataclass
class Fragile(Replayed):
    """Says that its second action is not trained, and raises at it."""

    def step(self, action):
        if self.set:
            raise ValueError("no summary")
        super().step(action)
        return Step([{"role": "user", "content": "Sum up."}], next_trained=False)


def marked(group, seed, share=0.4):
    """Returns a copy in which a random share of the turns is not trained, and has no reward."""
    rng = random.Random(seed)

    def mark(turn):
        return replace(turn, trained=False, reward=0.0) if rng.random() < share else turn

    return replace(group, episodes=[replace(own, turns=list(map(mark, own.turns))) for own in group.episodes])


def deleted(group):
    """The slow, obvious way to leave turns out: each of the others holds its whole context."""
    episodes = []
    for episode in group.episodes:
        turns = []
        for turn, context in zip(episode.turns, episode.contexts(), strict=True):
            if turn.trained:
                turns.append(replace(turn, kept=0, suffix=context))
                vars(turns[-1]).update({name: value for name, value in vars(turn).items() if name == "at_start"})
        episodes += [Episode(prompt=episode.prompt, turns=turns, reward=episode.reward, end=episode.end)] * bool(turns)
    return Group(episodes=episodes, id=group.id)
