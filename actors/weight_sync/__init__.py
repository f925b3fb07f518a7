"""Broadcasts the learner's weights to the replicas."""
