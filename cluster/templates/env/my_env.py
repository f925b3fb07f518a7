"""A game of higher and lower. Put your own task in its place."""

import re
from dataclasses import dataclass

from counterturn.envs import Environment, Message, Start, Step


@dataclass
class MyEnv(Environment):
    tries: int = 3  # Each field is a key of the recipe: this one is env.tries.

    replay_safe = True  # Remove this if playing an episode twice would change anything outside.

    def task_count(self) -> int:
        return 400  # A tenth of the tasks are held out for evaluation.

    def reset(self, task: int, seed: int) -> Start:
        self.secret, self.left = task % 4 + 1, self.tries
        rules = "I have picked one of P1 P2 P3 P4. Find it: each turn, write Answer: and its name."
        return Start([{"role": "user", "content": rules}])

    def step(self, action: Message) -> Step:
        self.left -= 1
        named = re.findall(r"Answer: P([1-4])", action["content"])  # The policy may write anything.
        if named and int(named[-1]) == self.secret:
            return Step(reward=1.0, success=True, done=True)
        reply = "Name one." if not named else "Higher." if int(named[-1]) < self.secret else "Lower."
        return Step([{"role": "user", "content": reply}], done=self.left <= 0)
