"""Measures how well a method's advantages agree with each turn's worth, as estimated by forked rollouts."""
