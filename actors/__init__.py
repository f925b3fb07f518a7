"""The Ray actors: rollout workers, policy replicas, sandboxes, scorers, helper LLMs and learner ranks."""
