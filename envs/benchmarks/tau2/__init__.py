"""Adapts τ²-bench, customer service with tools and a simulated user, which the upstream package plays and scores."""
