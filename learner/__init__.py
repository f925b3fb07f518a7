"""The prefix tree, log-probabilities, losses, FSDP2 and checkpoints. Needs torch, and neither Ray nor vLLM."""
