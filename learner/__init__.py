"""Trains the policy: the prefix tree, log-probabilities, losses, FSDP2 and checkpoints.

It needs torch, and neither Ray nor vLLM. `training/step.py` is the place to start reading.
"""
