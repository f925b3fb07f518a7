"""Runs sweeps, and compares their runs across seeds."""
