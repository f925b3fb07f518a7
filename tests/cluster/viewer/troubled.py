"""A user's game and credit method for a run that the viewer watches. Step 2 waits while the file GATE exists."""

import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from counterturn.credit import Credit, Meaning, Method
from counterturn.envs.benchmarks.akinator.game import Akinator

STARTED = itertools.count()


class Troubled(Akinator):
    """The demo's game, in which the first episode meets an outage and the second a bug."""

    def reset(self, task, seed):
        self.number = next(STARTED) if seed else None  # The check before the run has the seed 0.
        return super().reset(task, seed)

    def step(self, action):
        if self.number == 0:
            raise ConnectionError("the oracle is down")
        if self.number == 1:
            raise ValueError("the table fell over")
        return super().step(action)


@dataclass
class Patience(Method):
    """Pays a little for each turn that came before."""

    def on_step(self, step, steps):
        while step > 1 and Path(os.environ["GATE"]).exists():
            time.sleep(0.05)

    def credit(self, scored):
        waited = np.concatenate([np.arange(len(episode.turns), dtype=float) for episode in scored.group.episodes])
        return Credit(0.1 * waited, parts={"waited": np.where(waited > 0, waited, np.nan)})

    def explain(self):
        return {"waited": Meaning("How many turns came before.", absent="Nothing came before the first turn.")}
