"""The Ray actors: policy replicas, sandboxes, rollout workers and learner ranks."""
