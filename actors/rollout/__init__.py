"""The rollout worker, which plays groups of episodes between the policy and the environments."""
