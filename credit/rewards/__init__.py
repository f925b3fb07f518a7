"""Scores evidence, reward hacking and costs, for CVT-RL and for constraints."""
