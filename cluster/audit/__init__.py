"""Rolls out groups with forks from every turn, stores them, and scores credit methods against the forks."""
