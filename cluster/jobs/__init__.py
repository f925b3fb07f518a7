"""Submits commands to a cluster through the Ray Jobs API."""
