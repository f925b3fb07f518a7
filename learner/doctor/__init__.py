"""Checks the hardware that the learner runs on, with only what a bare GPU image has.

`checks.py` is the place to start reading. The process that reports imports no torch, which may be what is broken.
"""
