"""Games for Gymnasium."""

import gymnasium
from gymnasium import spaces


class Repeat(gymnasium.Env):
    """Pays a tenth for each letter of a reply, and ends when it is the number."""

    action_space = observation_space = spaces.Text(40)

    def __init__(self, below=100):
        self.below = below

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = str(self.np_random.integers(self.below))
        return f"Say {self.number}", {}

    def step(self, action):
        right = action == self.number
        return f"Heard {action}", len(action) / 10, right, False, {"is_success": right}


gymnasium.register("Repeat-v0", Repeat, max_episode_steps=2)
