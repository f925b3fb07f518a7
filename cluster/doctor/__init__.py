"""Runs `counterturn doctor`: the learner's checks on every node, and then those of the rest of a run.

`checks.py` is the place to start reading.
"""
